"""Turns frames and bags into the timed messages that a camera driver would publish."""

import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import cv2

from hcgnet_ros.geometry.camera import Rig
from hcgnet_ros.messages.fields import (
    NS_PER_S,
    MessageFields,
    encode_camera_info,
    encode_depth,
    encode_header,
    encode_image,
    encode_transform,
)
from hcgnet_ros.messages.topics import (
    CAMERA_INFO_INPUTS,
    COLOR_IMAGE,
    COLOR_INFO,
    DEPTH_IMAGE,
    DEPTH_INFO,
    TF_STATIC_TOPIC,
    TF_TOPIC,
)
from hcgnet_ros.parameters.presets import Preset
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import DepthImage, RgbImage

if TYPE_CHECKING:  # rosbags is optional.
    from hcgnet_ros.io.bag_reader import BagReader

_CAMERA_TYPES = tuple(f"sensor_msgs/msg/{name}" for name in ("Image", "CompressedImage", "CameraInfo"))


class TimedMessage(NamedTuple):
    """A message to publish `time_s` after the start of playback. Bytes are serialized CDR."""

    time_s: float
    topic: str
    content: MessageFields | bytes


def get_driver_topics(preset: Preset) -> dict[str, str]:
    """Return the type name, without its package, of each topic that the preset's driver publishes."""
    types = {topic: "CameraInfo" if name in CAMERA_INFO_INPUTS else "Image" for name, topic in preset.topics.items()}
    return {**types, TF_STATIC_TOPIC: "TFMessage"}


def encode_driver_frame(
    color: RgbImage, depth: DepthImage, rig: Rig, encoding: str = "rgb8"
) -> dict[str, MessageFields]:
    """Return the message for each of the node's inputs, without its header. `encoding` is rgb8 or bgra8."""
    rig = rig.rescale_to_image(color, depth)
    pixels = cv2.cvtColor(color, cv2.COLOR_RGB2BGRA) if encoding == "bgra8" else color
    return {
        COLOR_INFO: encode_camera_info(rig.color),
        DEPTH_INFO: encode_camera_info(rig.depth),
        COLOR_IMAGE: encode_image(pixels, encoding),
        DEPTH_IMAGE: encode_depth(depth, "16UC1"),
    }


def generate_driver_messages(
    frames: Iterable[tuple[RgbImage, DepthImage]], rig: Rig, preset: Preset, rate_hz: float
) -> Iterator[TimedMessage]:
    """Yield the static transform and then each frame's messages, stamped from the current time."""
    start_ns = time.time_ns()
    is_info_shared = preset.topics[COLOR_INFO] == preset.topics[DEPTH_INFO]
    transform = encode_transform(preset.color_frame, preset.depth_frame, rig.depth_to_color)
    yield TimedMessage(0, TF_STATIC_TOPIC, {"transforms": [transform]})
    for index, (color, depth) in enumerate(frames):
        time_s = (index + 1) / rate_hz
        for name, fields in encode_driver_frame(color, depth, rig).items():
            if name == DEPTH_INFO and is_info_shared:
                continue
            frame_id = preset.color_frame if name in (COLOR_IMAGE, COLOR_INFO) else preset.depth_frame
            header = encode_header(start_ns + round(time_s * NS_PER_S), frame_id)
            yield TimedMessage(time_s, preset.topics[name], {"header": header, **fields})


def get_bag_topics(bag: "BagReader") -> dict[str, str]:
    """Return the type name, without its package, of each camera and TF topic in the bag."""
    if not any(message_type in _CAMERA_TYPES for message_type in bag.topic_types.values()):
        raise InputError("the bag has no camera topics")
    return {
        topic: message_type.rpartition("/")[2]
        for topic, message_type in bag.topic_types.items()
        if message_type in _CAMERA_TYPES or topic in (TF_TOPIC, TF_STATIC_TOPIC)
    }


def generate_bag_messages(bag: "BagReader") -> Iterator[TimedMessage]:
    """Yield the bag's camera and TF messages with their recorded timing."""
    for topic, time_ns, data in bag.read_cdr(get_bag_topics(bag)):
        yield TimedMessage((time_ns - bag.reader.start_time) / NS_PER_S, topic, data)
