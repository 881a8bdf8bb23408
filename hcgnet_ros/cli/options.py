"""Argument types, options and table output that several subcommands share."""

import argparse
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hcgnet_ros.parameters.declarations import PARAMETERS, Settings, parse_parameter
from hcgnet_ros.parameters.presets import list_presets
from hcgnet_ros.utils.memory import MAX_PIXEL_COUNT, SIZE_LIMIT_MESSAGE


def parse_positive_float(text: str) -> float:
    """Parse a finite number greater than 0."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number greater than 0, got {text}")
    return value


def parse_positive_int(text: str) -> int:
    """Parse an integer greater than 0."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be an integer greater than 0, got {text}")
    return int(text)


def parse_size(text: str) -> tuple[int, int]:
    """Parse WIDTHxHEIGHT."""
    if not (match := re.fullmatch(r"([1-9]\d+)x([1-9]\d+)", text)):
        raise argparse.ArgumentTypeError(f"must be WIDTHxHEIGHT, such as 640x480, got {text}")
    if int(match[1]) * int(match[2]) > MAX_PIXEL_COUNT:
        raise argparse.ArgumentTypeError(SIZE_LIMIT_MESSAGE)
    return int(match[1]), int(match[2])


def _parse_depth_unit(text: str) -> float:
    try:
        return parse_positive_float(str(parse_parameter("depth_unit", text)))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def add_depth_unit_option(parser: argparse.ArgumentParser) -> None:
    """Add --depth-unit for image files."""
    parser.add_argument(
        "--depth-unit",
        type=_parse_depth_unit,
        metavar="UNIT",
        help="Unit of the depth files: mm, cm, m, or meters per value, such as 1/5000 for TUM RGB-D. "
        "Default: mm for integers, m for floats.",
    )


def add_parameter_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Add an option for each of the named node parameters."""
    for name in names:
        parameter = PARAMETERS[name]
        default = "" if parameter.default in ((), "") else f" Default: {parameter.default}."
        description = (parameter.description + default).replace("%", "%%")
        parser.add_argument(f"--{name.replace('_', '-')}", dest=f"setting_{name}", metavar="X", help=description)


def parse_parameter_values(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the node parameters that were set on the command line."""
    texts = {name: getattr(arguments, f"setting_{name}", None) for name in PARAMETERS}
    return {name: parse_parameter(name, text) for name, text in texts.items() if text is not None}


def parse_settings(arguments: argparse.Namespace, defaults: Mapping[str, Any] | None = None) -> Settings:
    """Return the node's default settings, overridden by `defaults` and then by the command line."""
    return Settings().replace_values({**(defaults or {}), **parse_parameter_values(arguments)})


def add_camera_options(parser: argparse.ArgumentParser, *overrides: str, default: str | None = "azure_kinect") -> None:
    """Add --camera, and an option for each preset field in `overrides`."""
    description = f"The camera driver's preset. Default: {default or 'detected from the topics of the bag'}."
    parser.add_argument("--camera", choices=list_presets(), default=default, help=description)
    for name in overrides:
        description = f"Overrides the preset's {name.replace('_', ' ')}."
        parser.add_argument(f"--{name.replace('_', '-')}", dest=f"preset_{name}", metavar="NAME", help=description)


def get_preset_overrides(arguments: argparse.Namespace) -> dict[str, str]:
    """Return the topic names and frame ids that were set on the command line."""
    options = vars(arguments).items()
    return {name.removeprefix("preset_"): value for name, value in options if name.startswith("preset_") and value}


@contextmanager
def suppress_size_logs() -> Iterator[None]:
    """Suppress the log line for each new image size, in commands that process many sizes."""
    logger = logging.getLogger("hcgnet_ros.pipeline.frame_geometry")
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(logging.NOTSET)


def print_rows(rows: Sequence[Mapping[str, Any]], as_json: bool, decimals: int = 2) -> None:
    """Print rows with the same keys as a table or as JSON. NaN is printed as "-" or null."""
    rows = [{key: None if value != value else value for key, value in row.items()} for row in rows]
    if as_json:
        print(json.dumps(rows, indent=1))
        return

    def format_cell(value: object) -> str:
        return f"{value:.{decimals}f}" if isinstance(value, float) else "-" if value is None else str(value)

    lines = [list(rows[0]), *([format_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths)))
