"""Ray-cast scenes of solids on a floor, with the exact planes, corners and low steps that denoising must preserve.

World coordinates have z up. The camera looks along y at the origin, from a distance of 1.
"""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from hcgnet_ros.data.color import OVERSAMPLING, apply_shading, blur_and_downsample, draw_tiles, sample_texture
from hcgnet_ros.data.random_utils import sample_log_uniform
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

_MAX_DEPTH = 12.0
_STAIR_COUNT = 16
_CUBE_CORNERS = np.array(list(product((-1, 1), repeat=3)), float)


class _Primitive(IntEnum):
    """A solid from -1 to 1 on each axis. The value is the number of leading axes in which it is round."""

    BOX = 0
    CYLINDER = 2
    SPHERE = 3


class _Solid(NamedTuple):
    primitive: _Primitive
    center: Array
    axes: Array  # The half axes, as columns


def generate_room(rng: Generator, textures: Sequence[RgbImage], size: int) -> tuple[RgbImage, DepthImage]:
    """Return the color and the exact depth of a scene of `size` x `size` pixels."""
    render_size = size * OVERSAMPLING
    view_width = size / sample_log_uniform(rng, 260, 1100)
    pitch = rng.uniform(0.15, 1.2)
    roll = rng.normal(0, rng.choice((0.02, 0.3)))
    camera_to_world = _create_rotation(0, -math.pi / 2 - pitch) @ _create_rotation(2, roll)
    camera_position = -camera_to_world[:, 2]
    color = sample_texture(rng, textures, (render_size, render_size))
    depth = np.full((render_size, render_size), _MAX_DEPTH, np.float32)
    rays = ((np.arange(render_size) + 0.5) / render_size - 0.5).astype(np.float32) * view_width

    for solid in _generate_solids(rng, view_width, pitch):
        corners = (_CUBE_CORNERS @ solid.axes.T + solid.center - camera_position) @ camera_to_world
        rows, columns = (_find_pixel_range(corners[:, axis], corners[:, 2], rays) for axis in (1, 0))
        world_to_solid = np.linalg.inv(solid.axes)
        camera_to_solid = (world_to_solid @ camera_to_world).tolist()
        directions = [x * rays[columns] + y * rays[rows, None] + z for x, y, z in camera_to_solid]
        origin = (world_to_solid @ (camera_position - solid.center)).tolist()
        solid_depth = _intersect_rays(solid.primitive, origin, directions)
        if (visible := solid_depth < depth[rows, columns]).any():
            texture = sample_texture(rng, textures, solid_depth.shape)
            if rng.random() < 0.1:
                draw_tiles(rng, texture)
            np.copyto(depth[rows, columns], solid_depth, where=visible)
            color[rows, columns] = cv2.copyTo(texture, visible.view(np.uint8), color[rows, columns].copy())
    color = apply_shading(color, _sample_shading(rng, depth, render_size / view_width))
    return blur_and_downsample(rng, color, depth * sample_log_uniform(rng, 0.5, 4))


def _create_rotation(axis: int, angle: float) -> Array:
    return np.asarray(cv2.Rodrigues(np.eye(3)[axis] * angle)[0])


def _generate_solids(rng: Generator, view_width: float, pitch: float) -> Iterator[_Solid]:
    heading = _create_rotation(2, rng.normal(0, rng.choice((0.05, 0.6))))

    def create_slab(x: float, max_y: float, max_z: float) -> _Solid:
        """Return a cube of side 40, whose faces serve as floors and walls."""
        return _Solid(_Primitive.BOX, heading @ (x, max_y - 20, max_z - 20), heading * 20)

    if rng.random() < 0.3:  # Stairs, down or up
        tread = view_width * sample_log_uniform(rng, 0.06, 0.4)
        start_y = rng.uniform(-0.6, 0.1) * view_width
        grazing_slope = -min(math.tan(pitch) * rng.uniform(0.6, 1.05), 1.2)  # Only a strip of each tread is visible.
        slopes = (grazing_slope, -rng.uniform(0.15, 0.8), rng.uniform(0.15, 0.8))
        rise = tread * rng.choice(slopes, p=(0.6, 0.15, 0.25))
        for index in range(_STAIR_COUNT):
            edge_y = start_y + index * tread
            yield create_slab(0, edge_y if rise < 0 else edge_y + 40, index * rise)
        yield create_slab(0, 20, min(0, _STAIR_COUNT * rise))
        if rng.random() < 0.6:
            return
    elif rng.random() < 0.3:
        edge_y = rng.uniform(-0.3, 0.7) * view_width
        height = sample_log_uniform(rng, 0.005, 0.8)
        if rng.random() < 0.7:  # A table
            yield from (create_slab(0, edge_y, 0), create_slab(0, 20, -height))
        else:  # A floor with a low step
            yield from (create_slab(0, edge_y, -height / 20), create_slab(0, edge_y + 40, 0))
    else:
        yield create_slab(0, 20, 0)
    if pitch < 0.6 * view_width + 0.2 or rng.random() < 0.4:  # Walls
        yield create_slab(0, 40 + rng.uniform(-0.2, 1.5) * view_width, 20)
        if rng.random() < 0.4:
            yield create_slab(rng.choice((-1, 1)) * (20 + rng.uniform(0.1, 0.5) * view_width), 20, 20)
    for _ in range(int(sample_log_uniform(rng, 4, 45)) if rng.random() < 0.9 else 0):
        yield _sample_object(rng, view_width, pitch)


def _sample_object(rng: Generator, view_width: float, pitch: float) -> _Solid:
    primitive = list(_Primitive)[rng.choice(3, p=(0.55, 0.3, 0.15))]
    anisotropy = 0.15 if primitive is _Primitive.SPHERE else 0.45
    half_size = view_width * sample_log_uniform(rng, 0.03, 0.2) * np.exp(rng.normal(0, anisotropy, 3))
    if primitive is _Primitive.BOX and rng.random() < 0.25:  # Books and curbs
        half_size[2] = sample_log_uniform(rng, 0.002, 0.015)
    elif primitive is not _Primitive.SPHERE and rng.random() < 0.25:  # Legs and poles
        radius = sample_log_uniform(rng, 0.002, 0.03)
        half_size = view_width * np.array([radius, radius, rng.uniform(0.2, 0.6)])
    yaw = rng.uniform(0, math.pi)
    tilt = rng.uniform(0, 2) * (rng.random() < 0.15)
    x, y = rng.uniform(-0.6, 0.6, 2) * view_width / (1, max(math.sin(pitch), 0.4))
    return _Solid(
        primitive, np.array((x, y, half_size[2])), _create_rotation(2, yaw) @ _create_rotation(0, tilt) * half_size
    )


def _find_pixel_range(x: Array, z: Array, rays: Array) -> slice:
    """Return the range of `rays` that covers the projections x / z."""
    if z.min() <= 0:
        return slice(None)
    return slice(*np.searchsorted(rays, ((x / z).min(), (x / z).max())).tolist())


def _intersect_rays(primitive: _Primitive, origin: Sequence[float], directions: Sequence[Array]) -> Array:
    """Return the ray parameter at which each ray enters `primitive`, or infinity."""
    intervals = []  # Center and half length, for each pair of planar faces and for the round surface
    with np.errstate(divide="ignore", invalid="ignore"):
        for start, direction in zip(origin[primitive:], directions[primitive:]):
            intervals.append((-start / direction, 1 / np.abs(direction)))
        if round_axes := list(zip(origin[:primitive], directions)):
            squared_norm = sum(direction * direction for _, direction in round_axes)
            center = -np.sum([start * direction for start, direction in round_axes], 0) / squared_norm
            squared_distance = sum((start + center * direction) ** 2 for start, direction in round_axes)
            intervals.append((center, np.asarray(np.sqrt((1 - squared_distance) / squared_norm))))
        near = np.max([center - half_length for center, half_length in intervals], 0)
        far = np.min([center + half_length for center, half_length in intervals], 0)
    return np.where((near < far) & (near > 0.2), near, np.float32(np.inf))


def _sample_shading(rng: Generator, depth: DepthImage, focal_length: float) -> Array:
    """Return a gain for each pixel, from a random directional light and ambient occlusion."""
    log_depth = np.log(depth)
    slope_y, slope_x = (slope * focal_length for slope in np.gradient(log_depth))
    light_y, light_x = rng.normal(0, 0.7, 2).tolist()
    diffuse = (0.5 + light_y * slope_y + light_x * slope_x) / np.sqrt(1 + slope_y * slope_y + slope_x * slope_x)
    concavity = (log_depth - cv2.blur(log_depth, (int(rng.integers(9, 61)),) * 2)).clip(0, 0.02)
    ambient_occlusion = concavity * rng.uniform(0, 20)
    return np.asarray((1 + rng.uniform(0, 0.45) * (diffuse.clip(-1, 1) - 0.3)) * (1 - ambient_occlusion))
