"""Colored point clouds from rectified depth."""

import math

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcgnet_ros.geometry.camera import Camera
from hcgnet_ros.utils.types import Array

# float32 (rows, columns, 4): x, y and z in meters, and a color whose bytes are blue, green, red and 255
PointCloud = Array
_CPU_POINT_COUNT = 300_000
# The largest clouds that DDS was measured to carry at 30 Hz, and to deliver at all. See docs/downstream.md.
_CUDA_POINT_COUNT = 1920 * 1080
_MAX_POINT_COUNT = 2048 * 1536


def compute_default_cloud_stride(camera: Camera, scale_factor: float, is_cuda: bool) -> int:
    """Return the cloud's stride in output pixels.

    A CPU makes about 300,000 points, and a GPU every pixel up to 1920x1080. Either makes more if the cloud would be
    sparser than the depth sensor, up to 2048x1536 points.

    Args:
        camera: The output camera.
        scale_factor: Output pixels for each pixel of the depth sensor, along one axis.
        is_cuda: Whether the pipeline runs on a GPU.
    """
    pixel_count = camera.width * camera.height
    if is_cuda:
        stride = math.ceil(math.sqrt(pixel_count / _CUDA_POINT_COUNT))
    else:
        stride = round(math.sqrt(pixel_count / _CPU_POINT_COUNT))
    sensor_stride = math.floor(scale_factor + 0.01)  # The margin absorbs rounding of the registered image's size.
    return max(min(stride, sensor_stride), math.ceil(math.sqrt(pixel_count / _MAX_POINT_COUNT)))


class CloudProjection(nn.Module):
    """Makes an organized cloud from the nearest pixel of each `stride` x `stride` block, which keeps thin objects."""

    def __init__(self, camera: Camera, stride: int) -> None:
        super().__init__()
        self._camera = camera
        self._stride = stride

    def forward(self, depth: Tensor, color: Tensor) -> Tensor:
        """Return the bits of a PointCloud as int32, because some packed colors are NaN, which a float copy may alter.

        Args:
            depth: (H, W) in meters, with NaN for invalid pixels. A block without a valid pixel gives a NaN point.
            color: uint8 RGB, (H, W, 3).
        """
        camera = self._camera
        row = torch.arange(camera.height, device=depth.device, dtype=torch.float32)[:, None]
        column = torch.arange(camera.width, device=depth.device, dtype=torch.float32)
        packed_color = _pack_color(color)
        if self._stride > 1:
            depth, row, column = _select_nearest_pixels(depth, self._stride)
            indices = column.int().add_(row.int(), alpha=camera.width)
            packed_color = packed_color.flatten().index_select(0, indices.flatten()).view_as(depth)
        x = column.sub_(camera.cx).div_(camera.fx) * depth
        y = row.sub_(camera.cy).div_(camera.fy) * depth
        fields = [x.view(torch.int32), y.view(torch.int32), depth.view(torch.int32), packed_color]
        if depth.is_cpu:  # OpenCV interleaves ten times faster than torch.
            return torch.from_numpy(cv2.merge([field.numpy() for field in fields]))
        return torch.stack(fields, 2)


def _pack_color(color: Tensor) -> Tensor:
    """Convert uint8 (H, W, 3) RGB to int32 (H, W) with the bytes blue, green, red and 255."""
    if color.is_cpu:
        bgra = torch.from_numpy(cv2.cvtColor(color.numpy(), cv2.COLOR_RGB2BGRA))
    else:
        bgra = F.pad(color.flip(2), (0, 1), value=255).contiguous()
    return bgra.view(torch.int32)[..., 0]


def _select_nearest_pixels(depth: Tensor, stride: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the depth, row and column of each block's nearest pixel. On a CPU this is faster than max pooling."""
    height, width = depth.shape
    far = torch.finfo(depth.dtype).max
    depth = depth.nan_to_num(far)
    if height % stride or width % stride:
        depth = F.pad(depth, (0, -width % stride, 0, -height % stride), value=far)
    rows = torch.arange(depth.shape[0], device=depth.device, dtype=torch.float32)[:, None]
    columns = torch.arange(depth.shape[1], device=depth.device, dtype=torch.float32)

    row_depth = depth[::stride].clone()
    block_rows = rows[::stride].expand_as(row_depth).clone()
    for offset in range(1, stride):
        candidate = depth[offset::stride]
        block_rows.lerp_(rows[offset::stride], torch.lt(candidate, row_depth, out=torch.empty_like(row_depth)))
        row_depth.clamp_(max=candidate)

    nearest = row_depth[:, ::stride].clone()
    row = block_rows[:, ::stride].clone()
    column = columns[::stride].expand_as(nearest).clone()
    for offset in range(1, stride):
        candidate = row_depth[:, offset::stride].contiguous()
        is_nearer = torch.lt(candidate, nearest, out=torch.empty_like(nearest))
        row.lerp_(block_rows[:, offset::stride].contiguous(), is_nearer)
        column.lerp_(columns[offset::stride].contiguous(), is_nearer)
        nearest.clamp_(max=candidate)
    return nearest.masked_fill_(nearest == far, math.nan), row, column


def remove_invalid_points(cloud: PointCloud) -> PointCloud:
    """Return the finite points of `cloud` as one row."""
    points = cloud.reshape(-1, 4)
    return np.compress(np.isfinite(points[:, 2]), points, axis=0)[None]
