"""Registers depth to the color camera.

Forward splatting into a z-buffer decides which surface each target pixel sees. Backward warping then reads the pixel's
value from the depth image. So surfaces have no cracks, planes stay planar, and objects keep their size. Backward
warping can miss thin objects, so their pixels are also splatted directly.

Internally, images hold inverse depth, with 0 for invalid pixels, so the nearest surface is a maximum. Masks are float
0 or 1, because on a CPU torch's boolean operations and `where` are several times slower than float arithmetic.
"""

import math
from dataclasses import replace

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcgnet_ros.geometry.camera import Camera, Rig, Transform, get_camera_rays
from hcgnet_ros.geometry.projection import LensProjection, compute_pixel_indices, compute_pixel_rays
from hcgnet_ros.geometry.surfaces import BACKGROUND_RATIO, SUPPORT_TOLERANCE, find_thin_pixels
from hcgnet_ros.utils.image_ops import materialize, max_filter, pad_border
from hcgnet_ros.utils.resize import resize_image
from hcgnet_ros.utils.types import Array, DepthImage

_MIN_DEPTH_M = 0.1  # Bounds the parallax that can move a point into the target's view
_OCCLUDER_RADIUS_PX = 3  # How far a surface is assumed to continue into an adjacent hole
_MAX_SMOOTH_CURVATURE = 0.02  # The largest relative second difference at which depth is interpolated
_MAX_REPROJECTION_ERROR_PX = 1.0
_TOO_NEAR_MASK_WIDTH = 64
_TOO_NEAR_DEPTH_COUNT = 24


class Registration(nn.Module):
    """Registers depth images for one calibration. On a GPU, a call needs no host synchronization and has fixed shapes.

    The intermediate "view" is a pinhole camera at the source's optical center, with the target's orientation and
    focal length. It differs from the target by a translation only.

    Attributes:
        is_identity: Whether the input is already registered, and is returned unchanged.
    """

    _source_rays: Tensor  # (3, h * w): each source pixel's ray along the view's axes, or NaN
    _neighbor_offsets: Tensor  # (8, 1): flat index offsets in the padded source image
    _target_rays: Tensor  # (3, H, W): each target pixel's ray along the source's axes
    _view_indices: Tensor  # Each view pixel's flat index in the padded source image
    _view_ray_z: Tensor  # Each view pixel's ray along the source's z axis, or 0 outside the source image
    _view_x: Tensor
    _view_y: Tensor

    def __init__(self, source: Camera, target: Camera, transform: Transform, device: torch.device) -> None:
        """Precompute the maps. `target` is a pinhole camera, and `transform` maps points from `source` to it."""
        super().__init__()
        self._description = repr((source, target, transform))
        self.is_identity = transform == Transform() and source.has_same_pixels(target)
        if self.is_identity:
            return
        self._target = target
        self._translation = [float(value) for value in transform.translation]
        rotation = transform.matrix[:3, :3]
        self._source_translation = (rotation.T @ transform.translation).tolist()
        # Projects to grid_sample's coordinates in the source image with a border of one pixel
        normalized = source.crop(-1, -1, source.width + 2, source.height + 2).resize(2, 2)
        self._project_to_source = LensProjection(replace(normalized, cx=normalized.cx - 0.5, cy=normalized.cy - 0.5))

        view = _create_view(target, transform)
        pixels = source.compute_source_pixels(view, rotation)
        is_inside = _is_inside_image(pixels, source)
        # A depth camera often covers only a part of the color camera's view.
        left, top, width, height = cv2.boundingRect(cv2.dilate(is_inside.view(np.uint8), np.ones((5, 5), np.uint8)))
        view = view.crop(left, top, max(width, 1), max(height, 1))
        roi = np.s_[top : top + view.height, left : left + view.width]
        x, y = torch.from_numpy(pixels[roi]).unbind(2)
        view_x, view_y = compute_pixel_rays(view, torch.device("cpu"))
        row_step = source.width + 2
        offsets = [row * row_step + column for row in (-1, 0, 1) for column in (-1, 0, 1) if row or column]
        buffers = {
            "_source_rays": _compute_source_rays(source, rotation, view).flatten(1),
            "_neighbor_offsets": torch.tensor(offsets)[:, None],
            "_target_rays": _rotate_rays(rotation.T, target.compute_pinhole_rays()),
            "_view_indices": compute_pixel_indices(x, y, source.shape, border=1, offset=0.5).int(),
            "_view_ray_z": _rotate_rays(rotation.T[2:], view.compute_pinhole_rays() * is_inside[roi])[0],
            "_view_x": view_x,
            "_view_y": view_y,
        }
        for name, values in buffers.items():
            self.register_buffer(name, values.to(device))

    def forward(self, depth: Tensor) -> Tensor:
        """Return the target's (H, W) depth in meters, with NaN for invalid pixels.

        Args:
            depth: The source's float32 (h, w) depth in meters. Only positive, finite values are valid.
        """
        if self.is_identity:
            return depth
        return self.restore_thin_objects(*self.register_surfaces(depth))

    def extra_repr(self) -> str:
        """Return the calibration, so that it is part of the key of the compilation cache."""
        return self._description

    def register_surfaces(self, depth: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return, as inverse depth: the target image, the nearest surface over each pixel, and the padded source."""
        padded = pad_border(depth.reciprocal().nan_to_num_(0, 0, 0).clamp_(min=0), 1)
        if not any(self._translation):
            registered = self._sample_source(padded, *self._target_rays)
            return registered, registered.clone(), padded
        surface, splatted = self._splat_forward(padded)
        return self._resolve_occlusions(surface, splatted, self._warp_backward(padded, surface)), surface, padded

    def _splat_forward(self, padded: Tensor) -> tuple[Tensor, Tensor]:
        """Return, for each target pixel, the nearest surface that may cover it and the nearest point inside it."""
        measured = padded.flatten().index_select(0, self._view_indices).view_as(self._view_ray_z).mul_(self._view_ray_z)
        # A hole next to a surface may be a part of that surface, so it must hide the background too.
        # The surface grows one pixel at a time, so that it projects without cracks.
        occluders = measured
        is_in_view = self._view_ray_z.sign()
        for _ in range(_OCCLUDER_RADIUS_PX):
            is_hole = (1 - occluders.sign()).mul_(is_in_view)
            occluders = materialize(occluders.addcmul(max_filter(occluders, 1), is_hole))

        x, y, inverse_depth = self._project_to_target(self._view_x, self._view_y, occluders)
        corners = self._splat_nearest(x, y, inverse_depth, offset=0)
        rows = torch.maximum(corners[1:-3], corners[2:-2])
        surface = materialize(torch.maximum(rows[:, 1:-3], rows[:, 2:-2]))
        return surface, self._splat_nearest(x, y, inverse_depth.mul_(measured.sign_()), offset=0.5)[2:-2, 2:-2]

    def _splat_nearest(self, x: Tensor, y: Tensor, inverse_depth: Tensor, offset: float) -> Tensor:
        """Return the maximum in each target pixel `floor((x, y) + offset)`, with a border of two pixels."""
        z_buffer = inverse_depth.new_zeros(self._target.height + 4, self._target.width + 4)
        indices = compute_pixel_indices(x, y, self._target.shape, border=2, offset=offset)
        z_buffer.view(-1).scatter_reduce_(0, indices, inverse_depth.flatten(), "amax")
        return z_buffer

    def _project_to_target(self, x: Tensor, y: Tensor, inverse_depth: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the target's column, row and inverse depth for view rays (x, y, 1) and their inverse depth."""
        target = self._target
        tx, ty, tz = self._translation
        depth_ratio = (inverse_depth * tz).add_(1)
        column = torch.add(x * target.fx, inverse_depth, alpha=tx * target.fx).div_(depth_ratio).add_(target.cx)
        row = torch.add(y * target.fy, inverse_depth, alpha=ty * target.fy).div_(depth_ratio).add_(target.cy)
        return column, row, torch.div(inverse_depth, depth_ratio, out=depth_ratio).nan_to_num_(0, 0, 0)

    def _warp_backward(self, padded: Tensor, surface: Tensor) -> Tensor:
        """Return the target's inverse depth of what the source measured in the direction of each `surface` point."""
        rays = [ray.sub(surface, alpha=offset) for ray, offset in zip(self._target_rays, self._source_translation)]
        sampled = self._sample_source(padded, *rays)
        depth_ratio = (sampled - surface).mul_(self._translation[2]).add_(1)
        return sampled.div_(depth_ratio).nan_to_num_(0, 0, 0).clamp_(min=0)

    def _sample_source(self, padded: Tensor, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        """Return the reciprocal of the factor that extends each ray (x, y, z) to the measured surface, or 0.

        Sampling is bilinear on smooth surfaces, and nearest-neighbor at depth edges and holes.
        """
        center = padded[1:-1, 1:-1]
        replicated = materialize(F.pad(center[None], (1, 1, 1, 1), mode="replicate")[0])
        horizontal = (replicated[1:-1, :-2] + replicated[1:-1, 2:]).sub_(center, alpha=2).abs_()
        vertical = (replicated[:-2, 1:-1] + replicated[2:, 1:-1]).sub_(center, alpha=2).abs_()
        is_smooth = horizontal.clamp_(min=vertical).div_(_MAX_SMOOTH_CURVATURE).lt_(center)
        smooth = pad_border(center / is_smooth, 1, math.nan)  # Not finite at edges and holes

        grid = materialize(self._project_to_source(x, y, z)).permute(1, 2, 0)[None]
        nearest = F.grid_sample(padded[None, None], grid, "nearest", align_corners=False)[0, 0]
        bilinear = F.grid_sample(smooth[None, None], grid, "bilinear", align_corners=False)[0, 0]
        return bilinear.sub_(nearest).nan_to_num_(0, 0, 0).add_(nearest).mul_(z).nan_to_num_(0, 0, 0).clamp_(min=0)

    def _resolve_occlusions(self, surface: Tensor, splatted: Tensor, warped: Tensor) -> Tensor:
        """Decide the boundary pixels of each `surface`, which the z-buffer widens by one pixel.

        If backward warping hit the surface, the pixel takes that value. If it hit the background, the pixel takes the
        splatted point. If it hit a steep side face or a hole, the pixel is invalid, so that no background shows.
        """
        one_pixel_parallax = 1 / (self._target.fx * math.hypot(*self._translation))  # In inverse depth
        warp_gap = surface - warped
        splat_gap = surface - splatted
        hit_surface = warp_gap.abs().lt_(one_pixel_parallax).mul_(surface.sign())
        hit_background = warp_gap.mul_(2).gt_(splat_gap).mul_(splat_gap.gt_(one_pixel_parallax)).mul_(warped.sign())
        return hit_background.mul_(splatted).lerp_(warped, hit_surface)

    def restore_thin_objects(self, registered: Tensor, surface: Tensor, padded: Tensor) -> Tensor:
        """Return the depth of `registered`, plus the source's thin objects that it lacks and no `surface` hides."""
        source_depth = padded.abs().reciprocal_()
        is_thin = find_thin_pixels(source_depth[1:-1, 1:-1]).flatten()
        if is_thin.is_cpu:  # Few pixels are thin, but selecting them on a GPU would synchronize with the host.
            indices = torch.from_numpy(np.flatnonzero(is_thin.numpy()))
        else:
            indices = torch.arange(len(is_thin), device=is_thin.device)
        width = padded.shape[1] - 2
        padded_indices = indices + 2 * (indices // width) + (width + 3)
        depth = source_depth.take(padded_indices)
        neighbors = source_depth.take(padded_indices + self._neighbor_offsets)
        is_supported = neighbors.sub_(depth).abs_().amin(0) < SUPPORT_TOLERANCE * depth

        x, y, z = self._source_rays[:, indices]
        column, row, inverse_depth = self._project_to_target(x / z, y / z, 1 / (z * depth))
        target = self._target
        is_inside = (column >= -0.5) & (column < target.width - 0.5) & (row >= -0.5) & (row < target.height - 0.5)
        target_indices = compute_pixel_indices(column, row, target.shape, border=0, offset=0.5)
        is_missing = inverse_depth > BACKGROUND_RATIO * registered.take(target_indices)
        is_visible = surface.take(target_indices) <= BACKGROUND_RATIO * inverse_depth
        inverse_depth *= is_thin[indices] & is_supported & is_inside & is_missing & is_visible
        registered.view(-1).scatter_reduce_(0, target_indices, inverse_depth, "amax")
        return registered.reciprocal_().nan_to_num_(math.nan, math.nan, math.nan)


class SurfaceRegistration(nn.Module):
    """`Registration.register_surfaces` as a module. That step has fixed shapes, so it can be compiled."""

    def __init__(self, registration: Registration) -> None:
        super().__init__()
        self.registration = registration

    def forward(self, depth: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the arguments of `Registration.restore_thin_objects`."""
        return self.registration.register_surfaces(depth)


def compute_visible_bounds(source: Camera, target: Camera, transform: Transform) -> tuple[float, float, float, float]:
    """Return the left, top, right and bottom in `target` pixels of all that `source` can see, without clipping."""
    view = _create_view(target, transform)
    view = view.resize(min(view.width, 200), min(view.height, 200))
    is_inside = _is_inside_image(source.compute_source_pixels(view, transform.matrix[:3, :3]), source)
    left, top, width, height = cv2.boundingRect(is_inside.view(np.uint8))
    corners = np.linalg.solve(view.matrix, [[left - 1, left + width], [top - 1, top + height], [1, 1]])
    points = np.hstack([corners, corners * _MIN_DEPTH_M + np.array(transform.translation)[:, None]])
    x, y, _ = target.matrix @ (points / points[2].clip(1e-3))
    return (x.min(), y.min(), x.max(), y.max()) if width else (0, 0, target.width, target.height)


def compute_too_near_mask(depth: DepthImage, rig: Rig, camera: Camera) -> Array | None:
    """Return a uint8 mask of the `camera` pixels that too-near objects may cover, or None without such objects.

    Such objects are -inf in the unregistered `depth` (REP 117). Their distance is unknown, so the mask is the union
    over all distances.
    """
    is_too_near = depth == -np.inf
    if not is_too_near.any():
        return None
    coarse = camera.resize(_TOO_NEAR_MASK_WIDTH, max(1, _TOO_NEAR_MASK_WIDTH * camera.height // camera.width))
    stride = max(1, round(rig.depth.fx / coarse.fx))
    dilated = cv2.dilate(is_too_near.view(np.uint8), np.ones((2 * stride + 1,) * 2, np.uint8))
    matrix = rig.depth_to_color.matrix
    rays = matrix[:3, :3] @ get_camera_rays(rig.depth)[:, ::stride, ::stride][:, dilated[::stride, ::stride] > 0]
    depths = 1 / np.linspace(1e-3, 1 / _MIN_DEPTH_M, _TOO_NEAR_DEPTH_COUNT)
    points = (rays[..., None] * depths).reshape(3, -1) + matrix[:3, 3:]
    x, y, _ = np.nan_to_num(coarse.matrix @ (points / points[2].clip(1e-3)))
    mask = np.zeros(coarse.shape, np.uint8)
    mask[y.round().clip(0, coarse.height - 1).astype(int), x.round().clip(0, coarse.width - 1).astype(int)] = 1
    return resize_image(cv2.dilate(mask, np.ones((5, 5), np.uint8)), camera.shape, cv2.INTER_NEAREST)


def _is_inside_image(pixels: Array, camera: Camera) -> Array:
    x, y = pixels[..., 0] + 0.5, pixels[..., 1] + 0.5
    return np.asarray((x >= 0) & (x <= camera.width) & (y >= 0) & (y <= camera.height))


def _rotate_rays(rotation: Array, rays: Array) -> Tensor:
    return torch.from_numpy(np.einsum("ij,jhw->ihw", rotation.astype(np.float32), rays))


def _compute_source_rays(source: Camera, rotation: Array, view: Camera) -> Tensor:
    """Return the source's (3, h, w) rays along the view's axes, with NaN where undistortion did not converge."""
    rays = get_camera_rays(source)
    pixels = torch.from_numpy(np.indices(source.shape, np.float32)).flip(0)
    error = (LensProjection(source)(*torch.from_numpy(rays)) - pixels).abs_().amax(0)
    has_converged = error < _MAX_REPROJECTION_ERROR_PX * max(1, source.fx / view.fx)
    return _rotate_rays(rotation, rays).where(has_converged, math.nan)


def _create_view(target: Camera, transform: Transform) -> Camera:
    """Return `target` with margins for everything that parallax can move into its image."""
    tx, ty, tz = (offset / _MIN_DEPTH_M for offset in transform.translation)

    def compute_margins(shift: float, size: int) -> tuple[int, int]:
        common = max(tz, 0) * size / 2 + (2 if any(transform.translation) else 0)
        return math.ceil(min(max(shift, 0) + common, size)), math.ceil(min(max(-shift, 0) + common, size))

    left, right = compute_margins(tx * target.fx, target.width)
    top, bottom = compute_margins(ty * target.fy, target.height)
    return target.crop(-left, -top, target.width + left + right, target.height + top + bottom)
