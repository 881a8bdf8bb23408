"""`hcgnet bench`."""

import argparse
import logging
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import product
from typing import Any

from hcgnet_ros.cli.options import (
    add_parameter_options,
    parse_positive_float,
    parse_positive_int,
    parse_settings,
    parse_size,
    print_rows,
    suppress_size_logs,
)
from hcgnet_ros.evaluation.benchmark import REQUIRED_MODULES, STAGES, run_benchmark
from hcgnet_ros.geometry.camera import Rig
from hcgnet_ros.offline.sample_scene import (
    create_azure_kinect_rig,
    create_kinect2_rig,
    create_realsense_rig,
    create_sample_rig,
)

log = logging.getLogger(__name__)
# The width, height and scale factor of each synthetic rig of --full
_FULL_CASES = ((320, 240, 4), (640, 480, 4), (640, 480, 1.2), (853, 479, 2.9), (1920, 1080, 1.9), (3840, 2160, 8))
# Each real camera's rig factory, and its color resolutions for --full
_CAMERAS = {
    "azure_kinect": (create_azure_kinect_rig, [(1280, 720), (1920, 1080), (2048, 1536)]),
    "kinect2": (create_kinect2_rig, [(1920, 1080)]),
    "realsense": (create_realsense_rig, [(1280, 720)]),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add("--size", type=parse_size, nargs="+", default=[(640, 480)], help="Color resolutions. Default: 640x480.")
    add("--scale", type=parse_positive_float, nargs="+", default=[4.0], help="Scale factors. Default: 4.")
    add(
        "--input",
        choices=["unregistered", "registered", *_CAMERAS],
        nargs="+",
        default=["unregistered"],
        help="Camera rigs. A real camera's calibration determines the scale factor. Default: unregistered.",
    )
    add("--full", action="store_true", help="Run every input from 320x240 to 3840x2160, instead of the options above.")
    add("--stages", choices=STAGES, nargs="+", metavar="NAME", help=f"Default: all of {', '.join(STAGES)}.")
    add("--repeats", type=parse_positive_int, default=100, help="Timed calls per stage. Default: %(default)s.")
    add("--json", action="store_true", help="Print JSON instead of a table.")
    add_parameter_options(parser, ("weights", "device"))


def run(arguments: argparse.Namespace) -> None:
    """Print the timings. After an error or an interrupt, print those that are complete."""
    unavailable = [stage for stage, module in REQUIRED_MODULES.items() if not find_spec(module)]
    if unavailable and not arguments.stages:
        log.info("Skipping the stages that need ROS or rosbags: %s", ", ".join(unavailable))
    stages = arguments.stages or [stage for stage in STAGES if stage not in unavailable]
    settings = parse_settings(arguments, {"max_width": 0})
    rows: list[dict[str, Any]] = []
    try:
        with suppress_size_logs():
            rows.extend(run_benchmark(list(_create_rigs(arguments)), stages, settings, arguments.repeats))
    finally:
        if rows:
            print_rows(rows, arguments.json)


def _create_rigs(arguments: argparse.Namespace) -> Iterator[tuple[str, Rig]]:
    cases = [(*size, scale) for size, scale in product(arguments.size, arguments.scale)]
    for (width, height, scale), name in product(
        _FULL_CASES if arguments.full else cases, ("registered", "unregistered")
    ):
        if arguments.full or name in arguments.input:
            yield name, create_sample_rig(width, height, scale, registered=name == "registered")
    for name, (create_rig, resolutions) in _CAMERAS.items():
        if arguments.full or name in arguments.input:
            for width, height in resolutions if arguments.full else arguments.size:
                yield name, create_rig(width, height)
