"""Finds a camera's topics in a bag: from the user's options, from a preset, or as the only candidates."""

import logging
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from hcgnet_ros.io.bag_reader import IMAGE_TYPES, BagReader
from hcgnet_ros.messages.images import COLOR_ENCODINGS, DEPTH_ENCODINGS, get_encoding
from hcgnet_ros.messages.topics import (
    COLOR_IMAGE,
    COMPRESSED_TRANSPORTS,
    DEPTH_IMAGE,
    append_transport,
    split_transport,
)
from hcgnet_ros.messages.transforms import decode_transform
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.parameters.presets import Preset, get_camera_info_topic, list_presets, load_preset
from hcgnet_ros.utils.errors import InputError

log = logging.getLogger(__name__)
_STREAMS = ("color", "depth")
_UNKNOWN_CAMERA_PARAMETERS = {"sync_tolerance": 0.035}  # Its two sensors may be unsynchronized.
_INFRARED_NAME = re.compile(
    r"(?<![a-z])(ir|infra\w*|confidence|amplitude|ab|gr[ae]y|intensity)(?![a-z])", re.IGNORECASE
)
# Matches the stream's prefix in a RealSense Viewer image topic. Group 1 is the sensor's prefix.
_VIEWER_STREAM = re.compile(r"(/device_\d+/sensor_\d+)/\w+(?=/image/data$)")


def discover_topics(
    bag: BagReader, camera: str | None, overrides: Mapping[str, str], namespace: str, values: Mapping[str, Any]
) -> tuple[dict[str, str], Settings]:
    """Return the absolute topic for each of the node's inputs, and the settings for this recording.

    Args:
        bag: The recording.
        camera: A preset's name, or None to detect it.
        overrides: The user's topics, such as `color_topic`.
        namespace: The namespace of relative topics.
        values: The user's parameters, which override those of the preset and of the recording.
    """
    root = posixpath.join("/", namespace)

    def find_image_topic(preset: Preset, stream: str) -> str | None:
        transport = values.get(f"{stream}_transport")
        candidates = (
            append_transport(posixpath.join(root, topic), candidate_transport)
            for topic in preset.get_candidate_topics(stream)
            for candidate_transport in ([transport] if transport else ("raw", *COMPRESSED_TRANSPORTS))
        )
        return next((topic for topic in candidates if bag.topic_types.get(topic) in IMAGE_TYPES), None)

    presets = [load_preset(name).apply_overrides(overrides) for name in ([camera] if camera else list_presets())]
    matches = [preset for preset in presets if all(find_image_topic(preset, stream) for stream in _STREAMS)]
    if camera:
        preset = presets[0]
    elif matches and not all(f"{stream}_topic" in overrides for stream in _STREAMS):
        preset = matches[0]
    else:
        preset = Preset(parameters={} if matches else _UNKNOWN_CAMERA_PARAMETERS).apply_overrides(overrides)

    topics: dict[str, str] = {}
    for stream in _STREAMS:
        image_topic = find_image_topic(preset, stream)
        if not image_topic and (camera or f"{stream}_topic" in overrides):
            raise _create_missing_error(bag, posixpath.join(root, preset.get_candidate_topics(stream)[0]))
        image_topic = image_topic or _find_only_candidate(bag, stream, root)
        info_topic = overrides.get(f"{stream}_info_topic") or _find_info_topic(bag, image_topic)
        topics[f"{stream}/image"] = image_topic
        topics[f"{stream}/camera_info"] = posixpath.join(root, info_topic)
    log.info("Reading %s and %s", topics[COLOR_IMAGE], topics[DEPTH_IMAGE])
    recorded_values = _read_viewer_parameters(bag, topics[COLOR_IMAGE], topics[DEPTH_IMAGE], values)
    return topics, Settings().replace_values({**preset.parameters, **recorded_values, **values})


def _create_missing_error(bag: BagReader, description: str) -> InputError:
    image_topics = sorted(topic for topic, message_type in bag.topic_types.items() if message_type in IMAGE_TYPES)
    return InputError(
        f"the bag has no {description}. Its image topics are: {', '.join(image_topics) or 'none'}. "
        "Select them with --camera, or with --color-topic and --depth-topic"
    )


def _find_info_topic(bag: BagReader, image_topic: str) -> str:
    viewer_stream = _VIEWER_STREAM.match(image_topic)
    if viewer_stream and (topic := f"{viewer_stream[0]}/info/camera_info") in bag.topic_types:
        return topic
    return get_camera_info_topic(split_transport(image_topic)[0])


def _find_only_candidate(bag: BagReader, stream: str, root: str) -> str:
    """Return the only topic under `root` with this stream's encoding. Infrared may serve as color, as a last resort."""
    image_topics = [topic for topic, name in bag.topic_types.items() if name in IMAGE_TYPES and topic.startswith(root)]
    candidates = []
    preferred = []
    for topic in image_topics:
        base_topic, transport = split_transport(topic)
        if "/depth_sr/" in topic or (transport != "raw" and base_topic in image_topics):
            continue
        encoding = _read_encoding(bag, topic)
        is_depth = encoding in DEPTH_ENCODINGS
        is_color = not is_depth and (encoding in COLOR_ENCODINGS or transport == "compressed")
        if is_depth if stream == "depth" else is_color:
            candidates.append(topic)
            if not _INFRARED_NAME.search(topic) and encoding not in ("mono8", "8UC1"):
                preferred.append(topic)
    if not preferred and stream == "color":
        preferred = candidates
    if len(preferred) != 1:
        raise _create_missing_error(bag, f"unique {stream} stream")
    return preferred[0]


def _read_encoding(bag: BagReader, topic: str) -> str:
    message = bag.read_first_message(topic)
    try:
        return get_encoding(message) if message else ""
    except InputError:
        return ""


def _read_viewer_parameters(
    bag: BagReader, color_topic: str, depth_topic: str, values: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the parameters that RealSense Viewer records on its own topics, or none for another recorder."""
    color_stream = _VIEWER_STREAM.match(color_topic)
    depth_stream = _VIEWER_STREAM.match(depth_topic)
    if not (color_stream and depth_stream):
        return {}
    prefixes = (color_stream[0], depth_stream[0])
    unit_option = bag.read_first_message(f"{depth_stream[1]}/option/Depth Units/value")
    depth_unit = bag.read_trailer_depth_unit(depth_topic) or (unit_option.data if unit_option else 0)
    rates_hz = [info.fps for prefix in prefixes if (info := bag.read_first_message(f"{prefix}/info")) and info.fps]
    parameters: dict[str, Any] = {
        "depth_unit": float(f"{depth_unit:.6g}"),
        "sync_tolerance": 1 / min(rates_hz, default=28),
    }
    if values.get("calibration"):
        return parameters
    # All images have one frame id. Each stream's pose maps points from a reference stream into that stream.
    color_pose, depth_pose = (
        next((bag.read_first_message(topic) for topic in bag.topic_types if topic.startswith(f"{prefix}/tf/")), None)
        for prefix in prefixes
    )
    if color_pose and depth_pose:
        transform = decode_transform(color_pose) @ decode_transform(depth_pose).inverse()
        parameters["depth_to_color"] = [*transform.translation, *transform.quaternion]
    elif not values.get("depth_to_color"):
        raise InputError("this RealSense Viewer bag has no extrinsics; specify --depth-to-color")
    return parameters
