"""Depth edges as 3D points, color edges as maps, and the sampling of the maps at the projected points.

An *increment* is a small change of the depth-to-color transform: a rotation vector in radians, optionally followed by
a translation in meters, both in the color camera's frame.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch

from hcgnet_ros.geometry.camera import Camera, Transform, get_camera_rays
from hcgnet_ros.geometry.surfaces import BACKGROUND_RATIO
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

MIN_EDGE_COUNT = 200
_MIN_SPREAD = 0.18  # Standard deviation of the edge positions, in image widths
_REGION_GRID = (4, 3)  # Columns and rows
_MAX_GAP_RAD = 0.03  # Width of the invalid band between a depth edge and its background
_INVALID_DEPTH = 1e6
_GRADIENT_NOISE = 2.5  # Keeps the contrast of a dark or uniform image near 0
_NORMALIZATION_WINDOW_RAD = 0.06
_MAX_CONTRAST = 5.0
_PRESENCE_WINDOW_PX = 21
_MAX_GRID_STEPS = 20


class DepthEdges(NamedTuple):
    """The foreground side of each depth discontinuity, sorted by axis."""

    points: Array  # (3, N) meters, in the depth camera's frame
    axes: Array  # (N,): 0 for a discontinuity along x, 1 along y
    signs: Array  # (N,): 1 if the background is at the higher coordinate, otherwise -1


class ProjectedEdges(NamedTuple):
    """Depth edges in a color image."""

    pixels: Array  # (2, N): x and y
    axes: Array
    signs: Array
    jacobian: Array  # (2, P, N): the derivative of `pixels` by each of the P elements of an increment

    @property
    def size(self) -> int:
        """The number of edge points."""
        return len(self.axes)

    @property
    def normal_jacobian(self) -> Array:
        """(P, N): the component of `jacobian` across each edge. Motion along an edge is not observable."""
        return np.where(self.axes, self.jacobian[1], self.jacobian[0])

    def select(self, index: Array | slice) -> "ProjectedEdges":
        """Return the edges at a mask, a slice or ascending indices."""
        return ProjectedEdges(self.pixels[:, index], self.axes[index], self.signs[index], self.jacobian[..., index])

    def subsample(self, max_count: int) -> "ProjectedEdges":
        """Return at most `max_count` edges, at regular intervals."""
        return self.select(np.linspace(0, self.size - 1, min(max_count, self.size)).astype(int))

    def displace(self, increment: Array) -> "ProjectedEdges":
        """Return the edges after `increment`, to first order."""
        return self._replace(pixels=(self.pixels + increment @ self.jacobian[:, : len(increment)]).astype(np.float32))

    def is_spread(self, camera: Camera) -> bool:
        """Return whether the edges are many and far enough apart to belong to more than one object."""
        return self.size >= MIN_EDGE_COUNT and bool(np.hypot(*self.pixels.std(1)) > _MIN_SPREAD * camera.width)

    def compute_regions(self, camera: Camera) -> Array:
        """Return the (N,) index of each edge's cell in a 4x3 grid over the image."""
        relative = (self.pixels / [[camera.width], [camera.height]]).clip(0, 0.999)
        return np.asarray(np.ravel_multi_index(tuple((relative.T * _REGION_GRID).T.astype(int)), _REGION_GRID))

    def compute_displacement(self, increment: Array) -> float:
        """Return the median distance in pixels by which `increment` moves the edges."""
        return float(np.median(np.hypot(*(increment @ self.jacobian[:, : len(increment)])))) if self.size else 0.0


def detect_depth_edges(depth: DepthImage, camera: Camera, focal_length_px: float) -> DepthEdges:
    """Find the discontinuities of a depth image.

    Args:
        depth: (H, W) meters along z. Values that are not positive and finite are invalid.
        camera: The intrinsics of `depth`.
        focal_length_px: Finer depth is subsampled to about the resolution of a camera with this focal length.
    """
    stride = max(1, round(camera.fx / focal_length_px))
    depth = depth[::stride, ::stride]
    depth = np.fmin(np.where(depth > 0, depth, np.float32(_INVALID_DEPTH)), np.float32(_INVALID_DEPTH))
    rays = get_camera_rays(camera)[:, ::stride, ::stride]
    gap = max(2, round(_MAX_GAP_RAD * camera.fx / stride))
    groups = []
    for axis, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
        kernel = np.array([[0] * (gap + 1) + [1] * gap], np.uint8)[:, ::sign]
        background = cv2.erode(depth, kernel.T if axis else kernel)
        is_edge = (background > BACKGROUND_RATIO * depth) & (background < _INVALID_DEPTH)
        # Unlike noise, an edge continues through the adjacent rows or columns.
        dilated = cv2.dilate(is_edge.view(np.uint8), np.ones((5, 1) if axis else (1, 5), np.uint8))
        is_edge &= cv2.erode(dilated, np.ones((1, 5) if axis else (5, 1), np.uint8)).view(bool)
        rows, columns = np.divmod(np.flatnonzero(is_edge), depth.shape[1])
        near = depth[rows, columns]
        inner = depth[(rows - sign * axis) % len(depth), (columns - sign * (1 - axis)) % depth.shape[1]]
        # On a surface at a grazing angle, and at a flying pixel, depth also increases before the edge.
        is_step = 3 * (near - inner) < background[rows, columns] - near
        edge_rays = rays[:, rows[is_step], columns[is_step]]
        edge_rays[axis] += sign * stride / 2 / camera.fx
        count = edge_rays.shape[1]
        groups.append((edge_rays * near[is_step], np.full(count, axis), np.full(count, sign)))
    return DepthEdges(*(np.concatenate(arrays, -1) for arrays in zip(*groups)))


def project_edges(edges: DepthEdges, transform: Transform, camera: Camera, margin_px: float = 0) -> ProjectedEdges:
    """Project `edges` through `transform` into the rectified `camera`. Keep those within `margin_px` of the image."""
    matrix = transform.matrix.astype(np.float32)
    x, y, z = matrix[:3, :3] @ edges.points.astype(np.float32, copy=False) + matrix[:3, 3:]
    inverse_depth = 1 / np.where(z > 0, z, np.nan)
    x, y = x * inverse_depth, y * inverse_depth
    pixels = np.stack([x * camera.fx + camera.cx, y * camera.fy + camera.cy]).astype(np.float32)
    center = np.array([[camera.width - 1], [camera.height - 1]]) / 2
    is_visible = (np.abs(pixels - center) < center + margin_px).all(0)
    jacobian = compute_projection_jacobian(x, y, inverse_depth, camera)
    return ProjectedEdges(pixels, edges.axes, edges.signs, jacobian).select(is_visible)


def compute_projection_jacobian(x: Array, y: Array, inverse_depth: Array, camera: Camera) -> Array:
    """Return the (2, 6, N) derivative of pixel positions by an increment, at normalized image coordinates (x, y)."""
    zero = np.zeros_like(x)
    horizontal = camera.fx * np.stack([-x * y, 1 + x * x, -y, inverse_depth, zero, -x * inverse_depth])
    vertical = camera.fy * np.stack([-1 - y * y, x * y, x, zero, inverse_depth, -y * inverse_depth])
    return np.stack([horizontal, vertical]).astype(x.dtype, copy=False)


def compute_gradients(color: RgbImage) -> Array:
    """Return the (2, H, W) absolute gradient along x and y: 4 times the gray levels per pixel, averaged over RGB."""
    slopes = (cv2.convertScaleAbs(cv2.Sobel(color, cv2.CV_16S, 1 - axis, axis), alpha=0.5) for axis in (0, 1))
    return np.stack([cv2.transform(slope, np.full((1, 3), 1 / 3)) for slope in slopes]).astype(np.float32)


def compute_contrast(color: RgbImage, camera: Camera) -> Array:
    """Return the (2, H, W) gradients divided by their local mean, so that texture weighs less than a boundary."""
    gradients = compute_gradients(color)
    size = 2 * round(_NORMALIZATION_WINDOW_RAD * camera.fx / 2) + 1
    local_means = np.stack([cv2.blur(gradient, (size, size)) for gradient in gradients])
    return np.asarray(np.minimum(gradients / (local_means + _GRADIENT_NOISE), _MAX_CONTRAST))


class EdgeMap:
    """A measure of color edges for each axis. Outside the image it has its mean value.

    Args:
        maps: (2, H, W) float32, for edges along x and along y.
        sigma_px: The standard deviation of a Gaussian blur, or 0 for none.
    """

    def __init__(self, maps: Array, sigma_px: float) -> None:
        self.mean = float(maps.mean())
        self._maps = [cv2.GaussianBlur(image, (0, 0), sigma_px) if sigma_px else image for image in maps]

    def sample(self, edges: ProjectedEdges, increments: Array | None = None) -> Array:
        """Return the (K, N) values at `edges` after each of the (K, P) `increments`, by default one of zero."""
        increments = np.zeros((1, 3), np.float32) if increments is None else increments.astype(np.float32)
        values = np.empty((len(increments), edges.size), np.float32)
        split = int(np.searchsorted(edges.axes, 1))
        for image, span in zip(self._maps, (slice(0, split), slice(split, None))):
            if (group := edges.select(span)).size:
                # NumPy's matrix product would leave its threads spinning while the network runs.
                shifts = torch.from_numpy(increments) @ torch.from_numpy(group.jacobian[:, : increments.shape[1]])
                x, y = shifts.numpy() + group.pixels[:, None]
                values[:, span] = cv2.remap(image, x, y, cv2.INTER_LINEAR, borderValue=(self.mean,))
        return values


def create_presence_map(color: RgbImage, tolerance_px: int) -> EdgeMap:
    """Return whether a color edge lies within `tolerance_px` of each pixel, minus the local probability of that.

    The mean under randomly placed edges is 0, and that under aligned edges is about 0.3 on real images. The strength
    of an edge does not count, so the faint boundary of an object weighs as much as its dark shadow.
    """
    maps = []
    for axis, gradient in enumerate(compute_gradients(color)):
        across = np.ones((3, 1) if axis else (1, 3), np.uint8)
        gradient = cv2.blur(gradient, across.shape)  # Along the edge
        threshold = 1.5 * float(np.median(gradient[::8, ::8])) + _GRADIENT_NOISE
        is_peak = gradient >= np.maximum(cv2.dilate(gradient, across), threshold)
        presence = cv2.dilate(is_peak.view(np.uint8), across, iterations=tolerance_px).astype(np.float32)
        maps.append(presence - cv2.blur(presence, (_PRESENCE_WINDOW_PX,) * 2))
    return EdgeMap(np.stack(maps), 0.7)


class EdgePair(NamedTuple):
    """The depth edges and color edges of one frame."""

    edges: DepthEdges
    presence: EdgeMap
    camera: Camera  # Of `presence`
    tolerance_px: float  # The misalignment that a well calibrated camera shows


def extract_edge_pair(color: RgbImage, camera: Camera, depth: DepthImage, depth_camera: Camera) -> EdgePair:
    """Detect the edges of a rectified color thumbnail and of the native depth image, each with its intrinsics."""
    depth_pixel_size = camera.fx / depth_camera.fx
    presence = create_presence_map(color, max(1, round(depth_pixel_size / 2)))
    return EdgePair(detect_depth_edges(depth, depth_camera, camera.fx), presence, camera, max(2.0, depth_pixel_size))


def apply_increment(transform: Transform, increment: Array) -> Transform:
    """Return `transform` followed by an increment of 3 or 6 elements."""
    matrix = np.eye(4)
    matrix[:3, :3] = cv2.Rodrigues(np.array(increment[:3], float))[0]
    matrix[: len(increment) - 3, 3] = increment[3:]
    return Transform.from_matrix(matrix) @ transform


def compute_reprojection_distance(edges: DepthEdges, first: Transform, second: Transform, camera: Camera) -> float:
    """Return the median distance in pixels between two projections of `edges`, at most the image width."""
    if not len(edges.axes):
        return 0.0
    clouds = (transform.matrix[:3, :3] @ edges.points + transform.matrix[:3, 3:] for transform in (first, second))
    first_rays, second_rays = (points[:2] / points[2].clip(1e-3) for points in clouds)
    return min(float(np.median(np.hypot(*(first_rays - second_rays)))) * camera.fx, camera.width)


def create_rotation_grid(max_angle_deg: float, step_rad: float, max_roll_deg: float = 0) -> Array:
    """Return (K, 3) rotation vectors on a grid. Roll displaces pixels less, so its step is three times as long."""
    max_angle, max_roll = math.radians(max_angle_deg), math.radians(max_roll_deg)
    step = max(step_rad, max_angle / _MAX_GRID_STEPS)
    tilt_count = math.ceil(max_angle / step)
    roll_count = round(max_roll / (3 * step))
    tilts = step * np.arange(-tilt_count, tilt_count + 1)
    rolls = 3 * step * np.arange(-roll_count, roll_count + 1)
    rotations = np.stack(np.meshgrid(tilts, tilts, rolls), -1).reshape(-1, 3)
    return rotations[np.linalg.norm(rotations, axis=1) <= max(max_angle, max_roll) + step]
