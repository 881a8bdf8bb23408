"""The arguments of `hcgnet train`."""

import argparse
import json
import shlex
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from hcgnet_ros.cli.options import (
    add_depth_unit_option,
    add_parameter_options,
    parse_positive_float,
    parse_positive_int,
    parse_settings,
    suppress_size_logs,
)
from hcgnet_ros.training.config import DataSources, TrainingConfig
from hcgnet_ros.training.job import TrainingOptions, run_training
from hcgnet_ros.training.objectives import PRESETS
from hcgnet_ros.utils.devices import select_device
from hcgnet_ros.utils.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options. A hyperparameter's destination is its field name in `TrainingConfig`."""
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        nargs="+",
        required=True,
        help="Directories with color/ and depth/, Middlebury scenes, or NYU's .mat file.",
    )
    add("--out", type=Path, required=True, help="The weights file to write. It must not exist.")
    add("--preset", choices=list(PRESETS), help="The training method. Default: that of --init, or sensor.")
    add(
        "--network",
        choices=("residual", "published"),
        help="For the benchmark and paper presets. Default: the preset's.",
    )
    add("--init", help="Initial weights: a shipped name or a path.")
    add("--architecture", nargs="+", default=[], metavar="NAME=VALUE", help="Such as hag=false or widths=[32,48].")
    add("--leave-out", nargs="+", default=[], metavar="NAME", help="Images of --data to use for validation only.")
    add("--validate", type=Path, nargs="+", default=[], metavar="DATA", help="Separate validation data.")
    scales = parser.add_mutually_exclusive_group()
    scales.add_argument("--scale", type=parse_positive_float, help="The scale factor to train for.")
    scales.add_argument(
        "--scales", type=parse_positive_float, nargs=2, metavar=("MIN", "MAX"), help="A range, for the sensor preset."
    )
    add("--disparity", action="store_true", help="Train on 8-bit disparity, as in the Middlebury benchmark.")
    add(
        "--generated",
        dest="synthetic_fraction",
        type=float,
        metavar="FRACTION",
        help="The fraction of synthetic scenes, from 0 to 1.",
    )
    add("--photos", type=Path, metavar="DIRECTORY", help="Textures for synthetic scenes. Default: --data's images.")
    add("--steps", type=parse_positive_int, help="The number of optimizer steps. Default: the preset's.")
    add(
        "--rate", dest="learning_rate", type=parse_positive_float, help="The peak learning rate. Default: the preset's."
    )
    add("--seed", type=int, help="The random seed. Default: 0.")
    add("--threads", type=parse_positive_int, help="The number of CPU threads. Default: all.")
    add("--float32", action="store_true", help="Train without mixed precision.")
    add("--compile", action="store_true", help="Compile the sensor loss. It needs a C++ compiler or Triton.")
    add_depth_unit_option(parser)
    add_parameter_options(parser, ("device",))


def run(arguments: argparse.Namespace) -> None:
    """Train as `arguments` specify."""
    config = {field.name: getattr(arguments, field.name) for field in fields(TrainingConfig) if field.name != "preset"}
    if arguments.scales or arguments.scale:
        config["scales"] = tuple(arguments.scales or [arguments.scale] * 2)
    options = TrainingOptions(
        sources=DataSources(
            arguments.data, arguments.validate, arguments.leave_out, arguments.photos, arguments.depth_unit
        ),
        output_path=arguments.out,
        preset=arguments.preset,
        network_name=arguments.network,
        init=arguments.init,
        config_overrides={name: value for name, value in config.items() if value is not None},
        architecture_overrides=_parse_architecture(arguments.architecture),
        device=select_device(parse_settings(arguments).device),
        thread_count=arguments.threads,
        float32=arguments.float32,
        compile=arguments.compile,
        command=shlex.join(["hcgnet", *arguments.argv]),
    )
    with suppress_size_logs():
        run_training(options)


def _parse_architecture(assignments: Sequence[str]) -> dict[str, Any]:
    try:
        return {name: json.loads(value.lower()) for name, value in (text.split("=") for text in assignments)}
    except ValueError:
        raise InputError(f"--architecture takes NAME=VALUE, such as hag=false, got {' '.join(assignments)}") from None
