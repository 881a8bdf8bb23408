"""`hcgnet play`."""

import argparse
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hcgnet_ros.cli.options import add_camera_options, add_depth_unit_option, get_preset_overrides, parse_positive_float
from hcgnet_ros.io.calibration import read_rig
from hcgnet_ros.io.images import read_color, read_depth
from hcgnet_ros.io.pairing import list_dataset
from hcgnet_ros.messages.topics import COLOR_INFO, DEPTH_INFO
from hcgnet_ros.offline.replay import (
    TimedMessage,
    generate_bag_messages,
    generate_driver_messages,
    get_bag_topics,
    get_driver_topics,
)
from hcgnet_ros.offline.sample_scene import create_sample_rig, render_sample_frame
from hcgnet_ros.parameters.presets import TOPIC_OPTIONS, load_preset
from hcgnet_ros.ros.player import play_messages
from hcgnet_ros.ros.process import initialize_ros

_SAMPLE_FRAME_COUNT = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add("source", type=Path, nargs="?", help="A bag, or a directory with color/, depth/ and color.yaml.")
    add("--rate", type=parse_positive_float, default=10, help="Frame rate in Hz, except for a bag. Default: 10.")
    add("--loop", action="store_true", help="Repeat until interrupted.")
    add_depth_unit_option(parser)
    add_camera_options(parser, *TOPIC_OPTIONS, "color_frame", "depth_frame")


def run(arguments: argparse.Namespace) -> None:
    """Publish the source, or the synthetic room without one."""
    source = arguments.source
    preset = load_preset(arguments.camera).apply_overrides(get_preset_overrides(arguments))
    with initialize_ros(["hcgnet", *arguments.argv]) as interrupted:
        if not source:
            rig = create_sample_rig(registered=preset.topics[COLOR_INFO] == preset.topics[DEPTH_INFO])
            phases = (index / _SAMPLE_FRAME_COUNT for index in range(_SAMPLE_FRAME_COUNT))
            frames = [render_sample_frame(rig, phase) for phase in phases if not interrupted.is_set()]
            generate_sample = partial(generate_driver_messages, frames, rig, preset, arguments.rate)
            play_messages(get_driver_topics(preset), generate_sample, arguments.loop, interrupted)
        elif (source / "color").is_dir():
            rig = read_rig(source)
            pairs = list_dataset(source)

            def generate_messages() -> Iterator[TimedMessage]:
                images = ((read_color(pair.color), read_depth(pair.depth, arguments.depth_unit)) for pair in pairs)
                return generate_driver_messages(images, rig, preset, arguments.rate)

            play_messages(get_driver_topics(preset), generate_messages, arguments.loop, interrupted)
        else:
            from hcgnet_ros.io.bag_reader import open_bag  # rosbags is optional.

            with open_bag(source) as bag:
                play_messages(get_bag_topics(bag), partial(generate_bag_messages, bag), arguments.loop, interrupted)
                bag.raise_for_loss()
    if interrupted.is_set():
        os._exit(0)  # Everything is closed, and finalizing the interpreter with torch loaded takes over a second.
