"""`hcgnet bag`."""

import argparse
from pathlib import Path

from hcgnet_ros.cli.options import (
    add_camera_options,
    add_parameter_options,
    get_preset_overrides,
    parse_parameter_values,
)
from hcgnet_ros.io.bag_reader import open_bag
from hcgnet_ros.io.filesystem import check_disk_space
from hcgnet_ros.messages.topics import OUTPUT_MESSAGE_TYPES
from hcgnet_ros.offline.bag_processing import BagProcessor
from hcgnet_ros.offline.topic_discovery import discover_topics
from hcgnet_ros.parameters.declarations import PARAMETERS
from hcgnet_ros.parameters.presets import TOPIC_OPTIONS
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.utils.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add("input", type=Path, help="A ROS 2 bag (a directory, .mcap, .db3 or .zstd) or a ROS 1 .bag.")
    add("output", type=Path, help="A new directory for a ROS 2 bag with the original topics and the node's outputs.")
    add_camera_options(parser, *TOPIC_OPTIONS, default=None)
    add("--namespace", default="", help="The namespace of the camera's topics and of the outputs.")
    outputs = list(OUTPUT_MESSAGE_TYPES)
    description = f"The outputs to write. Default: all of {', '.join(outputs)}."
    add("--topics", nargs="+", choices=outputs, default=outputs, metavar="NAME", help=description)
    add("--storage", choices=["mcap", "sqlite3"], help="Default: that of the input, or sqlite3 for ROS 1.")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--pairs", action="store_true", help="Write registered color/ and depth/ images for training instead of a bag.")
    add("--preview", type=Path, nargs="?", const=True, metavar="VIDEO", help="Also write a video. Default: OUTPUT.mp4.")
    add_parameter_options(parser, [name for name in PARAMETERS if not name.startswith("other_")])


def run(arguments: argparse.Namespace) -> None:
    """Process the bag. If messages were lost, raise `InputError` after writing the output."""
    output = arguments.output
    values = parse_parameter_values(arguments)
    video_path = output.with_name(f"{output.name}.mp4") if arguments.preview is True else arguments.preview
    if video_path and video_path.resolve().is_relative_to(output.resolve()):
        raise InputError(f"--preview {video_path} must be outside the output bag {output}")
    for path in filter(None, (output, video_path)):
        if path.exists() or path.is_symlink():
            raise InputError(f"{path} exists; specify a new path")
        check_disk_space(path)
    with open_bag(arguments.input) as bag:
        overrides = get_preset_overrides(arguments)
        topics, settings = discover_topics(bag, arguments.camera, overrides, arguments.namespace, values)
        processor = BagProcessor(bag, topics, Pipeline(settings))
        if arguments.pairs:
            processor.export_dataset(output)
        else:
            storage = arguments.storage or bag.storage
            processor.write_bag(output, arguments.topics, storage, arguments.namespace, video_path)
        print(
            f"Wrote {processor.frame_count} frames to {output}; "
            f"{processor.skipped_count} skipped, {processor.unpaired_count} unpaired"
        )
        if processor.corrected_count or processor.warning_count:
            print(f"{processor.corrected_count} frames had a rotation correction, {processor.warning_count} a warning")
        bag.raise_for_loss()
