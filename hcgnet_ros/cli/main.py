"""Parses the command line and reports errors. Only the selected subcommand's module is imported."""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from hcgnet_ros.utils.errors import ErrorCategory, InputError, classify_error, format_exception, format_import_error
from hcgnet_ros.utils.memory import configure_malloc, set_opencv_size_limit

# The module and summary of each subcommand. A module defines add_arguments(parser) and run(arguments).
_COMMANDS = {
    "upsample": ("upsample", "Upsample a pair of image files, or two directories of images with matching names."),
    "bag": ("bag", "Run the node's pipeline on every frame of a bag, without ROS."),
    "calibrate": ("calibrate", "Estimate the extrinsics and the time offset of the two cameras, without a target."),
    "play": ("play", "Publish a bag, a directory of frames or a synthetic scene on a camera driver's topics."),
    "train": ("train", "Train or fine-tune a network on color images with ground-truth depth."),
    "eval": ("evaluate", "Compute accuracy metrics for a set of weights and for the baselines."),
    "bench": ("bench", "Measure the latency and rate of the pipeline, the Python API, the commands and the node."),
    "export": ("export", "Export a network to ONNX, and verify it against torch."),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. Return the exit status: 0, 1 after an error, or 130 after SIGINT."""
    set_opencv_size_limit()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hcgnet_ros").setLevel(logging.INFO)
    try:
        arguments = _parse_arguments(list(sys.argv[1:] if argv is None else argv))
        configure_malloc()
        arguments.run(arguments)
    except KeyboardInterrupt:
        return 130
    except ModuleNotFoundError as error:
        message = format_import_error(error)
    except (InputError, OSError) as error:
        message = str(error)
    except Exception as error:
        if classify_error(error) is not ErrorCategory.OUT_OF_MEMORY:
            raise
        message = f"out of memory; use smaller images or a smaller batch. {format_exception(error)}"
    else:
        return 0
    print(f"hcgnet: {message}", file=sys.stderr)
    return 1


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="hcgnet", description="Color-guided depth super-resolution.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            command = importlib.import_module(f"hcgnet_ros.cli.{module}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run, argv=argv)
    # `ros2 launch` appends arguments for rclpy.
    return parser.parse_args(argv[: argv.index("--ros-args")] if "--ros-args" in argv else argv)
