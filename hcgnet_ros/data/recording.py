"""Training targets from a camera's own recording, which has no ground truth.

The input is the depth that the camera measured. The target never contains that input's noise: it is the median of
the neighboring frames where the view is stationary, or else pixels that are withheld from the input.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from hcgnet_ros.data.random_utils import sample_smooth_noise
from hcgnet_ros.data.scene_sampler import Scene
from hcgnet_ros.data.statistical_camera import resample_depth
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage
from hcgnet_ros.utils.units import INLIER_TOLERANCE

_MAX_FRAME_OFFSET = 5
_MIN_MEDIAN_COUNT = 3
_MIN_INLIER_FRACTION = 0.75
_MAX_GRAY_DIFFERENCE = 6  # Between two blurred images of a stationary view
_MIN_STATIONARY_FRACTION = 0.7  # Of the pixels. Below it, the camera moved.
_MAX_DEPTH_DRIFT = 0.003  # The mean relative change of depth, which reveals motion in front of a textureless wall
_EDGE_DEPTH_RATIO = 1.05  # Within 5x5 depth pixels


class RecordedFrame(NamedTuple):
    """One frame of a recording. All images have the size of the registered depth."""

    color: RgbImage
    depth: DepthImage
    temporal_median: DepthImage | None  # Of other frames, NaN where the view changed. None if the camera moved.
    scale_factor: float


def prepare_recorded_frames(
    frames: Sequence[Scene], scale_factor: float, indices: Sequence[int] | None = None
) -> list[RecordedFrame]:
    """Return the frames at `indices`, or all, with their medians. `frames` is color and depth in recorded order."""
    grays = [cv2.GaussianBlur(cv2.cvtColor(color, cv2.COLOR_RGB2GRAY), (0, 0), 1.5) for color, _ in frames]
    prepared = []
    for index in range(len(frames)) if indices is None else indices:
        color, depth = frames[index]
        neighbors = []
        for other in range(max(index - _MAX_FRAME_OFFSET, 0), min(index + _MAX_FRAME_OFFSET + 1, len(frames))):
            other_depth = frames[other][1]
            if other == index or other_depth.shape != depth.shape:
                continue
            changed = cv2.absdiff(grays[index], grays[other]) > _MAX_GRAY_DIFFERENCE
            is_stationary = cv2.dilate(changed.view(np.uint8), np.ones((9, 9), np.uint8)) == 0
            if is_stationary.mean() >= _MIN_STATIONARY_FRACTION and _has_same_depth(depth, other_depth):
                neighbors.append(np.where(is_stationary, other_depth, np.float32(np.nan)))
        median = _compute_median(neighbors) if len(neighbors) >= _MIN_MEDIAN_COUNT else None
        prepared.append(RecordedFrame(color, depth, median, scale_factor))
    return prepared


def _has_same_depth(first: DepthImage, second: DepthImage) -> bool:
    """Return whether no quadrant's mean depth differs. Quadrants also reveal a rotation, which cancels overall."""
    change = (second[::2, ::2] / first[::2, ::2] - 1).clip(-INLIER_TOLERANCE, INLIER_TOLERANCE)
    quadrants = [quadrant for half in np.array_split(change, 2) for quadrant in np.array_split(half, 2, axis=1)]
    drifts = [abs(np.nanmean(quadrant)) for quadrant in quadrants if np.isfinite(quadrant).any()]
    return bool(drifts) and max(drifts) <= _MAX_DEPTH_DRIFT


def _compute_median(depths: Sequence[DepthImage]) -> DepthImage:
    """Return the median of each pixel's valid values, or NaN where they are too few or too scattered.

    A target that is itself an outlier would train the network to discard correct measurements.
    """
    ordered = np.sort(depths, 0)  # NaN sorts last. np.nanmedian is several times slower.
    count = np.isfinite(ordered).sum(0, keepdims=True)
    median = (np.take_along_axis(ordered, (count - 1) // 2, 0) + np.take_along_axis(ordered, count // 2, 0)) / 2
    inlier_count = (np.abs(ordered - median) <= INLIER_TOLERANCE / 2 * median).sum(0)
    is_reliable = inlier_count >= np.maximum(_MIN_INLIER_FRACTION * count, _MIN_MEDIAN_COUNT)
    return np.where(is_reliable, median, np.float32(np.nan))[0]


def create_input_and_target(
    rng: Generator, frame: RecordedFrame, shape: tuple[int, int]
) -> tuple[RgbImage, DepthImage, DepthImage]:
    """Return the color at `shape`, the input depth, and the target at `shape`, which is NaN where unknown."""
    depth = frame.depth
    if frame.temporal_median is None:
        withheld = sample_smooth_noise(rng, depth.shape, 2.5) > 1.2
        target = np.where(withheld & ~_find_edges(depth), depth, np.float32(np.nan))
        depth = np.where(np.isnan(target), depth, np.float32(np.nan))
    else:
        target = np.where(_find_edges(frame.temporal_median), np.float32(np.nan), frame.temporal_median)
    return cv2.resize(frame.color, shape[::-1], interpolation=cv2.INTER_CUBIC), depth, resample_depth(target, shape)


def _find_edges(depth: DepthImage) -> Array:
    """Return the pixels near a depth edge or a large hole, where a camera makes the same error in every frame."""
    window = np.ones((5, 5), np.uint8)
    is_edge = cv2.dilate(np.nan_to_num(depth), window) > _EDGE_DEPTH_RATIO * cv2.erode(
        np.nan_to_num(depth, nan=1e6), window
    )
    large_holes = cv2.morphologyEx(np.isnan(depth).view(np.uint8), cv2.MORPH_OPEN, window[:3, :3])
    return np.asarray(is_edge | (cv2.dilate(large_holes, window) > 0))


def sample_recorded_crop(rng: Generator, frame: RecordedFrame, size: int) -> tuple[RgbImage, DepthImage, DepthImage]:
    """Apply `create_input_and_target` to a random crop of `size` x `size` output pixels. A small frame is padded."""
    depth_size = round(size / frame.scale_factor)
    top, left = (rng.integers(max(length - depth_size, 0) + 1) for length in frame.depth.shape)

    def crop(image: Array) -> Array:
        image = image[top : top + depth_size, left : left + depth_size]
        return cv2.copyMakeBorder(image, 0, depth_size - len(image), 0, depth_size - image.shape[1], cv2.BORDER_REFLECT)

    median = None if frame.temporal_median is None else crop(frame.temporal_median)
    cropped = RecordedFrame(crop(frame.color), crop(frame.depth), median, frame.scale_factor)
    return create_input_and_target(rng, cropped, (size, size))
