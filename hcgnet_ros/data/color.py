"""The color images of training scenes: textures, shading, lens blur and camera degradation."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from hcgnet_ros.data.random_utils import sample_log_uniform, sample_white_noise
from hcgnet_ros.utils.resize import resize_nearest
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

OVERSAMPLING = 2  # Of synthetic scenes, so that color edges are antialiased while depth edges stay exact


def blur_and_downsample(rng: Generator, color: RgbImage, depth: Array) -> tuple[RgbImage, DepthImage]:
    """Reduce a scene by OVERSAMPLING. The blur mostly acts on linear light, which widens the bright side of an edge."""
    depth = depth[1::OVERSAMPLING, 1::OVERSAMPLING]
    if rng.random() < 0.5:  # Otherwise depth would always be offset a quarter of a pixel down and to the right.
        color = color[::-1, ::-1]
        depth = depth[::-1, ::-1]
    gamma = rng.choice((1, 2.2), p=(0.35, 0.65))
    linear = cv2.LUT(np.ascontiguousarray(color), np.linspace(0, 1, 256, dtype=np.float32) ** float(gamma))
    linear = cv2.GaussianBlur(linear, (5, 5), rng.uniform(0.2, 1.1))
    linear = cv2.resize(linear, depth.shape[::-1], interpolation=cv2.INTER_AREA)
    return cv2.convertScaleAbs(linear ** float(1 / gamma), alpha=255), depth.astype(np.float32)


def sample_texture(
    rng: Generator, textures: Sequence[RgbImage], shape: tuple[int, ...], similar_color: Array | None = None
) -> RgbImage:
    """Return a random crop of one of `textures` at `shape`, with random contrast and a mean near `similar_color`."""
    image = textures[int(rng.integers(len(textures)))]
    zoom = sample_log_uniform(rng, 1, 6)
    height, width = (int(np.clip(size / zoom, 2, limit)) for size, limit in zip(shape, image.shape))
    top = rng.integers(image.shape[0] - height + 1)
    left = rng.integers(image.shape[1] - width + 1)
    crop = image[top : top + height, left : left + width].astype(np.float32)
    mean = np.array(cv2.mean(crop)[:3])
    target_mean = mean if rng.random() < 0.6 else rng.uniform(0, 230) + rng.normal(0, 35, 3)
    if similar_color is not None:
        target_mean = similar_color + rng.normal(0, 6, 3)
    contrast = rng.uniform(0.6, 1.3) if rng.random() < 0.65 else rng.uniform(0.05, 0.5)
    crop = (crop * contrast + (target_mean - contrast * mean).astype(np.float32)).clip(0, 255).astype(np.uint8)
    return cv2.resize(crop, (shape[1], shape[0]))


def draw_tiles(rng: Generator, color: RgbImage) -> None:
    """Blend a grid of random colors into `color`. On a steep floor, its lines resemble depth edges."""
    tiles = rng.integers(0, 256, (rng.integers(4, 50), rng.integers(4, 50), 3), np.uint8)
    opacity = rng.random()
    color[:] = cv2.addWeighted(resize_nearest(tiles, color.shape), opacity, color, 1 - opacity, 0)


def apply_shading(color: RgbImage, gain: Array) -> RgbImage:
    """Multiply `color` by the (H, W) `gain`, with saturation."""
    return cv2.multiply(color, cv2.merge([gain.astype(np.float32)] * 3), dtype=cv2.CV_8U)


def degrade_color(rng: Generator, color: RgbImage, may_shift: bool = True) -> RgbImage:
    """Apply random misregistration (if `may_shift`), blur, exposure, noise and JPEG compression."""
    height, width, _ = color.shape
    if rng.random() < 0.45:
        return color
    if rng.random() < 0.03:  # Fully underexposed or overexposed
        return np.full_like(color, rng.choice((0, 255)))
    if may_shift and rng.random() < 0.25:
        angle = rng.uniform(0, 2 * np.pi)
        distance = rng.uniform(0.5, 2.7)
        shift = np.array([[1, 0, round(distance * np.cos(angle))], [0, 1, round(distance * np.sin(angle))]], float)
        color = cv2.warpAffine(color, shift, (width, height), flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
    if rng.random() < 0.2:  # Defocus and motion blur
        color = cv2.GaussianBlur(color, (0, 0), sample_log_uniform(rng, 0.4, 2), sigmaY=sample_log_uniform(rng, 0.4, 2))
    if rng.random() < 0.05:
        color = cv2.cvtColor(cv2.cvtColor(color, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    elif rng.random() < 0.5:
        color = np.ascontiguousarray(color[..., rng.permutation(3)])

    exposure = sample_log_uniform(rng, 0.1, 3) if rng.random() < 0.15 else sample_log_uniform(rng, 0.75, 1.3)
    curve = np.linspace(0, 1, 256)[:, None] ** sample_log_uniform(rng, 0.7, 1.4) * exposure * rng.uniform(0.92, 1.08, 3)
    color = cv2.LUT(color, (255 * curve).clip(0, 255).astype(np.uint8)[:, None])
    if rng.random() < 0.4:
        color = cv2.add(color, sample_white_noise(rng, color.shape) * sample_log_uniform(rng, 0.7, 7), dtype=cv2.CV_8U)
    if rng.random() < 0.2:
        _, encoded = cv2.imencode(".jpg", color, (cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(30, 95))))
        color = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
    return color
