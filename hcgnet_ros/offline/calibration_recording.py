"""Reads the frames for `calibrate_extrinsics` from a directory, and writes the calibration that it finds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from hcgnet_ros.calibration.edges import detect_depth_edges, project_edges
from hcgnet_ros.calibration.extrinsics import WORKING_WIDTH, CalibrationFrame
from hcgnet_ros.calibration.objective import CalibrationEstimate
from hcgnet_ros.geometry.camera import Rig, Transform, convert_to_z_depth
from hcgnet_ros.geometry.rectification import ColorImage, create_thumbnail
from hcgnet_ros.io.calibration import read_calibration, write_rig
from hcgnet_ros.io.filesystem import write_atomically
from hcgnet_ros.io.images import read_color, read_depth, write_color
from hcgnet_ros.io.pairing import list_dataset
from hcgnet_ros.io.visualization import draw_label
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import DepthImage, RgbImage

_MAX_FRAME_COUNT = 16
_OVERLAY_FRAME_COUNT = 3


class Recording(NamedTuple):
    """The frames to calibrate on, and their initial calibration."""

    frames: list[CalibrationFrame]
    rig: Rig
    has_transform: bool  # If False, the transform of `rig` is only a starting point.


def select_indices(count: int, max_count: int = _MAX_FRAME_COUNT) -> list[int]:
    """Return at most `max_count` evenly spaced indices below `count`."""
    return np.unique(((np.arange(max_count) + 0.5) * count / max_count).astype(int)).tolist()


def prepare_color(image: ColorImage, rig: Rig) -> RgbImage:
    """Return `image` rectified, and no wider than the working width."""
    return create_thumbnail(image, rig.color.rescale_to_image(image.shape), WORKING_WIDTH)[0]


def create_frame(
    depth: DepthImage, colors: Sequence[tuple[float, RgbImage]], rig: Rig, settings: Settings
) -> CalibrationFrame:
    """Combine native `depth` with results of `prepare_color`, each with its stamp minus the depth's in seconds."""
    camera = rig.color.remove_distortion().resize(*colors[0][1].shape[1::-1])
    edges = detect_depth_edges(convert_to_z_depth(depth, rig.depth, settings.depth_measures), rig.depth, camera.fx)
    return CalibrationFrame(edges, colors, camera, camera.fx / rig.depth.fx)


def read_directory_recording(directory: Path, settings: Settings) -> Recording:
    """Read frames from all over `directory`, which holds color/, depth/ and the calibration files."""
    color_camera, depth_camera, transform = read_calibration(Path(settings.calibration or directory).expanduser())
    if override := settings.depth_to_color:
        transform = Transform.from_quaternion(override[:3], override[3:])
    rig = Rig(color_camera, depth_camera or color_camera, transform or Transform())
    pairs = list_dataset(directory)
    frames = []
    for pair in (pairs[index] for index in select_indices(len(pairs))):
        color = read_color(pair.color)
        depth = read_depth(pair.depth, settings.depth_unit)
        try:
            rig = rig.rescale_to_image(color, depth)
        except InputError as error:
            raise InputError(f"{pair.color} and {pair.depth}: {error}") from error
        frames.append(create_frame(depth, [(0, prepare_color(ColorImage(color), rig))], rig, settings))
    return Recording(frames, rig, transform is not None or depth_camera is None)


def write_calibration_result(
    directory: Path, recording: Recording, initial: CalibrationEstimate, final: CalibrationEstimate
) -> None:
    """Write the calibration files for `final`, and overlay.png, which compares it with `initial`."""
    rows = []
    for index in select_indices(len(recording.frames), _OVERLAY_FRAME_COUNT):
        before, after = (_draw_overlay(recording.frames[index], estimate) for estimate in (initial, final))
        rows.append(np.hstack([draw_label(before, "before"), draw_label(after, "after")]))
    with write_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        write_rig(temporary_directory, replace(recording.rig, depth_to_color=final.transform))
        write_color(temporary_directory / "overlay.png", np.vstack(rows))


def _draw_overlay(frame: CalibrationFrame, estimate: CalibrationEstimate) -> RgbImage:
    color = frame.colors[frame.find_nearest_color(estimate.time_offset_s)][1].copy()
    x, y = project_edges(frame.edges, estimate.transform, frame.camera).pixels.round().astype(int)
    mask = np.zeros(color.shape[:2], np.uint8)
    mask[y, x] = 1
    color[cv2.dilate(mask, np.ones((2, 2), np.uint8)) > 0] = 0, 255, 0
    return color
