"""Seeded streams of correctly calibrated cameras, with the image content that misleads edge alignment."""

from typing import NamedTuple

import cv2
import numpy as np

from hcgnet_ros.geometry.camera import Camera, Rig, Transform

COLOR_CAMERA = Camera.from_focal_length(320, 240, 260)
_NOISE = np.random.default_rng(0).standard_normal((300, 400, 3), dtype=np.float32)


class Card(NamedTuple):
    """A rectangle that faces the camera. Positions are in normalized image coordinates."""

    left: float
    top: float
    width: float
    height: float
    distance: float
    color: np.ndarray
    speed: float = 0.0  # Along x, per second
    stripe_period: int = 0


def _paint(image, camera, card, shift, value):
    left, top = (card.left + shift[0]) * camera.fx + camera.cx, (card.top + shift[1]) * camera.fy + camera.cy
    bounds = np.ceil([top, top + card.height * camera.fy, left, left + card.width * camera.fx]).astype(int)
    y = np.arange(*bounds[:2].clip(0, camera.height))[:, None] - bounds[0]
    x = np.arange(*bounds[2:].clip(0, camera.width)) - bounds[2]
    region = image[max(bounds[0], 0) :, max(bounds[2], 0) :][: len(y), : len(x)]
    region[:] = value(region, x, y) if callable(value) else value


def render_color(cards, shift, time_s=0.0, shadow=None):
    """Return float RGB. `shadow` is the offset of each card's shadow."""
    image = np.zeros((*COLOR_CAMERA.shape, 3), np.float32)
    for card in cards:
        position = np.add(shift, (card.speed * time_s, 0))
        if shadow is not None and card is not cards[0]:
            _paint(image, COLOR_CAMERA, card, position + shadow, lambda region, x, y: 0.55 * region)

        def shade(region, x, y, card=card):
            period = card.stripe_period
            return card.color * (1 - 0.5 * ((x // period + y // period * (period % 2)) % 2)[..., None] if period else 1)

        _paint(image, COLOR_CAMERA, card, position, shade)
    return image


def render_depth(cards, rig, shift, time_s=0.0):
    depth = np.full(rig.depth.shape, np.nan, np.float32)
    for card in cards:
        parallax = -rig.depth_to_color.translation[0] / card.distance
        _paint(depth, rig.depth, card, np.add(shift, (card.speed * time_s + parallax, 0)), card.distance)
    return depth


def add_noise(rng, color, depth, sigma=1.5):
    top, left = rng.integers(60, size=2)
    noise = _NOISE[top:, left:]
    color = cv2.GaussianBlur(color, (0, 0), 0.7) + sigma * noise[: len(color), : color.shape[1]]
    return color.clip(0, 255).astype(np.uint8), depth * (1 + 0.002 * noise[: len(depth), : depth.shape[1], 0])


def create_cards(rng, count, wall_stripe_period=0):
    """Return a wall and `count` cards in front of it, from far to near."""
    cards = [Card(-3, -3, 6, 6, 3.5, np.full(3, rng.uniform(120, 220)), stripe_period=wall_stripe_period)]
    for distance in sorted(rng.uniform(0.7, 2.8, count), reverse=True):
        geometry = rng.uniform((-0.65, -0.5, 0.05, 0.05), (0.5, 0.35, 0.25, 0.25))
        cards.append(Card(*geometry, distance, rng.uniform(20, 250, 3)))
    return cards


def generate_stream(seed, frame_count=7):
    """Return a rig, and (color, depth, stamp in ns) for each frame.

    Two cameras in three are stationary, with depth exposed up to 30 ms from color. The rest pan, synchronized.
    """
    rng = np.random.default_rng(seed)
    ratio = rng.choice([1, 2, 4])
    baseline = Transform((float(rng.choice([0, 0.015, -0.05])), 0.0, 0.0))
    rig = Rig(COLOR_CAMERA, COLOR_CAMERA.resize(320 // ratio, 240 // ratio), baseline)
    rate_hz = rng.choice([1, 2, 5, 10, 15, 30])
    cards = create_cards(rng, rng.choice([0, 1, 4, 9, 14]), rng.choice([0, 0, 0, 5, 8, 13, 24]))
    wall = cards[0]
    if rng.random() < 0.3:  # A railing
        pitch = rng.uniform(0.08, 0.25)
        cards[1:1] = [Card(left, -1, 0.025, 2, 2.9, wall.color + 10) for left in np.arange(-1.5, 1.5, pitch)]
    if rng.random() < 0.3:  # Objects with less contrast than their shadows
        cards[1:] = [card._replace(color=wall.color + rng.choice([-14, -8, 8, 14])) for card in cards[1:]]
    speed = rng.uniform(-1, 1) * min(1.2, 0.15 * rate_hz)
    for _ in range(rng.choice([0, 1, 1, 3])):
        geometry = rng.uniform((-0.6, -0.5, 0.1, 0.3), (0.1, -0.1, 0.8, 1))
        cards.append(Card(*geometry, 0.6, rng.uniform(20, 250, 3), speed, rng.choice([0, 7, 11])))
    shadow = rng.uniform(-0.08, 0.08, 2) if rng.random() < 0.5 else None
    gain, sigma = [(1, 1.5), (1, 1.5), (1, 4), (0.03, 1.5), (0.12, 3), (2.5, 1.5)][rng.integers(6)]
    is_stationary = seed % 3 > 0
    pan = np.zeros(2) if is_stationary else rng.uniform(-1, 1, 2) * min(0.8, 0.05 * rate_hz)
    depth_lag_s = rng.uniform(-0.03, 0.03) if is_stationary else 0
    glare = Card(*rng.uniform((-0.6, -0.5, 0.03, 0.03), (0.3, 0.2, 0.6, 0.6)), 1, np.zeros(3))
    has_glare = rng.random() < 0.3
    frames = []
    for time_s in np.arange(frame_count) / rate_hz:
        color = gain * render_color(cards, pan * time_s, time_s, shadow)
        if has_glare:
            _paint(color, COLOR_CAMERA, glare, (0, 0), 255)
        depth = render_depth(cards, rig, pan * time_s, time_s + depth_lag_s)
        frames.append((*add_noise(rng, color, depth, sigma), 1 + round(time_s * 1e9)))
    return rig, frames
