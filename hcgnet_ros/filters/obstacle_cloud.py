"""Point clouds that mark and clear a costmap, computed from the depth camera's own image.

Depth follows REP 117: NaN is invalid, -inf is too near to measure, and +inf means that nothing is in range.
"""

import math

import cv2
import numpy as np

from hcgnet_ros.geometry.camera import Camera, get_camera_rays
from hcgnet_ros.geometry.surfaces import SUPPORT_TOLERANCE
from hcgnet_ros.utils.memory import MAX_PIXEL_COUNT
from hcgnet_ros.utils.types import Array, DepthImage
from hcgnet_ros.utils.units import SATURATED_DEPTH

TOO_NEAR_DEPTH_M = 0.25  # Where a too-near pixel is marked
CLEARING_DEPTH_M = 3.0  # The maximum z of a clearing ray
_MIN_RAY_SPACING_M = 0.05
_MAX_CLEARING_POINT_COUNT = 50_000
_MIN_STEP_RATIO = 1.012  # A flying pixel differs by more than this factor from the pixels on both sides.
_MIN_RELATIVE_GAP = 0.05  # A pixel between two surfaces that are closer than this is not removed.
_SPARSE_SUPPORT_RADIUS_PX = 3
_MAX_SPECKLE_FRACTION = 0.25  # With more unsupported pixels than this, the image is sparse and not speckled.
_MIN_POLE_LENGTH_PX = 16
_MAX_POLE_VARIATION = 0.02  # As a fraction of the gap between the surfaces on both sides
_BORDER_PX = _MIN_POLE_LENGTH_PX
_INDEX_BITS = MAX_PIXEL_COUNT.bit_length()


def compute_obstacle_points(
    depth: DepthImage, camera: Camera, voxel_size: float, min_depth: float = 0, max_depth: float = 0
) -> Array:
    """Return the measured points that a costmap should mark, without speckles and flying pixels.

    Args:
        depth: (H, W) in meters. Too-near pixels count as TOO_NEAR_DEPTH_M, or as the nearest measurement if it is less.
        camera: The depth camera.
        voxel_size: The edge of a voxel in meters. Each keeps at most four points.
        min_depth: Points with a smaller z are dropped.
        max_depth: Points with a larger z are dropped. 0 is no limit.

    Returns:
        float32 (n, 3) in the depth camera's frame.
    """
    with np.errstate(all="ignore"):
        is_valid = (depth > 0) & (depth < SATURATED_DEPTH)
        is_too_near = depth == -np.inf
        depth = np.where(is_valid, depth, np.float32("nan"))
        if is_too_near.any():
            depth[is_too_near] = depth.min(where=is_valid, initial=TOO_NEAR_DEPTH_M)
        is_kept = _find_surface_pixels(depth) & (depth >= min_depth) & (depth <= (max_depth or np.inf))
        rays = get_camera_rays(camera)
        indices = _select_voxel_extremes(rays, np.where(is_kept, depth, np.float32("nan")), voxel_size)
    return np.ascontiguousarray((rays.reshape(3, -1)[:, indices] * depth.take(indices)).T)


def compute_clearing_points(
    depth: DepthImage, camera: Camera, voxel_size: float, min_depth: float = 0, max_depth: float = 0
) -> Array:
    """Return end points of rays that are known to be free. They are not obstacles, and must never mark.

    The points cover the boundary of the free volume: its far end, and also its sides, along the image border, holes
    and occlusions. A costmap traces rays between voxel centers, so it would miss the voxels on those sides otherwise.

    Args:
        depth: (H, W) in meters. Invalid and too-near pixels give no ray.
        camera: The depth camera.
        voxel_size: The spacing of the points in meters, at least 0.05.
        min_depth: Nearer measurements give no ray.
        max_depth: Rays end at this z, or at CLEARING_DEPTH_M if that is less. 0 is no limit.

    Returns:
        float32 (n, 3) in the depth camera's frame.
    """
    spacing = max(voxel_size, _MIN_RAY_SPACING_M)
    stride = max(1, int(min(camera.fx, camera.fy) * spacing / CLEARING_DEPTH_M))
    rows, columns = np.ix_(
        *(np.linspace(0, size - 1, math.ceil(size / stride) + 1).astype(int) for size in depth.shape)
    )
    limit = np.float32(min(max_depth or math.inf, CLEARING_DEPTH_M))

    # Each ray ends at the nearest measurement around it. Invalid pixels are skipped, since depth may be sparse.
    is_known = (depth > 0) | (depth == -np.inf)
    known_depth = np.where(is_known, np.minimum(depth, limit), limit + 1)
    free_depth = cv2.erode(known_depth, np.ones((stride // 2 * 2 + 1,) * 2, np.uint8))[rows, columns]
    free_depth[(free_depth > limit) | (free_depth < min_depth)] = 0

    # Where a neighboring ray is shorter, add points back to that ray's length.
    shortest_neighbor = cv2.erode(np.pad(free_depth, 1), np.ones((3, 3), np.uint8))[1:-1, 1:-1]
    side_lengths = (free_depth - shortest_neighbor).ravel()
    step = max(spacing, float(side_lengths.sum()) / _MAX_CLEARING_POINT_COUNT)
    counts = np.maximum((side_lengths / step).astype(int), free_depth.ravel() > 0)
    ray_indices = np.repeat(np.arange(len(counts)), counts)
    step_indices = np.arange(len(ray_indices)) - (np.cumsum(counts) - counts)[ray_indices]
    z = (free_depth.take(ray_indices) - step * step_indices).astype(np.float32)
    pixel_indices = _snap_to_known_pixels((rows * camera.width + columns).ravel(), is_known, stride // 2)
    rays = get_camera_rays(camera).reshape(3, -1)[:, pixel_indices].T
    return np.asarray(rays.take(ray_indices, axis=0) * z[:, None])


def _snap_to_known_pixels(indices: Array, is_known: Array, radius: int) -> Array:
    """Replace each flat index of an unknown pixel by the closest known pixel within `radius`, if there is one."""
    height, width = is_known.shape
    offsets = np.indices((2 * radius + 1,) * 2).reshape(2, -1) - radius
    row_offsets, column_offsets = offsets[:, np.argsort(np.hypot(*offsets))]
    unknown = np.flatnonzero(~is_known.take(indices))
    rows, columns = np.divmod(indices[unknown, None], width)
    candidates = (rows + row_offsets).clip(0, height - 1) * width + (columns + column_offsets).clip(0, width - 1)
    indices = indices.copy()
    indices[unknown] = candidates[np.arange(len(unknown)), is_known.take(candidates).argmax(1)]
    return indices


def _select_voxel_extremes(rays: Array, depth: DepthImage, voxel_size: float) -> Array:
    """Return the flat indices of each voxel's top, bottom, leftmost and rightmost pixel.

    One point for each voxel would lose the top of a low obstacle, because the direction of gravity is unknown.
    """
    height, width = depth.shape
    z = depth / np.float32(voxel_size)
    xy = np.floor(rays[0] * z) + 2**12 * np.floor(rays[1] * z)
    z = np.floor(z)
    # Only a pixel that ends both a horizontal and a vertical run of its voxel can be selected.
    column_breaks = np.ones((height, width + 1), bool)
    column_breaks[:, 1:-1] = (xy[:, 1:] != xy[:, :-1]) | (z[:, 1:] != z[:, :-1])
    row_breaks = np.ones((height + 1, width), bool)
    row_breaks[1:-1] = (xy[1:] != xy[:-1]) | (z[1:] != z[:-1])
    is_corner = (column_breaks[:, 1:] | column_breaks[:, :-1]) & (row_breaks[1:] | row_breaks[:-1])
    indices = np.flatnonzero(is_corner & np.isfinite(xy))
    if not len(indices):
        return indices

    # Sorting one key of voxel and index is much faster than argsort.
    voxels = xy.take(indices).astype(np.int64) + (z.take(indices).astype(np.int64) << 24)
    keys = np.sort((voxels << _INDEX_BITS) + indices)
    starts = np.flatnonzero(np.diff(keys >> _INDEX_BITS, prepend=2**62))
    indices = keys & (2**_INDEX_BITS - 1)
    rows = indices // width
    column_major = (indices - rows * width) * height + (height - 1 - rows)
    is_selected = np.zeros(depth.size, bool)
    for extreme in (np.minimum, np.maximum):
        is_selected[extreme.reduceat(indices, starts)] = True
        column, rows_from_bottom = np.divmod(extreme.reduceat(column_major, starts), height)
        is_selected[(height - 1 - rows_from_bottom) * width + column] = True
    return np.flatnonzero(is_selected)


def _find_surface_pixels(depth: DepthImage) -> Array:
    """Return the mask of the valid pixels that are neither speckles nor flying pixels."""
    padded = np.pad(depth, _BORDER_PX, constant_values=np.nan)
    flat = padded.ravel()
    width = padded.shape[1]
    is_surface = np.zeros(flat.shape, bool)
    flying = []
    for step in (1, width):
        ratio = flat[step:] / flat[:-step]
        is_similar = _is_near_one(ratio)
        is_surface[step:] |= is_similar
        is_surface[:-step] |= is_similar
        rises = ratio > _MIN_STEP_RATIO
        falls = ratio < 1 / _MIN_STEP_RATIO
        indices = step + np.flatnonzero((rises[step:] & rises[:-step]) | (falls[step:] & falls[:-step]))
        indices = indices[~_is_on_slope(flat, indices, step)]
        flying.append(np.setdiff1d(indices, _find_pole_pixels(flat, indices, step, width), assume_unique=True))

    is_valid = flat > 0
    unsupported = np.flatnonzero(is_valid & ~is_surface)
    if len(unsupported) > _MAX_SPECKLE_FRACTION * np.count_nonzero(is_valid):
        is_surface = is_valid
    else:
        neighbors = flat[unsupported + _compute_ring_offsets(1, width)]
        is_surface[unsupported] = _is_near_one(neighbors / flat[unsupported]).any(0)
        isolated = unsupported[np.isnan(neighbors).all(0)]  # As on a dark object with sparse returns
        for radius in range(2, _SPARSE_SUPPORT_RADIUS_PX + 1):
            neighbors = flat[isolated + _compute_ring_offsets(radius, width)]
            is_surface[isolated] |= _is_near_one(neighbors / flat[isolated]).any(0)
    is_surface[np.concatenate(flying)] = False
    return is_surface.reshape(padded.shape)[_BORDER_PX:-_BORDER_PX, _BORDER_PX:-_BORDER_PX]


def _is_near_one(ratio: Array) -> Array:
    return (ratio < 1 + SUPPORT_TOLERANCE) & (ratio > 1 / (1 + SUPPORT_TOLERANCE))


def _compute_ring_offsets(radius: int, width: int) -> Array:
    """Return the flat offsets of the square ring of `radius` around a pixel, (8 * radius, 1)."""
    side = np.arange(-radius, radius)
    half_ring = np.concatenate([side - radius * width, side * width + radius])
    return np.concatenate([half_ring, -half_ring])[:, None]


def _is_on_slope(flat: Array, indices: Array, step: int) -> Array:
    """Return which pixels lie on a steep surface, and not between two surfaces that level off on both sides."""
    inverse_depth = 1 / flat[indices + step * np.arange(-3, 4)[:, None]]
    differences = np.diff(inverse_depth, axis=0)
    continues_before = (np.abs(differences[:2] / differences[2] - 1) < 0.25).all(0)
    continues_after = (np.abs(differences[4:] / differences[3] - 1) < 0.25).all(0)
    gap = differences[2] + differences[3]
    is_stepped = np.fmin(differences[:2].sum(0) / gap, differences[4:].sum(0) / gap) > 0.5  # As on stairs
    is_small_gap = np.abs(gap) < _MIN_RELATIVE_GAP * inverse_depth[3]
    return np.asarray(continues_before | continues_after | is_stepped | is_small_gap)


def _find_pole_pixels(flat: Array, indices: Array, step: int, width: int) -> Array:
    """Return those `indices` between a nearer and a farther surface whose depth continues along a line of pixels.

    A thin pole beside an edge has a constant depth. Flying pixels mix both surfaces in a ratio that varies along it.
    """
    before, depth, after = flat[indices + step * np.arange(-1, 2)[:, None]]
    margin = np.minimum(np.abs(depth - before), np.abs(depth - after))
    tolerance = np.minimum(_MAX_POLE_VARIATION * np.abs(after - before), margin / 4)
    for radius in range(1, _MIN_POLE_LENGTH_PX + 1):
        ring = flat[indices + _compute_ring_offsets(radius, width)]
        continues = (np.abs(ring - flat[indices]) < tolerance).any(0)
        indices = indices[continues]
        tolerance = tolerance[continues]
    return indices
