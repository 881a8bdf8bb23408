"""Pairing of color and depth files by name, frame number or timestamp."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hcgnet_ros.io.images import ARRAY_SUFFIXES, IMAGE_SUFFIXES, SUPPORTED_FORMATS_MESSAGE, read_raw_depth
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import Array

log = logging.getLogger(__name__)

_MAX_STAMP_DIFFERENCE_S = 0.035
_NUMBERED_STEM = re.compile(r"(?P<prefix>.*?)(?P<number>[0-9]+(\.[0-9]+)?)(?P<postfix>[^0-9]*)")

_FilesByKey = dict[str, Path]


class FilePair(NamedTuple):
    """The color and depth files of one frame."""

    color: Path
    depth: Path


def list_images(directory: Path) -> dict[str, Path]:
    """Return the images in `directory` by stem. Raise InputError if there are none."""
    images = _index_by_stem(_list_files(directory, IMAGE_SUFFIXES))
    if not images:
        raise _create_no_images_error(directory)
    return images


def list_dataset(directory: Path) -> list[FilePair]:
    """Pair the files in the `color` and `depth` subdirectories."""
    return list_pairs(directory / "color", directory / "depth")


def list_pairs(color_directory: Path, depth_directory: Path) -> list[FilePair]:
    """Pair files by stem or, if the stems differ, by the timestamp or frame number in them.

    The two directories may be the same, as for `frame0001.jpg` beside `depth0001.png`.

    Raises:
        InputError: The pairing is ambiguous, or a file has no match. Unmatched timestamps only cause a warning.
    """
    if color_directory.is_dir() and color_directory.resolve() == depth_directory.resolve():
        colors, depths = _split_shared_directory(color_directory)
    else:
        colors = list_images(color_directory)
        depths = _list_depth_files(depth_directory, colors)
    if colors.keys() != depths.keys():
        numbered_colors = _index_by_number(colors)
        numbered_depths = _index_by_number(depths)
        if numbered_colors and numbered_depths:
            if pairs := _pair_by_stamp(numbered_colors, numbered_depths):
                return pairs
            colors = {number.lstrip("0") or "0": path for number, path in numbered_colors.items()}
            depths = {number.lstrip("0") or "0": path for number, path in numbered_depths.items()}
    _check_all_matched(colors, depths, depth_directory)
    _check_all_matched(depths, colors, color_directory)
    keys = sorted(colors, key=int) if all(key.isdecimal() for key in colors) else list(colors)
    return [FilePair(colors[key], depths[key]) for key in keys]


def parse_stamp(text: str) -> float | None:
    """Return the seconds in a name such as `1305031230.365650`, or in integer ms, us or ns since 1970, or None."""
    if re.fullmatch(r"\d+\.\d+", text):
        return float(text)
    return float(f"{text[:10]}.{text[10:]}") if re.fullmatch(r"\d{10}(\d{3}){1,3}", text) else None


def _list_files(directory: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    paths = sorted(path for path in directory.iterdir() if not path.name.startswith(".") and not path.is_dir())
    return [path for path in paths if suffixes is None or path.suffix.lower() in suffixes]


def _format_unsupported_suffixes(directory: Path) -> str:
    """Return a sentence for an error message that names the ignored file types, or "" if there are none."""
    suffixes = {path.suffix.lower() for path in _list_files(directory)} - {*IMAGE_SUFFIXES, *ARRAY_SUFFIXES, ""}
    return f". Its {' '.join(sorted(suffixes))} files are unsupported; {SUPPORTED_FORMATS_MESSAGE}" if suffixes else ""


def _create_no_images_error(directory: Path) -> InputError:
    return InputError(f"{directory} holds no images{_format_unsupported_suffixes(directory)}")


def _list_depth_files(directory: Path, color_stems: Collection[str]) -> _FilesByKey:
    """List images and arrays. Arrays may be poses or intrinsics, so those not named like a color file come last."""
    arrays = _index_by_stem(_list_files(directory, ARRAY_SUFFIXES))
    depths = {stem: path for stem, path in arrays.items() if stem in color_stems}
    depths |= _index_by_stem(_list_files(directory, IMAGE_SUFFIXES))
    depths = depths or {stem: path for stem, path in arrays.items() if _NUMBERED_STEM.fullmatch(stem)} or arrays
    if not depths:
        raise _create_no_images_error(directory)
    return depths


def _split_shared_directory(directory: Path) -> tuple[_FilesByKey, _FilesByKey]:
    """Group numbered files by name pattern, and tell color from depth by the pixel type of each group's first file."""
    groups = defaultdict(list)
    for path in _list_files(directory, (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES)):
        if match := _NUMBERED_STEM.fullmatch(path.stem):
            groups[f"{match['prefix']}N{match['postfix']}{path.suffix.lower()}"].append(path)
    depth_patterns = [pattern for pattern, paths in groups.items() if _is_depth_image(read_raw_depth(paths[0]))]
    color_patterns = [pattern for pattern in groups if pattern not in depth_patterns]
    if len(color_patterns) != 1 or len(depth_patterns) != 1:
        raise InputError(
            f"{directory} is given for both color and depth, so it must hold one numbered series of each, but color is "
            f"{', '.join(color_patterns) or 'missing'} and depth is {', '.join(depth_patterns) or 'missing'}"
            + _format_unsupported_suffixes(directory)
        )
    return _index_by_stem(groups[color_patterns[0]]), _index_by_stem(groups[depth_patterns[0]])


def _is_depth_image(image: Array) -> bool:
    return image.ndim == 2 and image.itemsize > 1


def _index_by_stem(paths: Iterable[Path]) -> _FilesByKey:
    files: _FilesByKey = {}
    for path in paths:
        if files.setdefault(path.stem, path) != path:
            raise InputError(f"{files[path.stem]} and {path} have the same name, so their pair is ambiguous")
    return files


def _index_by_number(files: _FilesByKey) -> _FilesByKey:
    """Index files by the last number in their stem. Return nothing unless they differ in that number's value alone."""
    matches = [match for stem in files if (match := _NUMBERED_STEM.fullmatch(stem))]
    patterns = {(match["prefix"], match["postfix"]) for match in matches}
    if len(patterns) != 1 or len({match["number"].lstrip("0") for match in matches}) != len(files):
        return {}
    return {match["number"]: files[match.string] for match in matches}


def _check_all_matched(files: _FilesByKey, other_files: _FilesByKey, other_directory: Path) -> None:
    if unmatched := [path for key, path in files.items() if key not in other_files]:
        raise InputError(
            f"{unmatched[0]} has no image of the same name or number in {other_directory} ({len(unmatched)} unmatched)"
        )


def _pair_by_stamp(colors: _FilesByKey, depths: _FilesByKey) -> list[FilePair]:
    """Pair mutual nearest neighbors in time. Return nothing unless every key is a timestamp."""
    if any(parse_stamp(key) is None for key in (*colors, *depths)):
        return []
    color_stamps, color_paths = _sort_by_stamp(colors)
    depth_stamps, depth_paths = _sort_by_stamp(depths)
    nearest_depth = _find_nearest(depth_stamps, color_stamps)
    nearest_color = _find_nearest(color_stamps, depth_stamps)
    is_mutual = nearest_color[nearest_depth] == np.arange(len(colors))
    is_close = np.abs(depth_stamps[nearest_depth] - color_stamps) <= _MAX_STAMP_DIFFERENCE_S
    indices = np.flatnonzero(is_mutual & is_close)
    pairs = [FilePair(color_paths[index], depth_paths[nearest_depth[index]]) for index in indices]
    unmatched = {*color_paths, *depth_paths}.difference(*pairs)
    if pairs and unmatched:
        message = "%d files have no match within %g s and are skipped, such as %s"
        log.warning(message, len(unmatched), _MAX_STAMP_DIFFERENCE_S, min(unmatched))
    return pairs


def _sort_by_stamp(files: _FilesByKey) -> tuple[Array, tuple[Path, ...]]:
    stamps, paths = zip(*sorted((parse_stamp(key), path) for key, path in files.items()))
    return np.array(stamps), paths


def _find_nearest(sorted_values: Array, queries: Array) -> Array:
    return np.searchsorted((sorted_values[1:] + sorted_values[:-1]) / 2, queries)
