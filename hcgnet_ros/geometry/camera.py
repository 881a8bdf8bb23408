"""Camera intrinsics, rigid transforms, and the rig that combines a color and a depth camera.

Coordinates follow the ROS optical frame: x right, y down, z forward. Pixel centers have integer coordinates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np

from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import Array, DepthImage

OUTSIDE_IMAGE_PX = -1e4  # The pixel coordinate of a ray that the camera cannot see

# The coefficient count selects among these models: some drivers label eight as `plumb_bob`, and some give no name.
_RADIAL_MODELS = (
    "",
    "plumb_bob",
    "rational_polynomial",
    "Brown Conrady",
    "Inverse Brown Conrady",
    "Modified Brown Conrady",
)
_RADIAL_COEFFICIENT_COUNTS = (4, 5, 8, 12, 14)
_FISHEYE_MODELS = ("equidistant", "Kannala Brandt4")
# Offsets of the principal point from the image center, as fractions of the width and the height
_MAX_PRINCIPAL_POINT_OFFSET = 0.45
_TYPICAL_PRINCIPAL_POINT_OFFSET = (0.1, 0.14)
_MAX_BASELINE_M = 3.0


@dataclass(frozen=True)
class Camera:
    """Intrinsics in pixels of the image as it arrives. `distortion` is in OpenCV's order, and empty if rectified."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()
    fisheye: bool = False

    @classmethod
    def from_ros(cls, width: int, height: int, k: Sequence[float], d: Sequence[float], model: str) -> "Camera":
        """Create a camera from the fields of a CameraInfo.

        Raises:
            InputError: If the values are implausible, or the distortion model is not supported.
        """
        matrix = [float(value) for value in k]
        distortion = tuple(float(value) for value in d)
        if len(k) != 9 or not np.isfinite([*k, *d]).all():
            raise InputError(f"K must be nine finite numbers and D must be finite, got K {matrix} and D {distortion}")
        fx, _, cx, _, fy, cy = matrix[:6]
        if min(fx, fy, width, height) <= 0:
            raise InputError(f"the camera is uncalibrated: fx is {fx:g}, fy {fy:g}, the size {width}x{height}")
        size = max(width, height)
        if min(fx, fy) < size / 100 or max(np.abs(k)) > 1000 * size or max(np.abs([0, *d])) > 1e6:
            raise InputError(f"K {matrix} and D {distortion} are implausible for a {width}x{height} image")
        if k[6] or k[7]:
            raise InputError(f"K must be [fx, 0, cx, 0, fy, cy, 0, 0, 1], got {matrix}: is it column-major?")
        camera = cls(width, height, fx, fy, cx, cy)
        if max(camera._compute_principal_point_offset()) > _MAX_PRINCIPAL_POINT_OFFSET:
            raise InputError(camera.get_principal_point_warning())
        if model in _FISHEYE_MODELS and len(d) >= 4 and not any(d[4:]):
            return replace(camera, distortion=distortion[:4], fisheye=True)
        if not any(distortion):
            return camera
        if model not in _RADIAL_MODELS or len(d) not in _RADIAL_COEFFICIENT_COUNTS:
            raise InputError(f"the distortion model '{model}' with {len(d)} coefficients is not supported")
        return replace(camera, distortion=distortion)

    @classmethod
    def from_focal_length(cls, width: int, height: int, focal: float) -> "Camera":
        """Create a pinhole camera with a centered principal point and a focal length of `focal` pixels."""
        return cls(width, height, focal, focal, (width - 1) / 2, (height - 1) / 2)

    @property
    def shape(self) -> tuple[int, int]:
        """The image's (height, width)."""
        return self.height, self.width

    @property
    def matrix(self) -> Array:
        """The 3x3 camera matrix K."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]], float)

    @property
    def model(self) -> str:
        """The `distortion_model` of a CameraInfo."""
        if self.fisheye:
            return "equidistant"
        return "plumb_bob" if len(self.distortion) <= 5 else "rational_polynomial"

    def _compute_principal_point_offset(self) -> tuple[float, float]:
        return abs((self.cx + 0.5) / self.width - 0.5), abs((self.cy + 0.5) / self.height - 0.5)

    def get_principal_point_warning(self) -> str:
        """Return a warning if the principal point of a full sensor is far from the image center, and else ""."""
        if np.less_equal(self._compute_principal_point_offset(), _TYPICAL_PRINCIPAL_POINT_OFFSET).all():
            return ""
        return (
            f"K puts the principal point of a {self.width}x{self.height} image at ({self.cx:.0f}, {self.cy:.0f}): "
            f"is it for another size, near {2 * self.cx + 1:.0f}x{2 * self.cy + 1:.0f}?"
        )

    def resize(self, width: int, height: int) -> "Camera":
        """Return the camera with the same field of view at another resolution."""
        x_scale = width / self.width
        y_scale = height / self.height
        cx = (self.cx + 0.5) * x_scale - 0.5
        cy = (self.cy + 0.5) * y_scale - 0.5
        return replace(self, width=width, height=height, fx=self.fx * x_scale, fy=self.fy * y_scale, cx=cx, cy=cy)

    def limit_width(self, width: int) -> "Camera":
        """Return the camera downscaled to at most `width`, with its aspect ratio."""
        return self.resize(width, max(1, round(self.height * width / self.width))) if width < self.width else self

    def crop(self, left: int, top: int, width: int, height: int) -> "Camera":
        """Return the camera of a region of interest, which may extend beyond the image."""
        return replace(self, width=width, height=height, cx=self.cx - left, cy=self.cy - top)

    def rescale_to_image(self, shape: tuple[int, ...]) -> "Camera":
        """Return the camera of an image that was resized to `shape` after calibration.

        Raises:
            InputError: If the aspect ratio differs, since a crop cannot be inferred.
        """
        height, width = shape[:2]
        if abs(height - self.height * width / self.width) > 1:
            raise InputError(f"the calibration is for {self.width}x{self.height}, but the image is {width}x{height}")
        return self if (height, width) == self.shape else self.resize(width, height)

    def has_same_pixels(self, other: "Camera", tolerance: float = 0.02) -> bool:
        """Return whether both cameras' pixels coincide within `tolerance` pixels, so that no resampling is needed."""
        if (self.shape, self.distortion, self.fisheye) != (other.shape, other.distortion, other.fisheye):
            return False
        return np.allclose(self.matrix, other.matrix, rtol=0, atol=tolerance)

    def remove_distortion(self) -> "Camera":
        """Return the camera of the rectified image."""
        return replace(self, distortion=(), fisheye=False)

    def compute_pinhole_rays(self) -> Array:
        """Return each pixel's point at z = 1 as float32 (3, H, W), ignoring distortion."""
        y, x = np.indices(self.shape, dtype=np.float32)
        return np.stack([(x - self.cx) / self.fx, (y - self.cy) / self.fy, np.ones_like(x)])

    def compute_rays(self) -> Array:
        """Return each pixel's point at z = 1 as float32 (3, H, W).

        Undistortion is iterative, and may not converge at the border of a very wide lens.
        """
        rays = self.compute_pinhole_rays()
        if self.distortion:
            undistort = cv2.fisheye.undistortPoints if self.fisheye else cv2.undistortPoints
            distorted = np.ascontiguousarray(rays[:2].reshape(2, -1, 1).transpose(1, 2, 0))
            rays[:2] = undistort(distorted, np.eye(3), np.array(self.distortion)).T.reshape(2, *self.shape)
        return rays

    def compute_source_pixels(self, view: "Camera", rotation: Array | None = None) -> Array:
        """Return the map that resamples this camera's image into `view`.

        Args:
            view: A pinhole camera with the same optical center.
            rotation: The 3x3 matrix that rotates points from this camera into `view`.

        Returns:
            The (x, y) in this camera for each pixel of `view`, float32 (H, W, 2). It is OUTSIDE_IMAGE_PX where the
            distortion model is not valid.
        """
        rotation = np.eye(3) if rotation is None else rotation
        pixels = self._compute_undistortion_map(view, rotation)
        x, y, z = np.einsum("ji,jhw->ihw", rotation.astype(np.float32), view.compute_pinhole_rays())
        pixels[np.hypot(x, y) >= z * self.compute_max_ray_tangent()] = OUTSIDE_IMAGE_PX
        return pixels

    def _compute_undistortion_map(self, view: "Camera", rotation: Array) -> Array:
        create_map = cv2.fisheye.initUndistortRectifyMap if self.fisheye else cv2.initUndistortRectifyMap
        distortion = np.array(self.distortion or (0.0,) * 4)
        return np.dstack(create_map(self.matrix, distortion, rotation, view.matrix, view.shape[::-1], cv2.CV_32FC1))

    def compute_max_ray_tangent(self) -> float:
        """Return the tangent of the ray angle beyond which distortion is not monotonic and would repeat the scene."""
        probe = Camera(width=1000, height=1, fx=50, fy=50, cx=0, cy=0)
        columns = self._compute_undistortion_map(probe, np.eye(3))[0, :, 0]
        reversals = np.flatnonzero(~(np.diff(columns) > 0))
        return float(reversals[0] if len(reversals) else probe.width) / probe.fx


@dataclass(frozen=True)
class Transform:
    """The rigid transform `rotation @ point + translation`, in meters. `rotation` is row-major."""

    translation: tuple[float, ...] = (0.0, 0.0, 0.0)
    rotation: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)

    def __post_init__(self) -> None:
        counts = len(self.translation), len(self.rotation)
        if counts != (3, 9):
            raise InputError(f"a transform needs three numbers of translation and nine of rotation, got {counts}")
        if not np.isfinite(self.translation + self.rotation).all():
            raise InputError(f"the transform is not finite: translation {self.translation}, rotation {self.rotation}")
        rotation = self.matrix[:3, :3]
        if not np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01) or np.linalg.det(rotation) < 0:
            raise InputError(f"the transform's matrix {self.rotation} is not a rotation")

    @classmethod
    def from_matrix(cls, matrix: Array) -> "Transform":
        """Create a transform from a 4x4 or 3x4 matrix."""
        return cls(tuple(matrix[:3, 3].tolist()), tuple(matrix[:3, :3].ravel().tolist()))

    @classmethod
    def from_quaternion(cls, translation: Sequence[float], xyzw: Sequence[float]) -> "Transform":
        """Create a transform from a translation and a unit quaternion."""
        length = float(np.linalg.norm(xyzw))
        if not abs(length - 1) < 0.01:
            raise InputError(f"the quaternion {list(xyzw)} has length {length:.3g}, not 1")
        x, y, z, w = (float(component) / length for component in xyzw)
        skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        rotation = np.eye(3) + 2 * w * skew + 2 * skew @ skew
        return cls(tuple(map(float, translation)), tuple(rotation.ravel().tolist()))

    @property
    def matrix(self) -> Array:
        """The homogeneous 4x4 matrix."""
        matrix = np.eye(4)
        matrix[:3, :3] = np.reshape(self.rotation, (3, 3))
        matrix[:3, 3] = self.translation
        return matrix

    @property
    def quaternion(self) -> tuple[float, ...]:
        """The rotation as (x, y, z, w)."""
        vector = cv2.Rodrigues(self.matrix[:3, :3])[0].ravel()
        angle = float(np.linalg.norm(vector))
        return (*(vector * np.sinc(angle / (2 * np.pi)) / 2).tolist(), float(np.cos(angle / 2)))

    def inverse(self) -> "Transform":
        """Return the inverse transform."""
        return Transform.from_matrix(np.linalg.inv(self.matrix))

    def __matmul__(self, first: "Transform") -> "Transform":
        return Transform.from_matrix(self.matrix @ first.matrix)


@dataclass(frozen=True)
class Rig:
    """A color and a depth camera. `depth_to_color` maps points from the depth frame to the color frame."""

    color: Camera
    depth: Camera
    depth_to_color: Transform = Transform()

    def __post_init__(self) -> None:
        if (baseline := math.hypot(*self.depth_to_color.translation)) > _MAX_BASELINE_M:
            raise InputError(f"the transform puts the two cameras {baseline:.3g} m apart: is it millimeters?")

    def rescale_to_image(self, color: Array, depth: Array) -> "Rig":
        """Return the rig with each camera rescaled to the size of its image."""
        color_camera = self.color.rescale_to_image(color.shape)
        return replace(self, color=color_camera, depth=self.depth.rescale_to_image(depth.shape))

    def compute_native_grid_shape(self) -> tuple[float, float]:
        """Return how many rows and columns of depth pixels span the color image, from the focal lengths."""
        return self.color.height * self.depth.fy / self.color.fy, self.color.width * self.depth.fx / self.color.fx


@lru_cache(maxsize=2)
def get_camera_rays(camera: Camera) -> Array:
    """Return the cached result of `camera.compute_rays()`. Callers must not modify it."""
    return camera.compute_rays()


@lru_cache(maxsize=2)
def _get_ray_cosines(camera: Camera) -> Array:
    return np.asarray(1 / np.linalg.norm(get_camera_rays(camera), axis=0))


def convert_to_z_depth(depth: DepthImage, camera: Camera, convention: str) -> DepthImage:
    """Return depth along the optical axis. `convention` is "z", or "ray" for the distance along each pixel's ray."""
    return depth * _get_ray_cosines(camera) if convention == "ray" else depth
