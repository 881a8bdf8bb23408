"""One run of `hcgnet train`: resolves the configuration and the network, trains, and writes the weights."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cv2
import torch
from torch import Tensor

from hcgnet_ros.io.filesystem import check_disk_space
from hcgnet_ros.models.registry import Descriptor, build_network, upgrade_v1_description
from hcgnet_ros.models.weights import Weights, load_weights, save_weights, select_weights
from hcgnet_ros.training.checkpoint import Checkpoint, get_checkpoint_path, load_checkpoint
from hcgnet_ros.training.config import DataSources, TrainingConfig, load_data, read_recording_scale
from hcgnet_ros.training.objectives import PRESETS
from hcgnet_ros.training.trainer import Trainer, init_distributed
from hcgnet_ros.training.validation import Validation, WeightsByPath, create_validations
from hcgnet_ros.utils.devices import supports_bfloat16
from hcgnet_ros.utils.errors import InputError

log = logging.getLogger(__name__)
_MIN_FREE_BYTES = 20_000_000  # For a checkpoint and the weights of the default network


@dataclass(frozen=True)
class TrainingOptions:
    """What the user specified. None selects a default."""

    sources: DataSources
    output_path: Path
    preset: str | None
    network_name: str | None
    init: str | None  # The name or path of the initial weights
    config_overrides: Mapping[str, Any]  # By the field names of `TrainingConfig`
    architecture_overrides: Mapping[str, Any]
    device: torch.device
    thread_count: int | None
    float32: bool
    compile: bool
    command: str  # For the weights' metadata


def run_training(options: TrainingOptions) -> None:
    """Train and write `options.output_path`, resuming from its checkpoint if that exists."""
    output_path = options.output_path
    if output_path.exists():
        raise InputError(f"{output_path} exists; --out must be a new file")
    check_disk_space(output_path, _MIN_FREE_BYTES)
    if options.thread_count:
        torch.set_num_threads(options.thread_count)
        cv2.setNumThreads(options.thread_count)
    torch.set_flush_denormal(True)  # A saturated softmax has denormal gradients, which are very slow on a CPU.

    checkpoint_path = get_checkpoint_path(output_path)
    checkpoint = load_checkpoint(checkpoint_path) if checkpoint_path.exists() else None
    initial_weights = load_weights(options.init) if options.init else {}
    preset, network_name = _select_preset_and_network(options, initial_weights)
    config = _resolve_config(options, preset, initial_weights)
    if checkpoint:
        _check_same_run(checkpoint_path, asdict(checkpoint.config), asdict(config))
    torch.manual_seed(config.seed)
    weights = _create_weights(options, config, network_name, initial_weights, checkpoint)

    with init_distributed(options.device) as context:
        is_fine_tuning = preset == "sensor" and bool(initial_weights)
        data = load_data(options.sources, use_recordings=preset == "sensor", split_recordings=is_fine_tuning)
        objective = PRESETS[preset](weights.network, config, data)
        if options.compile:
            objective.compile_loss()
        validations = create_validations(config, data, context.device)
        trainer = Trainer(objective, weights, next(iter(validations), None), output_path, data.checksum, context)
        del data  # An objective may hold preprocessed copies.
        if checkpoint:
            trainer.resume(checkpoint)
        trainer.train(mixed_precision=not options.float32 and supports_bfloat16(context.device))
        if context.rank == 0:
            save_weights(output_path, weights)
            checkpoint_path.unlink(missing_ok=True)
            print(f"Wrote {output_path}")
            if is_fine_tuning:
                _report_gain(validations, str(options.init), initial_weights, load_weights(output_path))


def _select_preset_and_network(options: TrainingOptions, initial_weights: WeightsByPath) -> tuple[str, str]:
    """Select the network by --network, else by --init, else by the preset."""
    initial_name = next((weights.descriptor.name for weights in initial_weights.values()), None)
    initial_preset = (name for name, objective in PRESETS.items() if objective.network_names[0] == initial_name)
    preset = options.preset or next(initial_preset, "sensor")
    supported_names = PRESETS[preset].network_names
    if options.network_name not in (None, *supported_names):
        raise InputError(
            f"the {preset} preset trains {' or '.join(supported_names)}, not --network {options.network_name}"
        )
    name = options.network_name or initial_name or supported_names[0]
    if name not in supported_names or initial_name not in (None, name):
        raise InputError(f"--init holds the {initial_name} network, which this run does not train")
    return preset, name


def _resolve_config(options: TrainingOptions, preset: str, initial_weights: WeightsByPath) -> TrainingConfig:
    objective_class = PRESETS[preset]
    overrides = options.config_overrides
    recording_scale = None
    scales = objective_class.default_scales
    if initial_weights and preset != "sensor":
        scales = next(iter(initial_weights.values())).scales
    elif initial_weights:
        recording_scale = next(filter(None, map(read_recording_scale, options.sources.training_paths)), None)
        scales = (recording_scale, recording_scale) if recording_scale else scales
    scales = overrides.get("scales", scales)
    defaults = objective_class.get_defaults(scales[0], overrides.get("disparity", False), bool(recording_scale))
    return TrainingConfig(preset, **{**defaults, **overrides, "scales": scales})


def _check_same_run(checkpoint_path: Path, stored: Mapping[str, Any], requested: Mapping[str, Any]) -> None:
    differences = [
        f"{name} {stored.get(name)}, not {value}" for name, value in requested.items() if stored.get(name) != value
    ]
    if differences:
        raise InputError(
            f"{checkpoint_path} belongs to a run with {'; '.join(differences)}. "
            "Repeat its command or choose another --out"
        )


def _create_weights(
    options: TrainingOptions,
    config: TrainingConfig,
    network_name: str,
    initial_weights: WeightsByPath,
    checkpoint: Checkpoint | None,
) -> Weights:
    """Build the network. A new run initializes it from --init. Checkpoints before version 3 have no planes."""
    description: Mapping[str, Any] = {"network": network_name}
    commands = [options.command]
    initial = (
        initial_weights[select_weights(math.sqrt(math.prod(config.scales)), initial_weights)]
        if initial_weights
        else None
    )
    if initial:
        description = initial.descriptor.description
        commands.insert(0, initial.training_command)
    required = PRESETS[config.preset].get_required_architecture(config, network_name)
    if "scale" in required and options.architecture_overrides.get("scale", required["scale"]) != required["scale"]:
        raise InputError("set the scale factor with --scale, not with --architecture")
    description = {**description, **required, **options.architecture_overrides}
    network = build_network(
        upgrade_v1_description(description) if checkpoint and checkpoint.version < 3 else description
    )
    weights = Weights(network, config.scales, " && ".join(filter(None, commands)))
    if initial and not checkpoint:
        try:
            network.load_state_dict(_adapt_initial_state(initial.descriptor, weights.descriptor))
        except RuntimeError as error:
            raise InputError(f"--init holds {initial.network.architecture}, not {network.architecture}") from error
    return weights


def _adapt_initial_state(initial: Descriptor, target: Descriptor) -> Mapping[str, Tensor]:
    """Return the state of `initial`. If a realtime network gains planes, its new inputs get weights of zero."""
    initial_state = initial.network.state_dict()
    if not target.description.get("planes") or initial.description["planes"]:
        return initial_state
    state = target.network.state_dict()
    state["trunk.embed_depth.weight"].zero_()
    for name in state.keys() & initial_state.keys():
        state[name][tuple(map(slice, initial_state[name].shape))] = initial_state[name]
    return state


def _report_gain(validations: Sequence[Validation], init: str, initial: WeightsByPath, trained: WeightsByPath) -> None:
    for title, evaluate in validations:
        before = evaluate(initial)
        after = evaluate(trained)
        print(f"Validation {title}: {after:.4g} with the new weights, {before:.4g} with {init}")
        if after > before:
            log.warning("The new weights are WORSE than the initial ones in validation %s; keep %s", title, init)
