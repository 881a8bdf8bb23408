"""Synthetic scenes of layered, textured 2D shapes, from blocks to wires, on slanted and uneven surfaces."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from hcgnet_ros.data.color import OVERSAMPLING, apply_shading, blur_and_downsample, draw_tiles, sample_texture
from hcgnet_ros.data.random_utils import sample_log_uniform, sample_smooth_noise
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

_INVISIBLE_PROBABILITY = 0.015  # Of an object that exists in the depth alone
_FOREGROUND = (1,)


def generate_clutter(
    rng: Generator, textures: Sequence[RgbImage], size: int, object_count_range: tuple[int, int] = (20, 110)
) -> tuple[RgbImage, DepthImage]:
    """Return the color and the exact depth of a scene of `size` x `size` pixels."""
    shape = (size * OVERSAMPLING,) * 2
    color = sample_texture(rng, textures, shape)
    inverse_depth = _sample_surface(rng, shape, 1.0)  # Planes are linear in inverse depth.
    log_depth_range = sample_log_uniform(rng, 0.08, 1.6)
    shadow_offset = rng.normal(0, 8, 2)
    is_open_floor = rng.random() < 0.1
    if is_open_floor:
        _add_wall(rng, textures, color, inverse_depth, sample_log_uniform(rng, 4e-3, 3e-2))
        draw_tiles(rng, color)
    for _ in range(0 if is_open_floor else rng.choice(3, p=(0.5, 0.35, 0.15))):
        _add_wall(rng, textures, color, inverse_depth, sample_log_uniform(rng, 4e-4, 2.5e-2))
    is_sparse = is_open_floor or rng.random() < 0.12
    object_count = rng.integers(6) if is_sparse else int(sample_log_uniform(rng, *object_count_range))
    for layer in np.sort(rng.random(object_count)):
        _add_object(rng, textures, color, inverse_depth, float(np.exp(layer * log_depth_range)), shadow_offset)
    return blur_and_downsample(rng, color, sample_log_uniform(rng, 1.5, 8) / inverse_depth)


def _sample_plane(rng: Generator, shape: tuple[int, ...], slope: float) -> Array:
    """Return a ramp that is 0 at the center and changes by `slope` per pixel in a random direction."""
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.6 else rng.normal(0, 0.05) + np.pi / 2 * rng.integers(4)
    y, x = (np.arange(size, dtype=np.float32) - size / 2 for size in shape)
    return np.asarray(x * float(slope * np.cos(angle)) + y[:, None] * float(slope * np.sin(angle)))


def _sample_surface(rng: Generator, shape: tuple[int, ...], mean_inverse_depth: float) -> Array:
    relief = _sample_plane(rng, shape, sample_log_uniform(rng, 2e-5, 1.5e-3))
    if rng.random() < 0.4:
        wavelength = sample_log_uniform(rng, 12, 150)
        relief += sample_smooth_noise(rng, shape, wavelength) * (wavelength * sample_log_uniform(rng, 3e-5, 5e-4))
    return np.asarray(np.maximum(1 + relief, 0.2) * mean_inverse_depth)


def _add_wall(
    rng: Generator, textures: Sequence[RgbImage], color: RgbImage, inverse_depth: Array, slope: float
) -> None:
    """Draw a plane that intersects the background, at times at a grazing angle."""
    plane = _sample_plane(rng, inverse_depth.shape, slope)
    wall = plane - rng.uniform(-0.8, 0.8) * float(plane.max()) + 1
    cv2.copyTo(sample_texture(rng, textures, wall.shape), (wall > inverse_depth).view(np.uint8), color)
    np.maximum(inverse_depth, wall, out=inverse_depth)


def _add_object(
    rng: Generator,
    textures: Sequence[RgbImage],
    color: RgbImage,
    inverse_depth: Array,
    object_inverse_depth: float,
    shadow_offset: Array,
) -> None:
    mask = _sample_shape(rng, int(sample_log_uniform(rng, 50, 1.3 * len(inverse_depth))))
    top, left = (int(rng.integers(-size // 2, len(inverse_depth) - size // 2)) for size in mask.shape)
    region = np.s_[max(top, 0) : top + mask.shape[0], max(left, 0) : left + mask.shape[1]]
    color = color[region]
    inverse_depth = inverse_depth[region]
    mask = np.ascontiguousarray(mask[max(-top, 0) :, max(-left, 0) :][: color.shape[0], : color.shape[1]])
    if min(mask.shape) < 4 or not mask.any():
        return
    similar_color = np.array(cv2.mean(color, mask)[:3]) if rng.random() < 0.15 else None
    texture = sample_texture(rng, textures, mask.shape, similar_color)
    if rng.random() < 0.15:  # A shape in the color alone
        color[:] = cv2.copyTo(texture, mask, color.copy())
        return

    background_inverse_depth = cv2.mean(inverse_depth, mask)[0]
    if object_inverse_depth < background_inverse_depth or rng.random() < 0.2:  # In contact with the background
        object_inverse_depth = background_inverse_depth * (1 + sample_log_uniform(rng, 0.01, 0.25))
    surface = _sample_surface(rng, mask.shape, object_inverse_depth)
    if rng.random() < 0.5:  # A rounded boundary, with matching shading
        radius = sample_log_uniform(rng, 3, 50)
        boundary = 1 - np.minimum(cv2.distanceTransform(mask, cv2.DIST_L2, 3) / radius, 1)
        profile = np.sqrt(1 - boundary * boundary)
        surface *= 1 + profile * (radius * sample_log_uniform(rng, 2e-4, 1.2e-3))
        texture = apply_shading(texture, 1 - rng.uniform(-0.3, 0.6) * (1 - profile))
    visible: Array = mask & (surface > inverse_depth)
    np.copyto(inverse_depth, surface, where=visible > 0)
    if rng.random() < _INVISIBLE_PROBABILITY * (4 if mask.mean() < 0.08 else 1):  # More often for thin objects
        return
    background = color.copy()
    if rng.random() < 0.5:  # A cast shadow is a color edge without a depth edge.
        shift = np.column_stack([np.eye(2), shadow_offset * rng.uniform(0, 2)])
        shadow = cv2.warpAffine(visible.astype(np.float32), shift, mask.shape[::-1])
        blur_size = int(rng.integers(1, 16))
        background = apply_shading(background, 1 - rng.uniform(0.1, 0.6) * cv2.blur(shadow, (blur_size, blur_size)))
    color[:] = cv2.copyTo(texture, visible, background)


def _sample_shape(rng: Generator, size: int) -> Array:
    """Return a uint8 mask of 0 and 1 of a random shape of at most `size` pixels, with a margin for its cast shadow."""
    mask = np.zeros((size, size), np.uint8)
    probabilities = {
        _draw_polygon: 0.17,
        _draw_box: 0.2,
        _draw_ellipse: 0.1,
        _draw_blob: 0.12,
        _draw_ring: 0.06,
        _draw_rods: 0.17,
        _draw_cable: 0.08,
        _draw_slats: 0.06,
        _draw_foliage: 0.04,
    }
    draw_shape = list(probabilities)[rng.choice(len(probabilities), p=list(probabilities.values()))]
    draw_shape(rng, mask)
    x, y, width, height = cv2.boundingRect(mask)
    return np.pad(mask[y : y + height, x : x + width], 12)


def _sample_angle_deg(rng: Generator) -> float:
    """Favor vertical and horizontal, as built environments do."""
    if rng.random() < 0.5:
        return float(rng.uniform(0, 180))
    return float(rng.normal(0, rng.choice((0, 2, 7))) + 90 * rng.integers(2))


def _sample_thickness(rng: Generator) -> int:
    return round(sample_log_uniform(rng, 2, 24))


def _draw_bar(mask: Array, center: Array, length: float, thickness: float, angle_deg: float) -> None:
    corners = cv2.boxPoints((center.tolist(), (length, thickness), angle_deg))
    cv2.fillConvexPoly(mask, np.rint(corners * 16).astype(np.int32), _FOREGROUND, shift=4)


def _draw_polygon(rng: Generator, mask: Array) -> None:
    angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(3, 12)))
    corners = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(0.3, 1, (len(angles), 1))
    cv2.fillPoly(mask, [((corners + 1) * len(mask) / 2).astype(np.int32)], _FOREGROUND)


def _draw_box(rng: Generator, mask: Array) -> None:
    size = len(mask)
    _draw_bar(mask, np.full(2, size / 2), 0.75 * size, size * rng.uniform(0.1, 0.65), _sample_angle_deg(rng))


def _draw_ellipse(rng: Generator, mask: Array, thickness: int = cv2.FILLED) -> None:
    size = len(mask)
    box = ((size / 2, size / 2), (0.9 * size, size * rng.uniform(0.2, 0.9)), _sample_angle_deg(rng))
    cv2.ellipse(mask, box, _FOREGROUND, thickness)


def _draw_ring(rng: Generator, mask: Array) -> None:
    _draw_ellipse(rng, mask, _sample_thickness(rng))


def _draw_blob(rng: Generator, mask: Array, frequency: float = 4, bias: float = 1.5) -> None:
    squares = np.linspace(-1, 1, len(mask), dtype=np.float32) ** 2
    mask[:] = sample_smooth_noise(rng, mask.shape, len(mask) / frequency) + bias > 4 * (squares + squares[:, None]) ** 2


def _draw_foliage(rng: Generator, mask: Array) -> None:
    _draw_blob(rng, mask, max(4, len(mask) / sample_log_uniform(rng, 8, 40)), rng.uniform(-0.3, 0.8))


def _draw_rods(rng: Generator, mask: Array) -> None:
    for _ in range(rng.integers(1, 5)):
        center = rng.uniform(0.3, 0.7, 2) * len(mask)
        _draw_bar(mask, center, len(mask) * rng.uniform(0.5, 1), _sample_thickness(rng) - 1, _sample_angle_deg(rng))


def _draw_cable(rng: Generator, mask: Array) -> None:
    p0, p1, p2, p3 = rng.random((4, 2)) * len(mask)
    t = np.linspace(0, 1, 40)[:, None]
    bezier = (1 - t) ** 3 * p0 + 3 * (1 - t) ** 2 * t * p1 + 3 * (1 - t) * t**2 * p2 + t**3 * p3
    cv2.polylines(mask, [(bezier * 16).astype(np.int32)], False, _FOREGROUND, _sample_thickness(rng), shift=4)


def _draw_slats(rng: Generator, mask: Array) -> None:
    size = len(mask)
    thickness = _sample_thickness(rng)
    first_angle = _sample_angle_deg(rng)
    pitch = thickness + sample_log_uniform(rng, 6, 80)
    for angle in (first_angle, first_angle + rng.normal(90, 15))[: rng.integers(1, 3)]:
        normal = np.array([-np.sin(np.radians(angle)), np.cos(np.radians(angle))])
        for offset in np.arange(-0.3 * size, 0.3 * size, pitch):
            _draw_bar(mask, size / 2 + offset * normal, 0.7 * size, thickness - 1, angle)
