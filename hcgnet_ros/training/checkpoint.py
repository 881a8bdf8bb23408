"""Checkpoints, from which an interrupted run resumes. docs/training.md specifies the format."""

import io
import pickle
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from hcgnet_ros.io.filesystem import write_atomically
from hcgnet_ros.training.config import TrainingConfig
from hcgnet_ros.utils.errors import InputError

CHECKPOINT_VERSION = 3
_STORED_CONFIG_KEYS = {"learning_rate": "rate", "synthetic_fraction": "generated"}
_VERSION_1_CONFIG = {"preset": "sensor", "generated": 0.6}


@dataclass
class Progress:
    """The number of completed steps, and the curves as pairs of a step and a value."""

    step: int = 0
    losses: list[tuple[int, float]] = field(default_factory=list)
    validations: list[tuple[int, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint file."""

    config: TrainingConfig
    network_state: dict[str, Any]
    optimizer_state: dict[str, Any]
    progress: Progress
    data_checksum: int | None  # None up to version 2
    version: int = CHECKPOINT_VERSION


def get_checkpoint_path(output_path: Path) -> Path:
    """Return the path of the checkpoint of the run that writes `output_path`."""
    return output_path.with_name(output_path.name + ".checkpoint")


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` atomically."""
    state = {
        "version": CHECKPOINT_VERSION,
        "run": {_STORED_CONFIG_KEYS.get(name, name): value for name, value in asdict(checkpoint.config).items()},
        "network": checkpoint.network_state,
        "optimiser": checkpoint.optimizer_state,
        "data": checkpoint.data_checksum,
        **asdict(checkpoint.progress),
    }
    buffer = io.BytesIO()
    torch.save(state, buffer)  # When torch writes the file, its error does not say that the disk is full.
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def load_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint of any version up to CHECKPOINT_VERSION, without executing code from it."""
    field_names = {key: name for name, key in _STORED_CONFIG_KEYS.items()}
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        if (version := state["version"]) > CHECKPOINT_VERSION:
            raise InputError(
                f"{path} has version {version}, which is newer than {CHECKPOINT_VERSION}; upgrade hcgnet_ros"
            )
        run = _VERSION_1_CONFIG | state["run"] if version == 1 else state["run"]
        return Checkpoint(
            config=TrainingConfig(**{field_names.get(key, key): value for key, value in run.items()}),
            network_state=state["network"],
            optimizer_state=state["optimiser"],
            progress=Progress(state["step"], state.get("losses", []), state.get("validations", [])),
            data_checksum=state.get("data"),
            version=version,
        )
    except (pickle.UnpicklingError, EOFError, LookupError, OSError, RuntimeError, TypeError) as error:
        raise InputError(f"{path} is truncated or is not a checkpoint; delete it or choose another --out") from error
