"""The hyperparameters and the data of a training run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from zlib import crc32

import numpy as np

from hcgnet_ros.data.recording import RecordedFrame, prepare_recorded_frames
from hcgnet_ros.data.scene_sampler import Scene
from hcgnet_ros.io.calibration import read_scale_factor
from hcgnet_ros.io.datasets import open_dataset
from hcgnet_ros.io.images import read_color
from hcgnet_ros.io.pairing import list_images
from hcgnet_ros.parameters.declarations import SCALE_RANGE
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import RgbImage

_MAX_VALIDATION_FRAME_COUNT = 20


@dataclass(frozen=True)
class TrainingConfig:
    """Everything that determines a run's result, apart from its data and its network."""

    preset: str
    steps: int
    learning_rate: float  # The peak
    scales: tuple[float, float]  # The range of scale factors
    seed: int = 0
    synthetic_fraction: float = 0.0
    disparity: bool = False

    def __post_init__(self) -> None:
        minimum, maximum = SCALE_RANGE
        if not minimum <= self.scales[0] <= self.scales[1] <= maximum:
            raise InputError(
                f"--scale and --scales must be ascending, from {minimum:g} to {maximum:g}, got {self.scales}"
            )
        if not 0 <= self.synthetic_fraction <= 1:
            raise InputError(f"--generated must be from 0 to 1, got {self.synthetic_fraction:g}")
        if self.seed < 0:
            raise InputError(f"--seed must not be negative, got {self.seed}")


@dataclass(frozen=True)
class DataSources:
    """Where the training and validation data lies."""

    training_paths: Sequence[Path]
    validation_paths: Sequence[Path] = ()
    validation_names: Sequence[str] = ()  # Of images in `training_paths`
    texture_directory: Path | None = None
    depth_unit: float | None = None


@dataclass
class TrainingData:
    """The data of a run, in memory."""

    datasets: list[list[Scene]] = field(default_factory=list)
    recorded_frames: list[RecordedFrame] = field(default_factory=list)
    textures: list[RgbImage] = field(default_factory=list)  # For synthetic scenes
    validation_scenes: list[Scene] = field(default_factory=list)
    validation_frames: list[RecordedFrame] = field(default_factory=list)
    checksum: int = 0  # Of the training depth. Checkpoints store it, so its definition is fixed.


def read_recording_scale(path: Path) -> float | None:
    """Return the camera's scale factor, limited to SCALE_RANGE, if `path` is a recording without ground truth."""
    scale_factor = read_scale_factor(path)
    return scale_factor and min(max(scale_factor, SCALE_RANGE[0]), SCALE_RANGE[1])


def load_data(sources: DataSources, use_recordings: bool, split_recordings: bool) -> TrainingData:
    """Read all data.

    Args:
        sources: The paths.
        use_recordings: Derive targets from recordings. Otherwise their depth serves as ground truth.
        split_recordings: Validate on the last fifth of each recording, unless `sources` names validation data.
    """
    datasets = [open_dataset(path, for_training=True, unit=sources.depth_unit) for path in sources.training_paths]
    if unknown := set(sources.validation_names).difference(*datasets):
        raise InputError(f"--leave-out {min(unknown)} is not an image in --data")
    data = TrainingData()
    for path, readers in zip(sources.training_paths, datasets):
        scale_factor = read_recording_scale(path) if use_recordings else None
        validation_names = sources.validation_names
        if scale_factor and split_recordings and not validation_names and not sources.validation_paths:
            validation_names = list(readers)[len(readers) - min(len(readers) // 5, _MAX_VALIDATION_FRAME_COUNT) :]
        scenes = {name: read() for name, read in readers.items()}
        training = [scene for name, scene in scenes.items() if name not in validation_names]
        validation_indices = [index for index, name in enumerate(scenes) if name in validation_names]
        for color, depth in training:
            data.checksum = crc32(np.nan_to_num(depth[::8]).tobytes(), data.checksum)
            data.textures.append(color)
        if scale_factor:  # Validation frames contribute to no training target.
            data.recorded_frames += prepare_recorded_frames(training, scale_factor)
            data.validation_frames += prepare_recorded_frames(list(scenes.values()), scale_factor, validation_indices)
        else:
            data.datasets += [training] if training else []
            data.validation_scenes += [scene for name, scene in scenes.items() if name in validation_names]
    if not data.textures:
        raise InputError("--leave-out leaves nothing to train on")
    for path in sources.validation_paths:
        validation = [read() for read in open_dataset(path, for_training=True, unit=sources.depth_unit).values()]
        if use_recordings and (scale_factor := read_recording_scale(path)):
            data.validation_frames += prepare_recorded_frames(validation, scale_factor)
        else:
            data.validation_scenes += validation
    if sources.texture_directory:
        data.textures = [read_color(path) for path in list_images(sources.texture_directory).values()]
    return data
