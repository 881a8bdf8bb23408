"""The training objectives. Each defines its defaults, its learning rate schedule, its batches and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from numpy.random import Generator
from torch import Tensor, nn

from hcgnet_ros.data.bicubic_batches import BicubicBatch, PatchConfig, generate_bicubic_batches, prepare_scene
from hcgnet_ros.data.scene_sampler import SceneSampler
from hcgnet_ros.data.sensor_batches import SensorBatch, generate_sensor_batches
from hcgnet_ros.models.blocks import disable_autocast
from hcgnet_ros.models.paper.bicubic import get_resamplers
from hcgnet_ros.models.realtime.cells import build_layout
from hcgnet_ros.models.realtime.inputs import build_input_features, preprocess_inputs
from hcgnet_ros.parameters.declarations import SCALE_RANGE
from hcgnet_ros.training.config import TrainingConfig, TrainingData
from hcgnet_ros.training.sensor_loss import build_targets, compute_loss
from hcgnet_ros.utils.errors import InputError

_WARMUP_STEP_COUNT = 50
_DECAY_FRACTION = 0.7  # Of the steps
_PAPER_PATCH_COUNT = 200 * 15_000
_BENCHMARK_PATCH_SIZES = {2: 64, 4: 64, 8: 80, 16: 128}  # By scale factor
_BENCHMARK_BATCH_PIXEL_COUNT = 96_000


class Objective(nn.Module, ABC):
    """A network with its training method. Calling it with one of its batches returns the scalar loss."""

    network_names: ClassVar[tuple[str, ...]]  # The networks that it can train. The first is the default.
    default_scales: ClassVar[tuple[float, float]] = (4.0, 4.0)
    use_muon: ClassVar[bool] = True

    def __init__(self, network: Any, config: TrainingConfig, data: TrainingData) -> None:
        super().__init__()
        self.network = network
        self.config = config
        self._textures = data.textures

    @staticmethod
    @abstractmethod
    def get_defaults(scale_factor: float, disparity: bool, is_fine_tuning: bool) -> dict[str, Any]:
        """Return default values by the field names of `TrainingConfig`. Fine-tuning is `--init` with a recording."""

    @staticmethod
    @abstractmethod
    def get_required_architecture(config: TrainingConfig, network_name: str) -> dict[str, Any]:
        """Return the architecture fields that follow from `config`. Raise InputError if `config` is unsupported."""

    @staticmethod
    def get_learning_rate(config: TrainingConfig, step: int) -> float:
        """Return the learning rate of a schedule with a linear warmup, a plateau and a linear decay."""
        warmup = (step + 1) / _WARMUP_STEP_COUNT
        return config.learning_rate * min(warmup, 1, (1 - step / config.steps) / _DECAY_FRACTION)

    @abstractmethod
    def generate_batches(self, rng: Generator) -> Iterator[Any]:
        """Yield named tuples of CPU tensors endlessly. This runs in a DataLoader worker."""

    def compile_loss(self) -> None:
        """Compile the loss, if this objective supports that."""


class SensorObjective(Objective):
    """Trains the `realtime` network on simulated cameras and on recordings."""

    network_names = ("realtime",)
    default_scales = SCALE_RANGE

    def __init__(self, network: Any, config: TrainingConfig, data: TrainingData) -> None:
        super().__init__(network, config, data)
        self._data = data
        self._build_input_features = build_input_features
        self._compute_loss = compute_loss

    @staticmethod
    def get_defaults(scale_factor: float, disparity: bool, is_fine_tuning: bool) -> dict[str, Any]:  # noqa: D102
        if is_fine_tuning:
            return {"steps": 500, "learning_rate": 0.0002, "synthetic_fraction": 0.6}
        return {"steps": 40_000, "learning_rate": 0.005, "synthetic_fraction": 0.6}

    @staticmethod
    def get_required_architecture(config: TrainingConfig, network_name: str) -> dict[str, Any]:  # noqa: D102
        if config.disparity:
            raise InputError("--disparity applies to the benchmark and paper presets only")
        return {}

    def generate_batches(self, rng: Generator) -> Iterator[SensorBatch]:  # noqa: D102
        scenes = SceneSampler(rng, self._data.datasets, self._textures, self.config.synthetic_fraction)
        return generate_sensor_batches(rng, scenes, self.config.scales, self._data.recorded_frames)

    def compile_loss(self) -> None:
        """Compile the input features and the loss, whose shapes depend on the stride but not on the scale factor."""
        self._build_input_features = torch.compile(build_input_features, dynamic=False)
        self._compute_loss = torch.compile(compute_loss, dynamic=False)

    def forward(self, batch: SensorBatch) -> Tensor:
        """Return the loss. Only the learned layers use mixed precision."""
        planes = self.network.architecture.planes
        stride = batch.stride if planes else 1
        with disable_autocast(batch.depth):
            layout = build_layout(batch.ground_truth.shape[1:], batch.depth.shape[1:], batch.depth.device, stride)
            inputs = preprocess_inputs(batch.color, batch.depth, layout, stride, planes)
            # The features need no image at the depth's size, whose changing shape would force recompilation.
            unused = batch.depth.new_empty(0)
            features = self._build_input_features(inputs._replace(log_depth=unused, depth_pixel_rgb=unused), planes)
            targets = build_targets(batch, inputs)
        outputs = self.network.run_layers(*features)
        with disable_autocast(batch.depth):
            return self._compute_loss(outputs, inputs.window, inputs.color, targets)


class _BicubicObjective(Objective):
    """The base of the objectives whose input is the bicubic downsampling of the target, at one scale factor."""

    def __init__(self, network: Any, config: TrainingConfig, data: TrainingData) -> None:
        super().__init__(network, config, data)
        self._scenes = [prepare_scene(scene, config.disparity) for scenes in data.datasets for scene in scenes]

    @staticmethod
    def get_required_architecture(config: TrainingConfig, network_name: str) -> dict[str, Any]:
        if config.scales[0] != config.scales[1] or config.scales[0] % 1:
            raise InputError(f"the {config.preset} preset needs one integer --scale, got {config.scales}")
        exact_input = {"exact_input": not config.disparity} if network_name == "residual" else {}
        return {"scale": round(config.scales[0]), **exact_input}

    def generate_batches(self, rng: Generator) -> Iterator[BicubicBatch]:
        patch_config = self._get_patch_config(self.network.architecture.scale)
        return generate_bicubic_batches(rng, self._scenes, self._textures, patch_config)

    @abstractmethod
    def _get_patch_config(self, scale: int) -> PatchConfig: ...

    def _compute_error(self, batch: BicubicBatch) -> Tensor:
        scale = self.network.architecture.scale
        target = batch.target[:, None]
        with disable_autocast(target):
            resamplers = get_resamplers(target.shape[2] // scale, target.shape[3] // scale, scale, target.device)
            depth = resamplers.downsample(target)
        if self.config.disparity:
            depth = (depth * 255).round() / 255
        return self.network(batch.color.permute(0, 3, 1, 2).contiguous() / 255, depth) - target


class BenchmarkObjective(_BicubicObjective):
    """The training method of the shipped benchmark weights."""

    network_names = ("residual", "published")

    @staticmethod
    def get_defaults(scale_factor: float, disparity: bool, is_fine_tuning: bool) -> dict[str, Any]:  # noqa: D102
        return {"steps": 40_000, "learning_rate": 0.005, "synthetic_fraction": 0.3 if disparity else 0.0}

    def _get_patch_config(self, scale: int) -> PatchConfig:
        return PatchConfig(
            patch_size=_BENCHMARK_PATCH_SIZES[scale],
            batch_size=round(_BENCHMARK_BATCH_PIXEL_COUNT / _BENCHMARK_PATCH_SIZES[scale] ** 2),
            candidate_count=2 if self.config.disparity else 4,
            paper_augmentation=False,
            disparity=self.config.disparity,
            synthetic_fraction=self.config.synthetic_fraction,
        )

    def forward(self, batch: BicubicBatch) -> Tensor:
        """Return a blend of the mean absolute error and the RMSE, in percent to suit the gradient clipping."""
        error = self._compute_error(batch)
        rmse = (error.square().mean((1, 2, 3)) + 1e-8).sqrt().mean()
        return 100 * torch.lerp(error.abs().mean(), rmse / 2, 0.1 if self.config.disparity else 0.5)


class PaperObjective(_BicubicObjective):
    """The training method of the HCGNet paper."""

    network_names = ("published", "residual")
    use_muon = False

    @staticmethod
    def get_defaults(scale_factor: float, disparity: bool, is_fine_tuning: bool) -> dict[str, Any]:  # noqa: D102
        return {"steps": _PAPER_PATCH_COUNT // _get_paper_batch_size(scale_factor), "learning_rate": 1e-4}

    @staticmethod
    def get_learning_rate(config: TrainingConfig, step: int) -> float:
        """Return the learning rate, which falls by a factor of 10 at epochs 100 and 150 of 200."""
        fraction = step / config.steps
        return config.learning_rate * 0.1 ** ((fraction >= 0.5) + (fraction >= 0.75))

    def _get_patch_config(self, scale: int) -> PatchConfig:
        return PatchConfig(
            patch_size=16 * scale,
            batch_size=_get_paper_batch_size(scale),
            candidate_count=1,
            paper_augmentation=True,
            disparity=self.config.disparity,
            synthetic_fraction=self.config.synthetic_fraction,
        )

    def forward(self, batch: BicubicBatch) -> Tensor:
        """Return the mean absolute error."""
        return self._compute_error(batch).abs().mean()


def _get_paper_batch_size(scale_factor: float) -> int:
    return 4 if scale_factor == 16 else 8


PRESETS: dict[str, type[Objective]] = {
    "sensor": SensorObjective,
    "benchmark": BenchmarkObjective,
    "paper": PaperObjective,
}
