"""Datasets with ground-truth depth: directories of image pairs, NYU Depth v2's `.mat` file, and Middlebury scenes."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from hcgnet_ros.io.images import read_color, read_depth, read_gray_levels, read_raw_depth
from hcgnet_ros.io.pairing import FilePair, list_dataset, list_pairs
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

# A lazy reader for each scene name, because a dataset may not fit in memory
SceneReaders = dict[str, Callable[[], tuple[RgbImage, DepthImage]]]
_NYU_TRAINING_FRAME_COUNT = 1000
_MIDDLEBURY_PATTERNS = ("disp0.pfm", "disp0GT.pfm", "*/disp0.pfm", "*/disp0GT.pfm")


def open_dataset(path: Path, for_training: bool, unit: float | None = None) -> SceneReaders:
    """Open a dataset whose color and ground-truth depth have the same size.

    Args:
        path: A directory with `color/` and `depth/`, one Middlebury scene or a directory of them, or NYU's file.
        for_training: Selects NYU's first 1000 frames, as in the paper, instead of the rest. Other datasets ignore it.
        unit: Meters per stored unit of the files in `depth/`.
    """
    if path.suffix.lower() == ".mat":
        return _open_nyu(path, for_training)
    if (path / "color").is_dir():
        return _open_pairs(path, partial(read_depth, unit=unit))
    disparity_paths = sorted(match for pattern in _MIDDLEBURY_PATTERNS for match in path.glob(pattern))
    if not disparity_paths:
        raise InputError(f"{path} is not a directory with color/ and depth/, Middlebury's scenes, or NYU's .mat file")
    return {match.resolve().parent.name: partial(_read_middlebury, match) for match in disparity_paths}


def read_ground_truth_dataset(
    directory: Path, unit: float | None = None
) -> Iterator[tuple[RgbImage, DepthImage, DepthImage]]:
    """Yield `color/`, the registered sensor depth of any size in `depth/`, and `truth/` at the color's size."""
    depth_paths = dict(list_dataset(directory))
    for pair in list_pairs(directory / "color", directory / "truth"):
        if pair.color in depth_paths:  # Pairing by timestamp may skip different files in the two directories.
            color, ground_truth = _read_pair(pair, partial(read_depth, unit=unit))
            yield color, read_depth(depth_paths[pair.color], unit), ground_truth


def is_gray_level_dataset(path: Path) -> bool:
    """Return whether `path` is a directory of pairs whose depth is 8-bit."""
    return (path / "color").is_dir() and read_raw_depth(list_dataset(path)[0].depth).dtype == np.uint8


def open_gray_level_dataset(directory: Path) -> SceneReaders:
    """Open a directory of pairs whose ground truth is gray levels from 0 to 255 instead of meters."""
    return _open_pairs(directory, read_gray_levels)


def _open_pairs(directory: Path, read_ground_truth: Callable[[Path], Array]) -> SceneReaders:
    return {pair.color.stem: partial(_read_pair, pair, read_ground_truth) for pair in list_dataset(directory)}


def _read_pair(pair: FilePair, read_ground_truth: Callable[[Path], Array]) -> tuple[RgbImage, DepthImage]:
    color = read_color(pair.color)
    ground_truth = read_ground_truth(pair.depth)
    if color.shape[:2] != ground_truth.shape:
        raise InputError(f"{pair.depth} must have the size of {pair.color} to serve as its ground truth")
    if np.isnan(ground_truth).all():
        raise InputError(f"{pair.depth} holds no depth")
    return color, ground_truth


def _open_nyu(path: Path, for_training: bool) -> SceneReaders:
    import h5py

    try:
        file = h5py.File(path)
        images, depths = file["images"], file["depths"]
    except (OSError, KeyError) as error:
        raise InputError(
            f"{path} is not NYU's labeled set, a MATLAB 7.3 file with images and depths: {error}"
        ) from error

    def read_frame(index: int) -> tuple[RgbImage, DepthImage]:
        color = np.ascontiguousarray(images[index].T)  # MATLAB's arrays are column-major.
        depth = np.ascontiguousarray(depths[index].T, np.float32)
        return color, np.where(depth > 0, depth, np.float32(np.nan))

    indices = range(len(images))
    indices = indices[:_NYU_TRAINING_FRAME_COUNT] if for_training else indices[_NYU_TRAINING_FRAME_COUNT:]
    if not indices:
        raise InputError(f"{path} has {len(images)} frames, and NYU's test frames start at {_NYU_TRAINING_FRAME_COUNT}")
    return {f"{index:04d}": partial(read_frame, index) for index in indices}


def _read_middlebury(disparity_path: Path) -> tuple[RgbImage, DepthImage]:
    calibration_path = disparity_path.with_name("calib.txt")
    text = calibration_path.read_text("utf-8-sig")

    def parse_first_number(key: str) -> float:
        if not (match := re.search(rf"{key}\s*=[\s[]*(-?\d+\.?\d*)", text)):
            raise InputError(f"{calibration_path} gives no {key}, so disparity cannot be converted to depth")
        return float(match[1])

    focal_length_px = parse_first_number("cam0")
    baseline_mm = parse_first_number("baseline")
    disparity_offset = parse_first_number("doffs")

    def read_ground_truth(path: Path) -> DepthImage:
        disparity = read_raw_depth(path) + np.float32(disparity_offset)
        disparity = np.where(np.isfinite(disparity) & (disparity > 0), disparity, np.float32(np.nan))
        return np.float32(focal_length_px * baseline_mm / 1000) / disparity

    return _read_pair(FilePair(disparity_path.with_name("im0.png"), disparity_path), read_ground_truth)
