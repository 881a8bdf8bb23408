"""`hcgnet calibrate`."""

import argparse
import logging
from pathlib import Path

import numpy as np

from hcgnet_ros.calibration.extrinsics import CalibrationResult, calibrate_extrinsics
from hcgnet_ros.calibration.objective import ROTATION, TIME_OFFSET, TRANSLATION, CalibrationEstimate
from hcgnet_ros.cli.options import (
    add_camera_options,
    add_parameter_options,
    get_preset_overrides,
    parse_parameter_values,
    parse_settings,
)
from hcgnet_ros.io.filesystem import check_disk_space
from hcgnet_ros.offline.calibration_recording import Recording, read_directory_recording, write_calibration_result
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.parameters.presets import TOPIC_OPTIONS
from hcgnet_ros.utils.errors import InputError

log = logging.getLogger(__name__)
_PARAMETER_NAMES = ("tilt", "pan", "roll", "x", "y", "z")
_OPTIONS = ("calibration", "depth_to_color", "time_offset", "depth_unit", "depth_measures")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("recording", type=Path, help="A bag, or a directory with color/, depth/ and the intrinsics.")
    parser.add_argument("--out", type=Path, required=True, help="A new directory for the calibration and an overlay.")
    add_camera_options(parser, *TOPIC_OPTIONS, default=None)
    parser.add_argument("--namespace", default="", help="The namespace of the camera's topics.")
    add_parameter_options(parser, (*_OPTIONS, "color_transport", "depth_transport"))


def run(arguments: argparse.Namespace) -> None:
    """Calibrate. If a bag has lost messages, raise `InputError` after writing the result."""
    output = arguments.out
    if output.is_symlink() or (output.exists() and (output.is_file() or any(output.iterdir()))):
        raise InputError(f"{output} exists; specify a new directory")
    check_disk_space(output)
    if (arguments.recording / "color").is_dir():
        settings = parse_settings(arguments)
        _calibrate_recording(read_directory_recording(arguments.recording, settings), settings, output, True)
        return
    from hcgnet_ros.io.bag_reader import open_bag  # Only bags need `rosbags`.
    from hcgnet_ros.offline.calibration_bag import read_bag_recording
    from hcgnet_ros.offline.topic_discovery import discover_topics

    with open_bag(arguments.recording) as bag:
        overrides, values = get_preset_overrides(arguments), parse_parameter_values(arguments)
        topics, settings = discover_topics(bag, arguments.camera, overrides, arguments.namespace, values)
        _calibrate_recording(read_bag_recording(bag, topics, settings), settings, output, False)
        bag.raise_for_loss()


def _calibrate_recording(recording: Recording, settings: Settings, output: Path, is_directory: bool) -> None:
    initial = CalibrationEstimate(recording.rig.depth_to_color, settings.time_offset)
    result = calibrate_extrinsics(recording.frames, initial, recording.has_transform)
    write_calibration_result(output, recording, initial, result.estimate)
    _print_report(result, recording, is_directory)
    print(f"Wrote {output}. Inspect overlay.png in it, and start the node with calibration:={output}")


def _print_report(result: CalibrationResult, recording: Recording, is_directory: bool) -> None:
    transform = result.estimate.transform
    fixed_names = [name for name, is_fixed in zip(_PARAMETER_NAMES, result.fixed_mask) if is_fixed]
    print(f"Validation: held-out edges align {result.significance:.1f} standard deviations above chance.")
    if result.is_improved:
        displacement_px = result.displacement_px * recording.rig.color.width / recording.frames[0].camera.width
        print(f"The depth moves by {displacement_px:.1f} px.")
    else:
        print("No other transform clearly fits better, so the given one is kept.")
    print(f'depth_to_color:="[{", ".join(f"{x:.5f}" for x in (*transform.translation, *transform.quaternion))}]"')
    deviations = [f"{value:.2f} deg" for value in np.degrees(result.stddev[ROTATION])]
    deviations += [f"{value:.2f} mm" for value in 1000 * result.stddev[TRANSLATION]]
    named = zip(_PARAMETER_NAMES, deviations)
    print("Uncertainty:", ", ".join(f"{name} {deviation}" for name, deviation in named if name not in fixed_names))
    if fixed_names:
        log.warning(
            "Not observable in this recording: %s, which %s. Record free-standing objects at several distances, "
            "from 0.5 to 3 m, with vertical and horizontal edges across the whole image.",
            ", ".join(fixed_names),
            "stay as given" if recording.has_transform else "are left at 0",
        )
    if not result.fixed_mask[TIME_OFFSET]:
        stddev_ms = 1000 * result.stddev[TIME_OFFSET]
        print(f"time_offset:={result.estimate.time_offset_s:.4f} (uncertainty {stddev_ms:.1f} ms)")
    elif not is_directory:
        log.warning("The time offset is not observable in this recording. Rotate the camera back and forth.")
