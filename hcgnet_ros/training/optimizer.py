"""Adam, optionally with Muon for the convolution kernels. In equal steps, the pair reaches a lower loss."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from hcgnet_ros.utils.errors import InputError

_ADAM_RATE_FACTOR = 0.2  # Relative to Muon's learning rate
_BETAS = (0.9, 0.99)


def _view_as_matrix(kernel: Tensor) -> Tensor:
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)


class _Muon(torch.optim.Optimizer):
    """Orthogonalized momentum (Jordan et al., 2024). torch's own requires bfloat16, which most CPUs emulate."""

    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            by_shape[matrix.shape].append(matrix)
        for (rows, columns), matrices in by_shape.items():  # Batches need fewer kernel launches.
            updates = torch.stack([self._update_momentum(matrix, group["momentum"]) for matrix in matrices])
            if rows <= columns:
                updates = _orthogonalize(updates)
            else:
                updates = _orthogonalize(updates.mT).mT * (rows / columns) ** 0.5
            for matrix, update in zip(matrices, updates):
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])

    def _update_momentum(self, matrix: Any, decay: float) -> Tensor:
        """Add the gradient of `matrix` to its momentum, and return the Nesterov update."""
        state = self.state[matrix]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix)
        return torch.lerp(matrix.grad, state["momentum_buffer"].lerp_(matrix.grad, 1 - decay), decay)


def _orthogonalize(wide: Tensor) -> Tensor:
    """Bring the singular values of a batch of wide matrices near 1, with five Newton-Schulz iterations."""
    wide = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = torch.bmm(wide, wide.mT)
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return wide


class Optimizer:
    """Updates all parameters of a channels-last network: with Adam, or with Muon, AdamW and gradient clipping."""

    def __init__(self, network: nn.Module, use_muon: bool) -> None:
        self._network = network
        self._gradient_norm_sum = torch.zeros(())
        self._max_gradient_norm = 1.0 if use_muon else torch.inf
        self._kernels: list[Tensor] = []
        others: list[Tensor] = []
        for parameter in network.parameters():
            (self._kernels if use_muon and parameter.ndim == 4 and len(parameter) > 1 else others).append(parameter)
        self._matrices = [_view_as_matrix(kernel.detach()) for kernel in self._kernels]  # They share the memory.
        # By their key in checkpoints, each with its factor on the learning rate
        self._optimizers: dict[str, tuple[torch.optim.Optimizer, float]]
        if use_muon:
            muon = _Muon(self._matrices, {"lr": 0, "momentum": 0.95, "weight_decay": 0.02})
            adam = torch.optim.AdamW(others, betas=_BETAS, weight_decay=0.01, foreach=True)
            self._optimizers = {"muon": (muon, 1), "adam": (adam, _ADAM_RATE_FACTOR)}
        else:
            self._optimizers = {"adam": (torch.optim.Adam(others, betas=_BETAS), 1)}

    def step(self, loss: Tensor, learning_rate: float) -> None:
        """Backpropagate `loss` and update the parameters."""
        self._network.zero_grad()
        torch.autograd.backward(loss)
        norm = nn.utils.clip_grad_norm_(self._network.parameters(), self._max_gradient_norm, foreach=True)
        self._gradient_norm_sum = self._gradient_norm_sum + norm
        for matrix, kernel in zip(self._matrices, self._kernels):
            assert kernel.grad is not None
            matrix.grad = _view_as_matrix(kernel.grad)
        for optimizer, factor in self._optimizers.values():
            optimizer.param_groups[0]["lr"] = learning_rate * factor
            optimizer.step()

    def check_finite(self) -> None:
        """Raise InputError if any gradient so far was not finite. This synchronizes with the device."""
        if not self._gradient_norm_sum.isfinite():
            raise InputError("training diverged: a gradient is not finite. Try a lower --rate, or --float32")

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each optimizer."""
        return {name: optimizer.state_dict() for name, (optimizer, _) in self._optimizers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the moments but not the hyperparameters, whose keys differ between torch versions."""
        for name, (optimizer, _) in self._optimizers.items():
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state[name]["state"]})
