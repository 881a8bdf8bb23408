"""A ray-cast room with exact ground truth, and camera rigs to view it with, for running without a camera."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hcgnet_ros.geometry.camera import Camera, Rig, Transform
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

_LIGHT_DIRECTION = np.array([-0.45, -0.75, -0.48], np.float32)


class Box(NamedTuple):
    """An axis-aligned box between two corners in meters, with an RGB color."""

    lower: tuple[float, float, float]
    upper: tuple[float, float, float]
    color: tuple[int, int, int]

    def intersect(self, origin: Array, rays: Array) -> tuple[Array, Array]:
        """Return the (H, W) ray parameter (NaN for a miss) and shading for (3, H, W) `rays` from `origin`."""
        slabs = [(np.array(corner, np.float32) - origin)[:, None, None] / rays for corner in (self.lower, self.upper)]
        entries = np.minimum(*slabs)
        depth = entries.max(0)
        is_hit = depth < np.maximum(*slabs).min(0)
        return np.where(is_hit, depth, np.nan), np.abs(_LIGHT_DIRECTION)[entries.argmax(0)]


class Sphere(NamedTuple):
    """A sphere in meters, with an RGB color."""

    center: tuple[float, float, float]
    radius: float
    color: tuple[int, int, int]

    def intersect(self, origin: Array, rays: Array) -> tuple[Array, Array]:
        """Return the (H, W) ray parameter (NaN for a miss) and shading for (3, H, W) `rays` from `origin`."""
        offset = np.array(self.center, np.float32) - origin
        squared_length = (rays * rays).sum(0)
        projection = np.tensordot(offset, rays, 1)
        discriminant = projection**2 - squared_length * (offset @ offset - self.radius**2)
        depth = (projection - np.sqrt(discriminant)) / squared_length
        normals = (rays * depth - offset[:, None, None]) / self.radius
        return depth, np.tensordot(_LIGHT_DIRECTION, normals, 1).clip(0)


def render_objects(camera: Camera, pose: Transform, objects: Iterable[Box | Sphere]) -> tuple[RgbImage, DepthImage]:
    """Return RGB and depth in meters, with inf where no object is hit. `pose` maps camera to world coordinates."""
    matrix = pose.matrix.astype(np.float32)
    origin = matrix[:3, 3]
    rays = np.einsum("ij,jhw->ihw", matrix[:3, :3], camera.compute_pinhole_rays())
    depth = np.full(camera.shape, np.inf, np.float32)
    color = np.zeros((*camera.shape, 3), np.float32)
    with np.errstate(all="ignore"):
        for solid in objects:
            solid_depth, shading = solid.intersect(origin, rays)
            is_nearer = (solid_depth > 0) & (solid_depth < depth)
            depth[is_nearer] = solid_depth[is_nearer]
            color[is_nearer] = (0.45 + 0.55 * shading[is_nearer, None]) * solid.color
    checkerboard = np.floor((rays * depth + origin[:, None, None]) * 2.3 + 0.37).sum(0) % 2
    return (color * (1 - 0.12 * checkerboard[..., None])).astype(np.uint8), depth


def render_room(camera: Camera, pose: Transform, phase: float = 0) -> tuple[RgbImage, DepthImage]:
    """Render the sample room. A ball oscillates once as `phase` goes from 0 to 1."""
    wood = (190, 130, 70)
    objects: list[Box | Sphere] = [
        Box((-20, -20, 3.6), (20, 20, 4), (215, 220, 225)),
        Box((-20, 0.8, 0.1), (20, 1, 4), (130, 140, 135)),
        Box((0.1, -0.95, 3.599), (1.2, -0.25, 4), (40, 70, 140)),  # A poster: color edges without depth edges
        Box((-1.0, 0.2, 1.85), (0.05, 0.25, 2.55), wood),
        *(Box((x, 0.25, z), (x + 0.05, 0.8, z + 0.05), wood) for x in (-0.95, -0.05) for z in (1.9, 2.45)),
        Box((-0.8, -0.12, 2.1), (-0.5, 0.2, 2.35), (70, 160, 90)),
        Box((0.95, -0.6, 2.6), (0.99, 0.8, 2.64), (60, 60, 70)),
        Sphere((-0.22, 0.07, 2.1), 0.13, (245, 200, 50)),
        Sphere((0.5 + 0.2 * float(np.sin(2 * np.pi * phase)), 0.55, 2.0), 0.25, (220, 60, 50)),
    ]
    return render_objects(camera, pose, objects)


def render_sample_frame(rig: Rig, phase: float = 0) -> tuple[RgbImage, DepthImage]:
    """Render the room with both cameras of `rig`. The depth has 0.2 % noise and 1 % invalid pixels."""
    rng = np.random.default_rng(round(1000 * phase))
    depth = render_room(rig.depth, rig.depth_to_color, phase)[1]
    depth *= 1 + 0.002 * rng.standard_normal(depth.shape, dtype=np.float32)
    depth[rng.random(depth.shape) < 0.01] = np.nan
    return render_room(rig.color, Transform(), phase)[0], depth


def create_sample_rig(width: int = 640, height: int = 480, scale: float = 4, registered: bool = False) -> Rig:
    """Return a pinhole rig whose depth is `scale` times coarser than its color, with a 3 cm baseline or none."""
    color = Camera.from_focal_length(width, height, 0.82 * width)
    depth = color.resize(max(1, round(width / scale)), max(1, round(height / scale)))
    return Rig(color, depth, Transform() if registered else Transform((-0.03, 0.0, 0.0)))


def create_azure_kinect_rig(width: int = 1280, height: int = 720) -> Rig:
    """Return one Azure Kinect's factory calibration for a color resolution, in the narrow depth mode."""
    color_distortion = (0.33012, -2.4894, -0.00016, -0.00013, 1.45367, 0.20891, -2.30292, 1.37513)
    depth_distortion = (0.54794, -0.02097, 2e-05, -7e-05, -0.00265, 0.88968, 0.08613, -0.01391)
    color = Camera(1280, 720, 611.8, 611.9, 639.3, 365.9, color_distortion)
    if 3 * width == 4 * height:  # The 16:9 modes are crops of the 4:3 modes.
        color = color.crop(0, -120, 1280, 960)
    return Rig(
        _scale_intrinsics(color, width, height),
        Camera(640, 576, 504.6, 504.7, 332.8, 348.8, depth_distortion),
        Transform.from_quaternion((0.03208, 0.00257, -0.00369), (0.04312, 0.00025, 0.00058, 0.99907)).inverse(),
    )


def create_kinect2_rig(width: int = 1920, height: int = 1080) -> Rig:
    """Return a typical Kinect v2 calibration for a color resolution."""
    color = _scale_intrinsics(Camera.from_focal_length(1920, 1080, 1060), width, height)
    depth = Camera(512, 424, 365.0, 365.0, 257.0, 208.0, (0.09, -0.27, 0.0, 0.0, 0.09))
    return Rig(color, depth, Transform((-0.052, 0.0, 0.0)))


def create_realsense_rig(width: int = 1280, height: int = 720) -> Rig:
    """Return a typical RealSense D435 calibration for a color resolution, with 848x480 depth."""
    color = _scale_intrinsics(Camera.from_focal_length(1280, 720, 915), width, height)
    return Rig(color, Camera.from_focal_length(848, 480, 425), Transform((0.015, 0.0, 0.0)))


def _scale_intrinsics(camera: Camera, width: int, height: int) -> Camera:
    if abs(camera.height * width / camera.width - height) > 1:
        raise InputError(
            f"the camera has no mode with the aspect ratio of {width}x{height}; try {camera.width}x{camera.height}"
        )
    return camera.resize(width, height)
