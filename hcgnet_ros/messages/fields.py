"""Encodes arrays as message fields: nested dictionaries from which rclpy and the bag writer both build messages."""

from typing import Any

import numpy as np

from hcgnet_ros.geometry.camera import Camera, Transform
from hcgnet_ros.geometry.point_cloud import PointCloud
from hcgnet_ros.utils.types import Array, DepthImage
from hcgnet_ros.utils.units import convert_to_millimeters

Message = Any  # From rclpy, from rosbags or from `parse_serialized_image`. Only its fields are read.
MessageFields = dict[str, Any]
NS_PER_S = 10**9
_POINT_FIELD_FLOAT32 = 7


def get_stamp_ns(message: Message) -> int:
    """Return the header's stamp. It is 0 if the driver set none."""
    return int(message.header.stamp.sec) * NS_PER_S + int(message.header.stamp.nanosec)


def encode_header(stamp_ns: int, frame_id: str) -> MessageFields:
    """Return a std_msgs/Header."""
    sec, nanosec = divmod(stamp_ns, NS_PER_S)
    return {"stamp": {"sec": sec, "nanosec": nanosec}, "frame_id": frame_id}


def _view_as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def encode_image(image: Array, encoding: str) -> MessageFields:
    """Return an Image without a header. `image` is (H, W) or (H, W, C), and already has the layout of `encoding`."""
    return {
        "height": image.shape[0],
        "width": image.shape[1],
        "step": image[0].nbytes,
        "encoding": encoding,
        "is_bigendian": 0,
        "data": _view_as_bytes(image),
    }


def encode_depth(depth: DepthImage, encoding: str) -> MessageFields:
    """Return an Image without a header: meters for 32FC1, and millimeters for a 16-bit `encoding`."""
    return encode_image(depth if encoding == "32FC1" else convert_to_millimeters(depth), encoding)


def encode_camera_info(camera: Camera) -> MessageFields:
    """Return a CameraInfo without a header, in which P equals K and R is the identity."""
    return {
        "height": camera.height,
        "width": camera.width,
        "distortion_model": camera.model,
        "d": np.array(camera.distortion or (0.0,) * 5),
        "k": camera.matrix.ravel(),
        "r": np.eye(3).ravel(),
        "p": (camera.matrix @ np.eye(3, 4)).ravel(),
        "binning_x": 0,
        "binning_y": 0,
        "roi": {"x_offset": 0, "y_offset": 0, "height": 0, "width": 0, "do_rectify": False},
    }


def encode_cloud(cloud: PointCloud, dense: bool) -> MessageFields:
    """Return a PointCloud2 without a header. `cloud` is float32 (H, W, 3) for xyz, or (H, W, 4) with packed RGB."""
    height, width, field_count = cloud.shape
    return {
        "height": height,
        "width": width,
        "fields": [
            {"name": name, "offset": 4 * index, "datatype": _POINT_FIELD_FLOAT32, "count": 1}
            for index, name in enumerate(("x", "y", "z", "rgb")[:field_count])
        ],
        "is_bigendian": False,
        "point_step": 4 * field_count,
        "row_step": 4 * field_count * width,
        "data": _view_as_bytes(cloud),
        "is_dense": dense,
    }


def encode_transform(parent: str, child: str, child_to_parent: Transform, stamp_ns: int = 0) -> MessageFields:
    """Return a TransformStamped."""
    return {
        "header": encode_header(stamp_ns, parent),
        "child_frame_id": child,
        "transform": {
            "translation": dict(zip("xyz", child_to_parent.translation)),
            "rotation": dict(zip("xyzw", child_to_parent.quaternion)),
        },
    }
