"""Reads the frames for `calibrate_extrinsics` from a bag: depth images, each with the color images around it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hcgnet_ros.geometry.camera import Rig, Transform
from hcgnet_ros.io.bag_reader import BagReader
from hcgnet_ros.messages.fields import NS_PER_S, get_stamp_ns
from hcgnet_ros.messages.images import decode_color, decode_depth
from hcgnet_ros.messages.matching import StampedMessage
from hcgnet_ros.messages.topics import IMAGE_INPUTS
from hcgnet_ros.offline.bag_processing import create_primed_synchronizer
from hcgnet_ros.offline.calibration_recording import Recording, create_frame, prepare_color, select_indices
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.utils.errors import InputError

_MAX_TIME_OFFSET_ERROR_S = 0.25


def read_bag_recording(bag: BagReader, topics: Mapping[str, str], settings: Settings) -> Recording:
    """Read frames from all over `bag`. `topics` holds the absolute topic for each of the node's inputs."""
    color_topic, depth_topic = (topics[name] for name in IMAGE_INPUTS)
    rig, has_transform = _read_rig(bag, topics, settings)
    color_times, depth_times = (  # Each has a row of stamps and a row of arrival times.
        np.array([(get_stamp_ns(message), arrival_ns) for _, arrival_ns, message in bag.read_messages([topic])]).T
        for topic in (color_topic, depth_topic)
    )
    has_stamps = color_times[0].all() and depth_times[0].all()
    row = 0 if has_stamps else 1
    # Either the stamps share a clock, or their clocks differ by what the arrival times suggest.
    clock_offset_s = float(np.median(np.subtract(*color_times)) - np.median(np.subtract(*depth_times))) / NS_PER_S
    expected_offsets_s = np.array([[settings.time_offset], [clock_offset_s if has_stamps else 0]])
    neighbors: dict[int, dict[int, float]] = {}  # For each depth index: the color indices, with their stamp offsets
    for depth_index in select_indices(depth_times.shape[1]):
        offsets_s = (color_times[row] - depth_times[row, depth_index]) / NS_PER_S
        is_near = (np.abs(offsets_s - expected_offsets_s) <= _MAX_TIME_OFFSET_ERROR_S).any(0)
        neighbors[depth_index] = {int(index): float(offsets_s[index]) for index in np.flatnonzero(is_near)}
    color_indices = set().union(*neighbors.values())
    if not color_indices:
        raise InputError(f"no image on {color_topic} is within {_MAX_TIME_OFFSET_ERROR_S} s of one on {depth_topic}")

    colors = {
        index: prepare_color(decode_color(message), rig)
        for index, (_, _, message) in enumerate(bag.read_messages([color_topic]))
        if index in color_indices
    }
    frames = []
    for index, (_, _, message) in enumerate(bag.read_messages([depth_topic])):
        if neighbors.get(index) and (depth := decode_depth(message, settings.depth_unit)).shape == rig.depth.shape:
            nearby_colors = [(offset_s, colors[color_index]) for color_index, offset_s in neighbors[index].items()]
            frames.append(create_frame(depth, nearby_colors, rig, settings))
    return Recording(frames, rig, has_transform)


def _read_rig(bag: BagReader, topics: Mapping[str, str], settings: Settings) -> tuple[Rig, bool]:
    """Return the calibration of the first images, and whether its transform is known."""
    synchronizer = create_primed_synchronizer(bag, topics, settings)
    first_images = [StampedMessage(0, 0, bag.read_first_message(topics[name])) for name in IMAGE_INPUTS]
    try:
        frame = synchronizer.assemble_frame(*first_images)
        has_transform = True
    except InputError:
        synchronizer.apply_settings(replace(settings, depth_to_color=(0, 0, 0, 0, 0, 0, 1)))
        frame = synchronizer.assemble_frame(*first_images)
        has_transform = False
    rig = frame.decode_images(settings.depth_unit)[2]
    # Simulators give two unregistered images one frame id. That identity transform is no calibration.
    return rig, has_transform and (rig.depth_to_color != Transform() or rig.color.fx == rig.depth.fx)
