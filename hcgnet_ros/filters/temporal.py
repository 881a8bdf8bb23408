"""A recursive temporal filter with motion compensation. It runs on the device without host synchronization."""

import math

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from hcgnet_ros.geometry.camera import Camera
from hcgnet_ros.geometry.projection import compute_pixel_rays
from hcgnet_ros.utils.image_ops import max_filter, resize_nearest
from hcgnet_ros.utils.types import Array, RgbImage

_HISTORY_WEIGHT = 0.9
_MOTION_WEIGHT = 0.5  # Scales that weight for the low spatial frequencies, while the camera moves
_SURFACE_TOLERANCE = 0.05  # Relative depth difference at which the history has no weight
# Relative limits of the result, beyond and in front of the current depth. An obstacle must not appear farther away.
_MAX_FARTHER, _MAX_NEARER = 0.004, 0.015
_NOISE_DRIFT = 0.0015  # Relative change of the mean depth that is attributed to noise
_CONFIDENCE_DECAY = 0.6  # For each frame of a dropout
_MIN_CONFIDENCE = 0.1  # With the decay, this bridges at most four frames.
_MAX_GRID_PIXEL_COUNT = 320_000  # Larger images are filtered on a strided grid.
_SUPPORT_STRIDE, _SUPPORT_RADIUS = 4, 2  # Pixels; strides
_VISIBLE_GRAY_RANGE = (16, 250)
_MIN_TEXTURE_CONTRAST = 8  # Gray levels
_TEXTURE_WINDOW_PX = 15
_SPECKLE_BLOCK_PX = 48
_MAX_SPECKLE_DENSITY = 0.06


def classify_pixels(color: RgbImage, changed: Array) -> Array:
    """Decide for each pixel how far the color image justifies the use of the previous depth.

    Args:
        color: The current thumbnail, (H, W, 3).
        changed: (H, W) uint8, nonzero where it differs from the previous one after motion compensation.

    Returns:
        (H, W) uint8. 0: changed, or too dark or bright to show a change. 1: unchanged, so depth is smoothed and
        sparse dropouts are bridged. 2: also textured, so any occluder would be visible, and all dropouts are bridged.
    """
    gray = cv2.blur(cv2.cvtColor(color, cv2.COLOR_RGB2GRAY), (3, 3))
    is_usable = (changed == 0) & (gray >= _VISIBLE_GRAY_RANGE[0]) & (gray <= _VISIBLE_GRAY_RANGE[1])
    is_textured = (
        cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, np.ones((_TEXTURE_WINDOW_PX,) * 2, np.uint8)) > _MIN_TEXTURE_CONTRAST
    )
    return np.asarray(is_usable * (1 + is_textured.view(np.uint8)), np.uint8)


def compute_grid_stride(shape: tuple[int, ...]) -> int:
    """Return the stride of the grid on which the filter compares depth images of this shape."""
    return math.ceil(math.sqrt(shape[0] * shape[1] / _MAX_GRID_PIXEL_COUNT))


class TemporalFilter(nn.Module):
    """Blends each pixel with the previous output at the same 3D point.

    Args:
        camera: The intrinsics of the depth images.
        is_moving: Whether to compensate for camera motion. Dropouts are bridged only for a stationary camera.
    """

    def __init__(self, camera: Camera, is_moving: bool) -> None:
        super().__init__()
        self._camera = camera
        self._is_moving = is_moving
        self._stride = compute_grid_stride(camera.shape)

    def forward(
        self,
        depth: Tensor,
        confidence: Tensor,
        registered_depth: Tensor,
        previous_depth: Tensor,
        previous_confidence: Tensor,
        pixel_classes: Tensor,
        motion: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the filtered depth and confidence.

        Args:
            depth: (H, W) meters, with NaN for invalid pixels.
            confidence: (H, W), from 0 to 1.
            registered_depth: (h, w): the measurements from which `depth` was computed.
            previous_depth: (H, W): the previous output.
            previous_confidence: (H, W): its confidence.
            pixel_classes: The result of `classify_pixels`, resized to the grid of `compute_grid_stride`.
            motion: (4, 4): takes points from the current camera frame to the previous one.
        """
        grid = (slice(None, None, self._stride),) * 2
        current = depth[grid].contiguous()
        if self._is_moving:
            difference = self._compute_warped_difference(current, previous_depth, motion)
        else:
            difference = previous_depth[grid] - current
        difference = difference.div_(current).nan_to_num_(1, 1, 1)
        weight = difference.square().mul_(-(_SURFACE_TOLERANCE**-2)).add_(1).clamp_(min=0)
        if self._is_moving:  # An error of the motion is a smooth offset, which a high weight would accumulate.
            difference = difference.sub_(_compute_local_mean(difference, weight), alpha=1 - _MOTION_WEIGHT)
        else:  # A uniform wall can approach without a change of color, but then all of it does.
            drift = (weight[::4] * difference[::4]).sum() / weight[::4].sum().clamp(min=1)
            difference = difference - (drift - drift.clamp(-_NOISE_DRIFT, _NOISE_DRIFT))
        weight = weight.mul_(pixel_classes.clamp(max=1))
        factor = weight.mul_(difference).mul_(_HISTORY_WEIGHT).clamp_(-_MAX_NEARER, _MAX_FARTHER).add_(1)
        if self._stride > 1:
            factor = nn.functional.interpolate(factor[None, None], scale_factor=self._stride)[0, 0]
        filtered = depth * factor[: depth.shape[0], : depth.shape[1]]
        if self._is_moving:
            return filtered, confidence

        is_invalid = depth.isnan()
        is_dropout = is_invalid[grid] & (previous_confidence[grid] > _MIN_CONFIDENCE / _CONFIDENCE_DECAY)
        is_dropout &= _find_supported_pixels(current, registered_depth, previous_depth[grid], self._stride)
        is_dropout &= pixel_classes > _find_dense_regions(is_dropout)
        is_bridged = _repeat_pixels(is_dropout, self._stride, depth.shape) & is_invalid
        return (
            torch.where(is_bridged, previous_depth, filtered),
            torch.addcmul(confidence, previous_confidence, is_bridged.to(torch.uint8), value=_CONFIDENCE_DECAY),
        )

    def _compute_warped_difference(self, current: Tensor, previous_depth: Tensor, motion: Tensor) -> Tensor:
        """Return the previous depth at each current point, minus the depth of that point in the previous frame."""
        camera = self._camera
        ray_x, ray_y = compute_pixel_rays(camera, current.device)
        ray_x, ray_y = ray_x[:, :: self._stride], ray_y[:: self._stride]
        # Pixel coordinates times z. They are offset by the padding, and by a half so that truncation rounds them.
        rows = (
            camera.fx * motion[0] + (camera.cx + 1.5) * motion[2],
            camera.fy * motion[1] + (camera.cy + 1.5) * motion[2],
            motion[2],
        )
        x, y, z = ((row[0] * ray_x + (row[1] * ray_y + row[2])).mul_(current).add_(row[3]) for row in rows)
        x = x.div_(z).nan_to_num_(0).clamp_(0, camera.width + 1).int()
        y = y.div_(z).nan_to_num_(0).clamp_(0, camera.height + 1).int()
        padded = nn.functional.pad(previous_depth, (1,) * 4, value=math.nan)
        indices = x.add_(y, alpha=camera.width + 2).flatten()
        return padded.flatten().index_select(0, indices).view_as(z).sub_(z)


def _compute_local_mean(values: Tensor, weight: Tensor) -> Tensor:
    """Return the weighted mean of `values` in 4x3 blocks, interpolated bilinearly to their (H, W) shape."""
    sparse_weight = weight[::4, ::4]
    sums = nn.functional.adaptive_avg_pool2d(torch.stack([sparse_weight * values[::4, ::4], sparse_weight]), (3, 4))
    means = sums[0] / sums[1].clamp(min=1e-3)
    return nn.functional.interpolate(means[None, None], values.shape, mode="bilinear")[0, 0]


def _find_dense_regions(mask: Tensor) -> Tensor:
    """Return the blocks in which `mask` covers too much to be speckle, and could be an object."""
    size = _SPECKLE_BLOCK_PX
    padded = nn.functional.pad(mask.to(torch.uint8), (0, -mask.shape[1] % size, 0, -mask.shape[0] % size))
    counts = padded.unflatten(0, (-1, size)).sum(1, dtype=torch.uint8).unflatten(1, (-1, size)).sum(2)
    is_dense = max_filter(counts.float(), 1) > _MAX_SPECKLE_DENSITY * size**2
    return is_dense.repeat_interleave(size, 1).repeat_interleave(size, 0)[: mask.shape[0], : mask.shape[1]]


def _find_supported_pixels(current: Tensor, registered_depth: Tensor, previous: Tensor, stride: int) -> Tensor:
    """Return where the previous surface continues nearby in `current`, and nothing nearer was measured in its place."""
    block = max(1, _SUPPORT_STRIDE // stride)
    nearest_inverse = max_filter((1 / current[::block, ::block]).nan_to_num(0), _SUPPORT_RADIUS)
    is_continued = _repeat_pixels(nearest_inverse, block, current.shape) * previous > 1 - 2 * _SURFACE_TOLERANCE
    measured = resize_nearest(registered_depth, current.shape)
    return is_continued & ~((measured > 0) & (measured < (1 - _SURFACE_TOLERANCE) * previous))


def _repeat_pixels(image: Tensor, factor: int, shape: torch.Size) -> Tensor:
    """Upsample `image` by an integer `factor`, and crop it to `shape`."""
    if factor == 1:
        return image
    widened = torch.stack([image] * factor, 2).flatten(1)
    return widened[:, None].expand(-1, factor, -1).flatten(0, 1)[: shape[0], : shape[1]]
