"""The rigid motion of the camera between two color images, and the pixels that this motion does not explain."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from hcgnet_ros.calibration.edges import compute_projection_jacobian
from hcgnet_ros.geometry.camera import Camera, Rig, Transform, get_camera_rays
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

_CHANGE_THRESHOLD = 10  # Gray levels, in the mean of 3x3 pixels
_MIN_CHANGED_FRACTION = 0.005
_MAX_OBJECT_REGION_FRACTION = 0.45
_MIN_DISPLACEMENT_PX = 0.25
_MAX_FEATURE_COUNT = 100
_MIN_INLIER_COUNT = 15
_MIN_INLIER_FRACTION = 0.5
_MIN_INLIER_AREA = 0.25  # Of the image, for the convex hull
_INLIER_THRESHOLD_PX = 1.5
_ROBUST_SCALES_PX = (16, 8, 4, 2, 1, 0.7, 0.5, 0.5)
_DEPTH_GRID_STRIDE = 4  # Thumbnail pixels
_CELL_GRID = (16, 12)
_MIN_STATIC_CELL_COUNT = 3


class CameraMotion(NamedTuple):
    """The difference between a frame and the previous one."""

    # Takes points from the current camera frame to the previous one. It is exactly the identity for a stationary
    # camera, and None if the images changed in a way that no camera motion explains.
    transform: Transform | None
    changed: Array  # (H, W) uint8, nonzero where the color differs after compensating for `transform`

    @property
    def is_stationary(self) -> bool:
        """Whether the camera did not move."""
        return self.transform == Transform()

    @property
    def twist(self) -> Array:
        """The (6,) rotation vector and translation of `transform`, or zeros."""
        matrix = (self.transform or Transform()).matrix
        return np.concatenate([cv2.Rodrigues(matrix[:3, :3])[0].ravel(), matrix[:3, 3]])


def estimate_camera_motion(
    previous: RgbImage, current: RgbImage, camera: Camera, depth: DepthImage, rig: Rig
) -> CameraMotion:
    """Track corners from one image to the other, and fit a rigid motion to them.

    The motion is accepted only if most corners follow it, they span the image, and no part of the image has stayed in
    place. A moving object in front of a stationary camera fails at least one of these tests.

    Args:
        previous: The previous rectified thumbnail, (H, W, 3).
        current: The current one.
        camera: The intrinsics of the thumbnails.
        depth: The current native depth image, in meters.
        rig: The calibration of `depth`.
    """
    blurred, previous_blurred = cv2.blur(current, (3, 3)), cv2.blur(previous, (3, 3))
    difference = cv2.absdiff(blurred, previous_blurred)
    changed = _threshold_difference(difference)
    if cv2.countNonZero(changed) < _MIN_CHANGED_FRACTION * changed.size:
        return CameraMotion(Transform(), changed)
    corners, tracked = _track_corners(current, previous)
    if len(corners) >= _MIN_INLIER_COUNT:
        if np.median(np.hypot(*(tracked - corners).T)) < _MIN_DISPLACEMENT_PX:
            return CameraMotion(Transform(), changed)
        inverse_depth = _register_inverse_depth(depth, rig, camera)
        if transform := _fit_rigid_motion(corners, tracked, inverse_depth, camera):
            warped = _warp_image(previous_blurred, transform, inverse_depth, camera)
            if not _has_static_cells(difference, cv2.absdiff(blurred, warped)):
                exposure_gain = sum(cv2.mean(blurred)) / max(sum(cv2.mean(warped)), 1)
                warped = cv2.convertScaleAbs(warped, alpha=exposure_gain)
                return CameraMotion(transform, _threshold_difference(_compute_range_distance(blurred, warped)))
    # A moving camera changes the image everywhere, and a moving object in one part.
    regions = cv2.resize(changed[::2, ::2], (8, 6), interpolation=cv2.INTER_AREA)
    return CameraMotion(Transform() if np.mean(regions > 8) < _MAX_OBJECT_REGION_FRACTION else None, changed)


def _has_static_cells(difference: Array, warped_difference: Array) -> bool:
    """Return whether parts of the image match the previous one far better without the warp than with it."""
    static_error, moving_error = _average_cells(difference), _average_cells(warped_difference)
    is_static = (moving_error > 3 * static_error + 2) & (static_error < _CHANGE_THRESHOLD / 3)
    return bool(is_static.sum() >= _MIN_STATIC_CELL_COUNT)


def _compute_range_distance(image: RgbImage, reference: RgbImage) -> Array:
    """Return how far `image` is outside the local range of `reference`. This tolerates blur and a small warp error."""
    kernel = np.ones((5, 5), np.uint8)
    above = cv2.subtract(image, cv2.dilate(reference, kernel))
    return cv2.max(above, cv2.subtract(cv2.erode(reference, kernel), image))


def _threshold_difference(difference: Array) -> Array:
    unchanged = cv2.inRange(difference, (0,) * 3, (_CHANGE_THRESHOLD,) * 3)
    return cv2.dilate(cv2.bitwise_not(unchanged), np.ones((5, 5), np.uint8))


def _average_cells(image: Array) -> Array:
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return cv2.resize(gray, _CELL_GRID, interpolation=cv2.INTER_AREA).astype(np.float32)


def _track_corners(source: RgbImage, target: RgbImage) -> tuple[Array, Array]:
    """Return (N, 2) corners of `source`, and their positions in `target`."""
    source, target = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (source, target))
    if min(source.shape) < 32:
        return np.empty((0, 2)), np.empty((0, 2))
    corners = cv2.goodFeaturesToTrack(cv2.pyrDown(source), _MAX_FEATURE_COUNT, 0.01, source.shape[1] / 50)
    if corners is None:
        return np.empty((0, 2)), np.empty((0, 2))
    corners = 2 * corners
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03)
    tracked, status, _ = cv2.calcOpticalFlowPyrLK(
        source, target, corners, corners.copy(), winSize=(13, 13), maxLevel=3, criteria=criteria
    )
    is_tracked = status.ravel() > 0
    return corners.reshape(-1, 2)[is_tracked], tracked.reshape(-1, 2)[is_tracked]


def _register_inverse_depth(depth: DepthImage, rig: Rig, camera: Camera) -> Array:
    """Return dense inverse depth on a coarse grid over the color image. Large holes take the median."""
    grid = camera.limit_width(math.ceil(camera.width / _DEPTH_GRID_STRIDE))
    stride = max(1, int(rig.depth.fx / grid.fx))
    depth = depth[::stride, ::stride]
    is_valid = (depth > 0) & (depth < math.inf)
    matrix = rig.depth_to_color.matrix.astype(np.float32)
    points = get_camera_rays(rig.depth)[:, ::stride, ::stride][:, is_valid] * depth[is_valid]
    x, y, z = np.einsum("ij,jn->in", matrix[:3, :3], points) + matrix[:3, 3:]
    z = np.maximum(z, 1e-3)
    columns, rows = x / z * grid.fx + grid.cx + 0.5, y / z * grid.fy + grid.cy + 0.5
    is_visible = (columns >= 0) & (columns < grid.width) & (rows >= 0) & (rows < grid.height)
    inverse_depth = np.zeros(grid.shape, np.float32)
    if not is_visible.any():
        return inverse_depth
    inverse_depth[rows[is_visible].astype(int), columns[is_visible].astype(int)] = 1 / z[is_visible]
    inverse_depth = np.where(inverse_depth > 0, inverse_depth, cv2.dilate(inverse_depth, np.ones((5, 5), np.uint8)))
    return np.where(inverse_depth > 0, inverse_depth, np.float32(1 / np.median(z[is_visible])))


def _fit_rigid_motion(corners: Array, tracked: Array, inverse_depth: Array, camera: Camera) -> Transform | None:
    """Minimize the reprojection error by Gauss-Newton steps, with a Cauchy loss of decreasing scale."""
    columns, rows = (corners * inverse_depth.shape[1] / camera.width).astype(int).T
    corner_inverse_depth = inverse_depth[rows.clip(max=len(inverse_depth) - 1), columns]
    focal, center = np.array([camera.fx, camera.fy]), np.array([camera.cx, camera.cy])
    points = np.vstack([((corners - center) / focal).T, np.ones(len(corners)), corner_inverse_depth])
    matrix = np.eye(4)
    for scale in _ROBUST_SCALES_PX:
        x, y, z, w = matrix @ points
        z = np.maximum(z, 0.1)
        residuals = (tracked - center - np.stack([x / z, y / z], 1) * focal).T
        errors = np.hypot(*residuals)
        jacobian = compute_projection_jacobian(x / z, y / z, w / z, camera)
        weighted = jacobian / (1 + (errors / scale) ** 2)
        hessian = np.einsum("ain,ajn->ij", weighted, jacobian) + 100 * np.eye(6)
        step = np.linalg.solve(hessian, np.einsum("ain,an->i", weighted, residuals))
        update = np.eye(4)
        update[:3, :3], update[:3, 3] = cv2.Rodrigues(step[:3])[0], step[3:]
        matrix = update @ matrix
    inliers = corners[errors < _INLIER_THRESHOLD_PX]
    if len(inliers) < max(_MIN_INLIER_COUNT, _MIN_INLIER_FRACTION * len(corners)):
        return None
    if cv2.contourArea(cv2.convexHull(inliers)) < _MIN_INLIER_AREA * camera.width * camera.height:
        return None
    return Transform.from_matrix(matrix)


def _warp_image(previous: RgbImage, transform: Transform, inverse_depth: Array, camera: Camera) -> RgbImage:
    """Return `previous` as the current camera would see it."""
    grid = camera.resize(*inverse_depth.shape[::-1])
    matrix = transform.matrix.astype(np.float32)
    rays = grid.compute_pinhole_rays()
    x, y, z = np.einsum("ij,jhw->ihw", matrix[:3, :3], rays) + matrix[:3, 3, None, None] * inverse_depth
    z = np.maximum(z, 0.1)
    flow = np.dstack([(x / z - rays[0]) * camera.fx, (y / z - rays[1]) * camera.fy]).astype(np.float32)
    pixels: Array = cv2.resize(flow, (camera.width, camera.height))
    pixels[..., 0] += np.arange(camera.width, dtype=np.float32)
    pixels[..., 1] += np.arange(camera.height, dtype=np.float32)[:, None]
    return cv2.remap(previous, pixels[..., 0], pixels[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
