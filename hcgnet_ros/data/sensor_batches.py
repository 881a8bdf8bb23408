"""Training batches of the `sensor` preset: scenes as random depth cameras measure them, and crops of recordings."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from hcgnet_ros.data.color import degrade_color
from hcgnet_ros.data.physical_camera import TRIANGULATION_SENSORS, sample_sensor_type, simulate_depth_camera
from hcgnet_ros.data.random_utils import sample_log_uniform
from hcgnet_ros.data.recording import RecordedFrame, sample_recorded_crop
from hcgnet_ros.data.scene_sampler import SCENE_SIZE, SceneSampler, count_depth_edges
from hcgnet_ros.data.statistical_camera import apply_sensor_noise, resize_mask
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

_BATCH_SIZE = 6
_TILE_SIZE = 64  # Pixels. A tile holds an integer number of depth pixels, so crops follow tiles.
_TILE_COUNT = SCENE_SIZE // _TILE_SIZE
_STRIDED_FRACTION = 0.2  # Of the batches. They are predicted at a stride of 2, as large images are.
_RECORDED_FRACTION = 0.5  # Of the batches, when there is a recording. Only simulated ones have targets at depth edges.
_RECORDED_UNRELIABILITY = np.float32(0.5)
# Simulating a camera costs more than a training step, so groups of frames are kept in a pool and reused.
_POOL_SIZE = 150
_REUSE_COUNT = 9


class SensorBatch(NamedTuple):
    """Crops of one scale factor."""

    color: Tensor  # uint8 (batch, H, W, 3)
    depth: Tensor  # (batch, h, w) in meters, NaN where invalid
    ground_truth: Tensor  # (batch, H, W), NaN where unknown
    depth_pixel_occluded: Tensor  # (batch, H, W): the pixel's depth pixel lies in an occlusion shadow or a large hole.
    occluded: Tensor  # The pixel itself does.
    unreliability: Tensor  # (batch,): 0 for the statistical camera model, up to 1 for stereo and structured light
    stride: int


class _TrainingSample(NamedTuple):
    """One element of a `SensorBatch`."""

    color: RgbImage
    depth: DepthImage
    ground_truth: DepthImage
    depth_pixel_occluded: Array
    occluded: Array
    unreliability: np.float32


def generate_sensor_batches(
    rng: Generator, scenes: SceneSampler, scale_range: tuple[float, float], recorded_frames: Sequence[RecordedFrame]
) -> Iterator[SensorBatch]:
    """Yield batches endlessly. A simulated one has a random scale factor in `scale_range`."""
    pool: deque[list[_TrainingSample]] = deque(maxlen=_POOL_SIZE)
    while True:
        if recorded_frames and rng.random() < _RECORDED_FRACTION:
            yield _sample_recorded_batch(rng, recorded_frames)
            continue
        if rng.random() < max(1 / _REUSE_COUNT, 1 / (1 + len(pool) / 3)):
            scale_factor = sample_log_uniform(rng, *scale_range)
            if rng.random() < 0.3:  # Only an integer scale factor aligns the two pixel grids.
                scale_factor = float(np.clip(2 ** round(np.log2(scale_factor)), *scale_range))
            pool.append([_simulate_sample(rng, scenes, scale_factor) for _ in range(_BATCH_SIZE)])
        samples = pool[rng.integers(len(pool))]
        stride, tile_count = _sample_stride_and_tile_count(rng)
        yield _collate(
            [_crop_sample(rng, samples[index], tile_count) for index in rng.permutation(_BATCH_SIZE)], stride
        )


def _sample_stride_and_tile_count(rng: Generator) -> tuple[int, int]:
    return (2, 3) if rng.random() < _STRIDED_FRACTION else (1, 2)


def _collate(samples: Sequence[_TrainingSample], stride: int) -> SensorBatch:
    return SensorBatch._make([*(torch.from_numpy(np.stack(arrays)) for arrays in zip(*samples)), stride])


def _simulate_sample(rng: Generator, scenes: SceneSampler, scale_factor: float) -> _TrainingSample:
    shape = (round(_TILE_SIZE / scale_factor) * _TILE_COUNT,) * 2
    use_physical_model = rng.random() < float(np.interp(scale_factor, (2, 5, 12), (0.58, 0.45, 0.2)))
    color, ground_truth = scenes.sample_scene(use_physical_model)
    sensor_type = sample_sensor_type(rng, scale_factor)
    if use_physical_model:
        depth, occluded_lr, occluded = simulate_depth_camera(rng, color, ground_truth, shape, sensor_type)
        unreliability = 1 if sensor_type in TRIANGULATION_SENSORS else np.interp(scale_factor, (3.4, 4), (0.4, 0.5))
    else:
        depth, occluded_lr, occluded = apply_sensor_noise(rng, color, ground_truth, shape)
        unreliability = 0
    depth_pixel_occluded = resize_mask(occluded_lr, ground_truth.shape)
    return _TrainingSample(color, depth, ground_truth, depth_pixel_occluded, occluded, np.float32(unreliability))


def _crop_sample(rng: Generator, sample: _TrainingSample, tile_count: int) -> _TrainingSample:
    """Return an augmented square of `tile_count` tiles. Depth edges are favored, except for triangulation."""

    def crop(image: Array, corner: Array) -> Array:
        tile_size = len(image) // _TILE_COUNT
        top, left = tile_size * corner
        return image[top : top + tile_size * tile_count, left : left + tile_size * tile_count]

    corners = rng.integers(_TILE_COUNT - tile_count + 1, size=(1 if sample.unreliability == 1 else 3, 2))
    corner = max(corners, key=lambda candidate: count_depth_edges(crop(sample.ground_truth, candidate)))
    images = [crop(image, corner) for image in sample[:-1]]
    if rng.random() < 0.5:
        images = [image.swapaxes(0, 1) for image in images]
    color, *others = map(np.ascontiguousarray, images)
    color = degrade_color(rng, color, may_shift=not sample.unreliability)
    return _TrainingSample._make([color, *others, sample.unreliability])


def _sample_recorded_batch(rng: Generator, frames: Sequence[RecordedFrame]) -> SensorBatch:
    scale_factor = frames[int(rng.integers(len(frames)))].scale_factor
    frames = [frame for frame in frames if frame.scale_factor == scale_factor]
    stride, tile_count = _sample_stride_and_tile_count(rng)
    size = tile_count * _TILE_SIZE
    crops = [sample_recorded_crop(rng, frames[index], size) for index in rng.integers(len(frames), size=_BATCH_SIZE)]
    empty_mask = np.zeros((size, size), bool)
    return _collate([_TrainingSample(*crop, empty_mask, empty_mask, _RECORDED_UNRELIABILITY) for crop in crops], stride)
