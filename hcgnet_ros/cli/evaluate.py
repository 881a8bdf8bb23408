"""`hcgnet eval`."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hcgnet_ros.cli.options import (
    add_depth_unit_option,
    add_parameter_options,
    parse_positive_float,
    parse_settings,
    print_rows,
    suppress_size_logs,
)
from hcgnet_ros.evaluation.baselines import BASELINES, apply_bilateral_filter, upsample_nearest
from hcgnet_ros.evaluation.camera_protocol import evaluate_camera_protocol, find_case_files, open_sample_groups
from hcgnet_ros.evaluation.metrics import UpsampleFunction
from hcgnet_ros.evaluation.paper_protocol import DATASET_PROTOCOLS, detect_dataset_protocol, evaluate_paper_dataset
from hcgnet_ros.evaluation.sensor_protocol import evaluate_sensor_protocol
from hcgnet_ros.io.datasets import open_dataset, open_gray_level_dataset
from hcgnet_ros.pipeline.api import Upsampler
from hcgnet_ros.utils.errors import InputError

_SENSOR_SCALES = (1.2, 1.9, 2.9, 4.0, 8.0, 16.0)
_OPTION_PROTOCOLS = {"rules": ["paper"], "pictures": ["paper"], "focal": ["camera"], "scale": ["sensor", "paper"]}
Rows = Iterator[dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add(
        "data", type=Path, help="Case directories, a directory with color/ and depth/, Middlebury scenes or NYU's .mat."
    )
    add(
        "--protocol",
        choices=["sensor", "camera", "paper"],
        help="Selects the input and the metrics. Default: camera for data with case.json or truth/, otherwise sensor.",
    )
    add(
        "--scale",
        type=parse_positive_float,
        nargs="+",
        help="Scale factors. Default: six from 1.2 to 16 for sensor, and those of the weights for paper.",
    )
    add(
        "--rules", choices=list(DATASET_PROTOCOLS), help="The data set's scoring rules in the paper. Default: detected."
    )
    add("--pictures", type=Path, help="A new directory for error maps under the paper protocol.")
    add(
        "--focal",
        type=parse_positive_float,
        help="Focal length in pixels, for normals. Default: from case.json or color.yaml, or 0.8 of the width.",
    )
    add("--json", action="store_true", help="Print JSON instead of a table.")
    add_depth_unit_option(parser)
    add_parameter_options(parser, ("weights", "device", "min_confidence", "fill_reach"))


def run(arguments: argparse.Namespace) -> None:
    """Print the metrics of the selected protocol."""
    has_camera_depth = bool(find_case_files(arguments.data)) or (arguments.data / "truth").is_dir()
    protocol = arguments.protocol or ("camera" if has_camera_depth else "sensor")
    for option, protocols in _OPTION_PROTOCOLS.items():
        if getattr(arguments, option) and protocol not in protocols:
            raise InputError(f"--{option} requires --protocol {' or '.join(protocols)}, not {protocol}")
    evaluate = {"sensor": _evaluate_sensor, "camera": _evaluate_camera, "paper": _evaluate_paper}[protocol]
    with suppress_size_logs():
        print_rows(list(evaluate(arguments)), arguments.json, decimals=3 if protocol == "paper" else 2)


def _create_upsampler(arguments: argparse.Namespace) -> UpsampleFunction:
    settings = parse_settings(arguments)
    return Upsampler(settings.weights, 0, settings.device, settings.min_confidence, fill_reach=settings.fill_reach)


def _evaluate_sensor(arguments: argparse.Namespace) -> Rows:
    readers = open_dataset(arguments.data, False, arguments.depth_unit)
    methods = {**BASELINES, "hcgnet": _create_upsampler(arguments)}
    for scale in arguments.scale or _SENSOR_SCALES:
        scenes = (read() for read in tqdm(readers.values(), f"x{scale:g}", unit="scene", leave=False))
        for method, metrics in evaluate_sensor_protocol(methods, scenes, scale).items():
            yield {"scale": scale, "method": method, **metrics}


def _evaluate_camera(arguments: argparse.Namespace) -> Rows:
    groups = open_sample_groups(arguments.data, arguments.depth_unit, arguments.focal)
    methods = {"input": upsample_nearest, "bilateral": apply_bilateral_filter, "hcgnet": _create_upsampler(arguments)}
    for group, samples in groups.items():
        for method, metrics in evaluate_camera_protocol(methods, tqdm(samples, group, leave=False)).items():
            yield {"camera": group, "method": method, **metrics}


def _evaluate_paper(arguments: argparse.Namespace) -> Rows:
    if arguments.pictures and arguments.pictures.exists() and any(arguments.pictures.iterdir()):
        raise InputError(f"--pictures {arguments.pictures} is not empty; specify a new directory")
    protocol = DATASET_PROTOCOLS[arguments.rules] if arguments.rules else detect_dataset_protocol(arguments.data)
    if protocol.is_8_bit:
        readers = open_gray_level_dataset(arguments.data)
    else:
        readers = open_dataset(arguments.data, False, arguments.depth_unit)
    settings = parse_settings(arguments, {"weights": protocol.weights})
    return evaluate_paper_dataset(readers, protocol, settings, arguments.scale, arguments.pictures)
