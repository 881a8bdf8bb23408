"""Synthetic scenes with known ground truth, and messages that need no ROS."""

from types import SimpleNamespace

import cv2
import numpy as np

from hcgnet_ros.messages.fields import encode_header
from hcgnet_ros.offline.sample_scene import Box, Sphere, create_azure_kinect_rig

AZURE_COLOR = create_azure_kinect_rig().color
AZURE_DEPTH = create_azure_kinect_rig().depth
# The parent frame, child frame, translation and quaternion that the driver publishes for cameras/azure_kinect
AZURE_TF = ("depth_camera_link", "rgb_camera_link", (0.03208, 0.00257, -0.00369), (0.04312, 0.00025, 0.00058, 0.99907))


def create_texture(height, width, seed=0):
    """Return an RGB image of randomly colored rectangles."""
    patches = np.random.default_rng(seed).integers(0, 256, (height // 13 + 1, width // 17 + 1, 3), np.uint8)
    return patches[np.arange(height) * len(patches) // height][:, np.arange(width) * patches.shape[1] // width].copy()


def create_box_scene(height=240, width=320):
    """Return the color and depth of a box at 1 m in front of a wall at 3 m."""
    color = np.full((height, width, 3), (190, 200, 210), np.uint8)
    depth = np.full((height, width), 3, np.float32)
    box = np.s_[height // 4 + 1 : 3 * height // 4 - 2, width // 3 + 1 : 2 * width // 3 + 2]
    color[box] = (150, 60, 40)
    depth[box] = 1
    return color, depth


def add_depth_noise(depth, seed=0, level=0.002):
    """Add Gaussian noise whose standard deviation is `level` times the depth."""
    return depth * (1 + level * np.random.default_rng(seed).standard_normal(depth.shape, dtype=np.float32))


def downsample_image(image, scale_factor, interpolation=None):
    """Downsample with an OpenCV `interpolation`, or by nearest neighbor without one."""
    rows, columns = (round(size / scale_factor) for size in image.shape[:2])
    if interpolation:
        return cv2.resize(image, (columns, rows), interpolation=interpolation)
    # OpenCV versions differ on a pixel center that lies between two input pixels.
    y, x = ((2 * np.arange(count) + 1) * size // (2 * count) for count, size in zip((rows, columns), image.shape))
    return image[y][:, x].copy()


def compute_reference_rays(camera):
    """Return each pixel's ray at z = 1 as (H, W, 3), independently of the code under test."""
    pixels = np.indices(camera.shape, dtype=np.float64)[::-1].reshape(2, -1).T
    rays = distorted = (pixels - (camera.cx, camera.cy)) / (camera.fx, camera.fy)
    k1, k2, p1, p2, k3, k4, k5, k6 = (*camera.distortion, *(0,) * 8)[:8]
    for _ in range(30 if camera.distortion else 0):
        x, y = rays.T
        r2 = x * x + y * y
        radial = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
        tangential = np.stack([2 * p1 * x * y + p2 * (r2 + 2 * x * x), p1 * (r2 + 2 * y * y) + 2 * p2 * x * y], 1)
        rays = (distorted - tangential) / radial[:, None]
    return np.dstack([rays.reshape(*camera.shape, 2), np.ones(camera.shape)])


def render_plane_depth(camera, normal, distance, pose=None):
    """Return the depth image of the plane `normal . p = distance`. `pose` maps camera points to the plane's frame."""
    matrix = np.eye(4) if pose is None else pose.matrix
    rays = compute_reference_rays(camera) @ matrix[:3, :3].T
    return ((distance - matrix[:3, 3] @ normal) / (rays @ normal)).astype(np.float32)


def create_message(fields, stamp=1, frame="camera", **overrides):
    """Return an object with the attributes of a ROS message. `stamp` is in nanoseconds."""

    def convert_value(value):
        if isinstance(value, list):
            return [convert_value(item) for item in value]
        if isinstance(value, dict):
            return SimpleNamespace(**{key: convert_value(item) for key, item in value.items()})
        return value

    return convert_value({"header": encode_header(stamp, frame), **fields, **overrides})


def compress_image(image, suffix=".png"):
    """Return the bytes of an image file."""
    return cv2.imencode(suffix, image)[1].tobytes()


def create_cluttered_scene(rng, near=0.7, far=2.8, count=9):
    """Return a wall and `count` free-standing objects from `near` to `far` meters. They are flat if the two match."""
    objects = [Box((-20, -20, 3.6), (20, 20, 4), (200, 205, 215))]
    thickness = 0.1 if far > near else 0.001
    for z in rng.uniform(near, far, count):
        x, y = rng.uniform(-1, 1, 2) * (0.5 * z, 0.35 * z)
        half_width, half_height = rng.uniform(0.04, 0.12, 2) * z
        color = tuple(rng.integers(20, 250, 3))
        box = Box((x - half_width, y - half_height, z), (x + half_width, y + half_height, z + thickness), color)
        objects.append(Sphere((x, y, z), half_width, color) if far > near and rng.random() < 0.4 else box)
    return objects
