"""The training loop, in one process or under `torchrun`."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from tqdm import trange
from tqdm.contrib.logging import logging_redirect_tqdm

from hcgnet_ros.models.weights import Weights
from hcgnet_ros.training.checkpoint import Checkpoint, Progress, get_checkpoint_path, save_checkpoint
from hcgnet_ros.training.objectives import Objective
from hcgnet_ros.training.optimizer import Optimizer
from hcgnet_ros.training.validation import Validation
from hcgnet_ros.utils.errors import InputError

log = logging.getLogger(__name__)
_CHECKPOINT_INTERVAL_S = 60
_LOSS_POINT_COUNT = 100
_VALIDATION_COUNT = 5
_MAX_WORKER_COUNT = 14


class DistributedContext(NamedTuple):
    """A process in the group that trains together. Only rank 0 validates, reports and writes."""

    device: torch.device
    rank: int = 0
    world_size: int = 1


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Join the process group, if `torchrun` started several processes."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield DistributedContext(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


class _PerWorkerDataset(IterableDataset[Any]):
    """An objective's batches, with a different random seed in each DataLoader worker."""

    def __init__(self, objective: Objective, seed: Sequence[int]) -> None:
        self._objective = objective
        self._seed = seed

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        return self._objective.generate_batches(np.random.default_rng([*self._seed, worker.id if worker else 0]))


def load_batches(objective: Objective, first_step: int, context: DistributedContext) -> Iterator[Any]:
    """Yield batches on the training device, which worker processes generate."""
    is_cuda = context.device.type == "cuda"
    spare_core_count = len(os.sched_getaffinity(0)) // context.world_size - 1
    loader = DataLoader(
        _PerWorkerDataset(objective, [objective.config.seed, first_step, context.rank]),
        batch_size=None,
        num_workers=min(max(spare_core_count, 1), _MAX_WORKER_COUNT) if is_cuda else 1,
        prefetch_factor=8,
        pin_memory=is_cuda,
        # Forked workers share the data's memory. Python 3.14's default, forkserver, would pickle a copy for each.
        multiprocessing_context="fork",
    )
    for batch in loader:
        yield batch._make(
            item.to(context.device, non_blocking=True) if torch.is_tensor(item) else item for item in batch
        )


class Trainer:
    """Trains the network that `objective` and `weights` share. The checkpoint and the plot go beside `output_path`."""

    def __init__(
        self,
        objective: Objective,
        weights: Weights,
        validation: Validation | None,
        output_path: Path,
        data_checksum: int,
        context: DistributedContext,
    ) -> None:
        self._objective = objective.train().to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._config = objective.config
        self._weights = weights
        self._validation = validation
        self._output_path = output_path
        self._checkpoint_path = get_checkpoint_path(output_path)
        self._data_checksum = data_checksum
        self._context = context
        self._optimizer = Optimizer(weights.network, objective.use_muon)
        self._progress = Progress()

    def resume(self, checkpoint: Checkpoint) -> None:
        """Restore the network, the optimizer and the step."""
        if checkpoint.data_checksum not in (None, self._data_checksum):
            raise InputError(
                f"{self._checkpoint_path} belongs to a run on other --data; use that or choose another --out"
            )
        try:
            self._weights.network.load_state_dict(checkpoint.network_state)
            self._optimizer.load_state_dict(checkpoint.optimizer_state)
        except (KeyError, RuntimeError) as error:
            architecture = self._weights.descriptor.description
            raise InputError(f"{self._checkpoint_path} does not hold {architecture}; choose another --out") from error
        self._progress = checkpoint.progress

    def train(self, mixed_precision: bool) -> None:
        """Run the remaining steps."""
        progress = self._progress
        step_count = self._config.steps
        is_main_process = self._context.rank == 0
        compute_loss = self._wrap_ddp()
        batches = load_batches(self._objective, progress.step, self._context)
        if not find_spec("matplotlib"):
            log.warning("The loss will not be plotted, because matplotlib is not installed")
        if progress.step == 0:
            self._validate()
        progress_bar = trange(
            progress.step,
            step_count,
            initial=progress.step,
            total=step_count,
            unit="step",
            mininterval=2,
            disable=not is_main_process,
        )
        losses = []
        save_time = time.monotonic()
        for step in progress_bar:
            batch = next(batches)
            with torch.autocast(self._context.device.type, torch.bfloat16, enabled=mixed_precision):
                loss = compute_loss(batch)  # Unlike float16, bfloat16 needs no loss scaling.
            self._optimizer.step(loss, self._objective.get_learning_rate(self._config, step))
            progress.step = step + 1
            losses.append(loss.detach())  # Reading the value would synchronize with the device.
            if self._ends_interval(_LOSS_POINT_COUNT):
                self._optimizer.check_finite()
                progress.losses.append((progress.step, torch.stack(losses).mean().item()))
                progress_bar.set_postfix(loss=f"{progress.losses[-1][1]:.4f}", refresh=False)
                losses.clear()
            if self._ends_interval(_VALIDATION_COUNT):
                self._validate()
            if is_main_process and (
                time.monotonic() - save_time > _CHECKPOINT_INTERVAL_S or progress.step == step_count
            ):
                self._save()
                save_time = time.monotonic()

    def _wrap_ddp(self) -> nn.Module:
        if self._context.world_size == 1:
            return self._objective
        steps = [0] * self._context.world_size
        distributed.all_gather_object(steps, self._progress.step)
        if len(set(steps)) > 1:
            raise InputError(
                f"the processes start at steps {steps}; every machine needs the same {self._checkpoint_path}"
            )
        return nn.parallel.DistributedDataParallel(self._objective)

    def _ends_interval(self, interval_count: int) -> bool:
        """Return whether the last step ended one of `interval_count` equal intervals of the run."""
        step = self._progress.step
        return step * interval_count // self._config.steps > (step - 1) * interval_count // self._config.steps

    def _validate(self) -> None:
        if not self._validation or self._context.rank != 0:
            return
        self._objective.eval()
        with torch.no_grad(), logging_redirect_tqdm():
            value = self._validation.evaluate({self._output_path: self._weights})
            log.info("Step %d: validation %s: %.4g", self._progress.step, self._validation.title, value)
        self._progress.validations.append((self._progress.step, value))
        self._objective.train()

    def _save(self) -> None:
        self._optimizer.check_finite()
        checkpoint = Checkpoint(
            config=self._config,
            network_state=self._weights.network.state_dict(),
            optimizer_state=self._optimizer.state_dict(),
            progress=self._progress,
            data_checksum=self._data_checksum,
        )
        save_checkpoint(self._checkpoint_path, checkpoint)
        if find_spec("matplotlib"):
            curves = {"Loss": self._progress.losses}
            if self._validation:
                curves[f"Validation {self._validation.title}"] = self._progress.validations
            _plot_curves(self._output_path.with_name(self._output_path.name + ".loss.png"), curves, self._config.steps)


def _plot_curves(path: Path, curves: Mapping[str, Sequence[tuple[int, float]]], step_count: int) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.2, 3 * len(curves)), dpi=100, constrained_layout=True)
    for index, (title, points) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(len(curves), 1, index, title=title, xlabel="Step", xlim=(0, step_count))
        axes.plot(*zip(*points))
        axes.grid()
    figure.savefig(path, dpi=100)
