"""Projection between pixels and 3D points, on tensors of any device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hcgnet_ros.geometry.camera import OUTSIDE_IMAGE_PX, Camera


class LensProjection:
    """Projects points through a camera's distortion model, like `cv2.projectPoints`."""

    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._max_squared_radius = camera.compute_max_ray_tangent() ** 2

    def __call__(self, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        """Return the column and row of each point, (2, ...). The arguments have one shape.

        Points behind the camera or outside the valid range of the distortion model lie far outside the image.
        """
        camera = self._camera
        pixels = z.new_empty(2, *z.shape)
        is_behind = torch.le(z, 0, out=torch.empty_like(z))
        z = z.clamp(min=1e-12)
        x = torch.div(x, z, out=pixels[0])
        y = torch.div(y, z, out=pixels[1])
        squared_radius = (x * x).addcmul_(y, y)
        is_invisible = torch.ge(squared_radius, self._max_squared_radius, out=z).clamp_(min=is_behind)
        squared_radius.clamp_(max=self._max_squared_radius)
        if camera.fisheye:
            radius = squared_radius.sqrt_().clamp_(min=1e-8)
            angle = radius.atan()
            pixels.mul_(_evaluate_polynomial(angle * angle, (1, *camera.distortion)).mul_(angle).div_(radius))
        elif camera.distortion:
            _distort_in_place(pixels, squared_radius, camera.distortion)
        x.mul_(camera.fx).add_(camera.cx).lerp_(x.new_full((), OUTSIDE_IMAGE_PX), is_invisible)
        y.mul_(camera.fy).add_(camera.cy)
        return pixels


def _distort_in_place(points: Tensor, squared_radius: Tensor, distortion: Sequence[float]) -> None:
    """Apply OpenCV's radial, tangential, thin prism and tilt distortion to normalized coordinates, (2, ...)."""
    k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4, tilt_x, tilt_y = (*distortion, *[0.0] * 10)[:14]
    x, y = points
    gain = _evaluate_polynomial(squared_radius, (1, k1, k2, k3))
    if k4 or k5 or k6:
        gain.div_(_evaluate_polynomial(squared_radius, (1, k4, k5, k6)))
    points.mul_(gain.add_(x, alpha=2 * p2).add_(y, alpha=2 * p1))
    for coordinate, linear, quadratic in ((x, p2 + s1, s2), (y, p1 + s3, s4)):
        coordinate.add_(squared_radius, alpha=linear)
        if quadratic:
            coordinate.addcmul_(squared_radius, squared_radius, value=quadratic)
    if tilt_x or tilt_y:
        cos_x, sin_x = math.cos(tilt_x), math.sin(tilt_x)
        cos_y, sin_y = math.cos(tilt_y), math.sin(tilt_y)
        z = sin_y * x - cos_y * sin_x * y + cos_y * cos_x
        y.mul_(cos_y).sub_(x, alpha=sin_x * sin_y).div_(z)
        x.mul_(cos_x).div_(z)


def _evaluate_polynomial(value: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Evaluate by Horner's method. There are at least two `coefficients`, in order of increasing power."""
    result = (value * coefficients[-1]).add_(coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result.mul_(value).add_(coefficient)
    return result


def compute_pixel_rays(camera: Camera, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return x as (1, W) and y as (H, 1) of a pinhole camera's rays at z = 1."""
    x = (torch.arange(camera.width, device=device) - camera.cx) / camera.fx
    y = (torch.arange(camera.height, device=device) - camera.cy) / camera.fy
    return x[None], y[:, None]


def compute_pixel_indices(x: Tensor, y: Tensor, shape: tuple[int, int], border: int, offset: float = 0) -> Tensor:
    """Return the flat int64 index of pixel `floor((x, y) + offset)` in an image of `shape` padded by `border`.

    Coordinates outside the padded image, and NaN, are clamped to its outermost pixels.
    """
    height, width = (size + 2 * border for size in shape)
    column = (x + (border + offset)).nan_to_num_().clamp_(0, width - 1).int()
    row = (y + (border + offset)).nan_to_num_().clamp_(0, height - 1).int()
    return column.add_(row, alpha=width).flatten().long()


def render_z_buffer(x: Tensor, y: Tensor, z: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return the minimum `z` in each pixel `floor((x, y))`, or infinity, as (H + 2, W + 2) with a one-pixel border."""
    height, width = shape
    z_buffer = z.new_full((height + 4, width + 4), math.inf)
    z_buffer.view(-1).scatter_reduce_(0, compute_pixel_indices(x, y, shape, border=2), z.flatten(), "amin")
    return z_buffer[1:-1, 1:-1]
