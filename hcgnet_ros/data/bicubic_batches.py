"""Training patches for the paper's task: dense ground truth from 0 to 1, which the objective downsamples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from hcgnet_ros.data.random_utils import sample_log_uniform, sample_smooth_noise
from hcgnet_ros.data.scene_sampler import (
    Scene,
    SyntheticScenePool,
    apply_random_rot90_flip,
    count_depth_edges,
    sample_patch,
)
from hcgnet_ros.models.paper.sensor_adapter import fill_holes
from hcgnet_ros.utils.resize import resize_nearest
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage


@dataclass(frozen=True)
class PatchConfig:
    """How patches are sampled and augmented."""

    patch_size: int
    batch_size: int
    candidate_count: int  # Each patch is the one with the most depth variation among this many.
    paper_augmentation: bool  # Flips on both axes, as published. Otherwise horizontal flips and random darkening.
    disparity: bool  # The target is 8-bit disparity, as in Middlebury, instead of depth normalized per image.
    synthetic_fraction: float


class BicubicBatch(NamedTuple):
    """A batch of patches."""

    color: Tensor  # uint8 (batch, H, W, 3)
    target: Tensor  # (batch, H, W), from 0 to 1


def prepare_scene(scene: Scene, disparity: bool) -> Scene:
    """Fill the holes in a scene's depth and, unless it is to become `disparity`, normalize it to 0..1."""
    color, depth = scene
    if not np.isfinite(depth).all():
        depth = fill_holes(torch.from_numpy(depth)).numpy()
    return color, depth if disparity else (depth - depth.min()) / max(np.ptp(depth), 1e-6)


def generate_bicubic_batches(
    rng: Generator, scenes: Sequence[Scene], textures: Sequence[RgbImage], config: PatchConfig
) -> Iterator[BicubicBatch]:
    """Yield batches endlessly, from synthetic scenes and from `scenes`, which are results of `prepare_scene`."""
    pool = SyntheticScenePool(rng, textures)
    sample_function = _sample_disparity_patch if config.disparity else _sample_depth_patch
    while True:
        if config.synthetic_fraction:
            pool.refresh(0.08)
        patches = []
        for _ in range(config.batch_size):
            is_synthetic = rng.random() < config.synthetic_fraction
            source = pool.scenes if is_synthetic else scenes
            candidates = [source[index] for index in rng.integers(len(source), size=config.candidate_count).tolist()]
            patches.append(sample_function(rng, candidates, is_synthetic, config))
        yield BicubicBatch(*(torch.from_numpy(np.stack(images)) for images in zip(*patches)))


def _sample_depth_patch(rng: Generator, scenes: Sequence[Scene], is_synthetic: bool, config: PatchConfig) -> Scene:
    color, depth = sample_patch(rng, scenes, config.patch_size, _compute_roughness)
    color, depth = _upsample_patch(color, depth, config.patch_size)
    if is_synthetic:
        depth = (depth - depth.min()) / depth.max()
    if not config.paper_augmentation and rng.random() < 0.25:
        color = cv2.convertScaleAbs(color, alpha=rng.uniform(0.25, 1))
    flips = np.s_[:: rng.choice((1, -1)) if config.paper_augmentation else 1, :: rng.choice((1, -1))]
    return color[flips], depth[flips]


def _sample_disparity_patch(rng: Generator, scenes: Sequence[Scene], is_synthetic: bool, config: PatchConfig) -> Scene:
    # Middlebury's test images are three times as wide as its usual training images.
    zoom = sample_log_uniform(rng, 1, 3) if not is_synthetic and rng.random() < 0.7 else 1
    color, depth = sample_patch(rng, scenes, round(config.patch_size / zoom), count_depth_edges)
    inverse_depth = depth.mean() / depth
    if is_synthetic:
        inverse_depth = inverse_depth ** np.float32(rng.uniform(0.3, 1))
    else:  # The scene's own quantization would alias with the new one.
        inverse_depth = cv2.bilateralFilter(inverse_depth, 5, 0.01, 1.2)
    color, inverse_depth = _upsample_patch(color, inverse_depth, config.patch_size)
    disparity = inverse_depth * np.float32(min(rng.uniform(60, 190), 250 / inverse_depth.max()))
    noise_level = sample_log_uniform(rng, 0.02, 0.15)
    disparity += noise_level * sample_smooth_noise(rng, disparity.shape, sample_log_uniform(rng, 1.5, 8))
    return apply_random_rot90_flip(rng, (color[..., rng.permutation(3)], np.rint(disparity) / np.float32(255)))


def _compute_roughness(depth: DepthImage) -> float:
    return sum(float(np.square(np.diff(depth[::4, ::4], 2, axis)).sum()) for axis in (0, 1))


def _upsample_patch(color: RgbImage, depth: Array, size: int) -> Scene:
    """Resize to `size` x `size`, with interpolated surfaces and sharp edges without staircase artifacts."""
    if len(depth) == size:
        return color, depth
    shape = (size, size)
    window = np.ones((3, 3), np.uint8)
    minimum = resize_nearest(cv2.erode(depth, window), shape)
    maximum = resize_nearest(cv2.dilate(depth, window), shape)
    sharp = cv2.medianBlur(resize_nearest(depth, shape), 5 if size > 1.7 * len(depth) else 3)
    color = cv2.resize(color, shape, interpolation=cv2.INTER_CUBIC)
    return color, np.where(maximum - minimum < 0.035 * maximum, cv2.resize(depth, shape), sharp)
