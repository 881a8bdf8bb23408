"""Applies a small camera rotation to a depth image."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hcgnet_ros.geometry.camera import Camera
from hcgnet_ros.geometry.projection import compute_pixel_rays, render_z_buffer


def rotate_depth(depth: Tensor, rotation: Tensor, camera: Camera) -> Tensor:
    """Return `depth`, (h, w) in meters, after the 3x3 `rotation` of its points about the center of `camera`.

    Forward splatting loses no measurement, and backward warping closes the cracks that it leaves.
    """
    ray_x, ray_y = compute_pixel_rays(camera, depth.device)

    def project_rays(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, y, z = (row[0] * ray_x + (row[1] * ray_y + row[2]) for row in matrix)
        return x / z * camera.fx + (camera.cx + 0.5), y / z * camera.fy + (camera.cy + 0.5), z

    column, row, z = project_rays(rotation)
    splatted = render_z_buffer(column, row, torch.where(depth > 0, depth * z, math.inf), camera.shape)[1:-1, 1:-1]
    column, row, z = project_rays(rotation.T)
    column = (column + 1).clamp(0, camera.width + 1).long()
    row = (row + 1).clamp(0, camera.height + 1).long()
    warped = F.pad(depth, (1,) * 4, value=math.nan).flatten()[row * (camera.width + 2) + column] / z
    return torch.where(splatted < math.inf, splatted, warped)
