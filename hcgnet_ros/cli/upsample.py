"""`hcgnet upsample`."""

import argparse
from pathlib import Path

from hcgnet_ros.cli.options import add_depth_unit_option, add_parameter_options, parse_positive_float, parse_settings
from hcgnet_ros.io.calibration import list_calibration_files, read_rig
from hcgnet_ros.models.weights import find_weights
from hcgnet_ros.offline.file_processing import check_output_paths, list_file_jobs, upsample_files
from hcgnet_ros.pipeline.outputs import Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.utils.errors import InputError

_PARAMETERS = (
    *("scale", "weights", "device", "min_depth", "max_depth"),
    *("min_confidence", "fill_reach", "cloud_stride", "align", "depth_measures"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add("--color", type=Path, required=True, help="A color image, or a directory of them.")
    add("--depth", type=Path, required=True, help="A PNG, TIFF, PFM or .npy depth image, or a directory of them.")
    add("--out", type=Path, required=True, help="A .png (millimeters), a .tiff or .npy (meters), or a directory.")
    add("--format", choices=["png", "tiff", "npy"], default="png", help="For a directory. Default: png.")
    add("--cloud", type=Path, help="A PLY file or a directory. Requires --calibration or --focal.")
    add("--preview", type=Path, help="An image that compares input and output, or a directory.")
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--calibration",
        type=Path,
        help="A directory with color.yaml, and optionally depth.yaml and depth_to_color.yaml.",
    )
    add("--focal", type=parse_positive_float, help="The color camera's focal length in pixels, for registered depth.")
    add_depth_unit_option(parser)
    add_parameter_options(parser, _PARAMETERS)


def run(arguments: argparse.Namespace) -> None:
    """Upsample the files."""
    calibration = arguments.calibration
    targets = {Output.DEPTH: arguments.out, Output.CLOUD: arguments.cloud, Output.PREVIEW: arguments.preview}
    targets = {output: path for output, path in targets.items() if path}
    jobs = list_file_jobs(arguments.color, arguments.depth, targets, f".{arguments.format}")
    # Without a calibration the images are taken as registered, as in `Upsampler`.
    defaults = {"max_width": 0, "cloud_stride": 1, "align": bool(calibration), "depth_unit": arguments.depth_unit or 0}
    settings = parse_settings(arguments, defaults)
    if not (calibration or arguments.focal) and (arguments.cloud or settings.depth_measures == "ray"):
        option = "--cloud" if arguments.cloud else "--depth-measures ray"
        raise InputError(f"{option} requires intrinsics: specify --calibration or --focal")
    calibration_files = list_calibration_files(calibration) if calibration else ()
    check_output_paths(jobs, [*find_weights(settings.weights), *calibration_files])
    upsample_files(jobs, Pipeline(settings), read_rig(calibration) if calibration else None, arguments.focal)
