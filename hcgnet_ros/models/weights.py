"""Weights files: safetensors, with the architecture in the metadata. docs/model.md specifies the format."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from hcgnet_ros.io.filesystem import write_atomically
from hcgnet_ros.models.paper.convert_checkpoint import read_published_checkpoint
from hcgnet_ros.models.registry import Descriptor, Network, build_network, create_descriptor, upgrade_v1_description
from hcgnet_ros.utils.errors import InputError

FORMAT_VERSION = 2
TORCH_SUFFIXES = (".pth", ".pt")
_WEIGHTS_DIRECTORY = Path(__file__).parent.parent / "weights"
# Each name has one file, NAME.safetensors, or one for each range of scale factors, NAME-*.safetensors.
_SHIPPED_NAMES = ("sensor", "benchmark", "benchmark_middlebury")


@dataclass(frozen=True)
class Weights:
    """The contents of a weights file."""

    network: Network
    scales: tuple[float, float]  # The range of scale factors in training
    training_command: str

    @cached_property
    def descriptor(self) -> Descriptor:
        """The interface to `network`."""
        return create_descriptor(self.network)


def find_weights(name_or_path: str | Path) -> list[Path]:
    """Return the files of a shipped name, in order of scale factor, or the one file at a path."""
    if isinstance(name_or_path, str) and name_or_path in _SHIPPED_NAMES:
        paths = _WEIGHTS_DIRECTORY.glob(f"{name_or_path}[-.]*safetensors")
        if shipped := sorted(paths, key=lambda path: (len(path.name), path.name)):
            return shipped
        raise InputError(f"weights '{name_or_path}' has no file in {_WEIGHTS_DIRECTORY}; reinstall hcgnet_ros")
    path = Path(name_or_path).expanduser()
    if not path.is_file():
        raise InputError(f"weights '{name_or_path}' is neither a file nor a shipped name ({', '.join(_SHIPPED_NAMES)})")
    return [path]


def select_weights(scale: float, weights_by_path: Mapping[Path, Weights]) -> Path:
    """Return the path of the weights whose training range is closest to the scale factor `scale`."""

    def compute_distance(path: Path) -> float:
        min_scale, max_scale = weights_by_path[path].scales
        return max(min_scale / scale, scale / max_scale)

    return min(weights_by_path, key=compute_distance)


def check_scale(scale: float, weights_by_path: Mapping[Path, Weights]) -> None:
    """Raise InputError if none of the weights supports the scale factor `scale`."""
    path = select_weights(scale, weights_by_path)
    fixed_scale = weights_by_path[path].descriptor.fixed_scale
    if fixed_scale not in (None, scale):
        raise InputError(f"scale {scale:g} contradicts weights {path}, which are for scale {fixed_scale}")


def save_weights(path: Path, weights: Weights) -> None:
    """Write `weights` atomically, in the precision that its architecture stores."""
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "architecture": json.dumps(weights.descriptor.description),
        "scale": json.dumps(weights.scales),
        "training_command": weights.training_command,
    }
    dtype = weights.descriptor.stored_precision
    tensors = {key: tensor.to("cpu", dtype).contiguous() for key, tensor in weights.network.state_dict().items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, metadata))


def load_weights(name_or_path: str | Path) -> dict[Path, Weights]:
    """Load each file of a shipped name, or one file, in float32 on the CPU. Raises InputError for an invalid file."""
    return {path: _load_file(path) for path in find_weights(name_or_path)}


def load_network(path: str | Path, scale: float = 0) -> nn.Module:
    """Load weights as a torch module, in float32 on the CPU and in evaluation mode.

    Args:
        path: A weights file, a checkpoint of the paper's authors, or a shipped name.
        scale: The scale factor, which selects the file of a shipped name that has several.

    Returns:
        A module that maps RGB (batch, 3, H, W) from 0 to 1 and depth (batch, 1, h, w) to depth (batch, 1, H, W).
        The `realtime` network takes meters with holes, returns NaN for invalid, and passes no gradients. The others
        take dense depth from 0 to 1.
    """
    weights_by_path = load_weights(path)
    if scale:
        check_scale(scale, weights_by_path)
    elif len(weights_by_path) > 1:
        raise InputError(f"weights '{path}' has a file for each scale; select one with `scale`")
    return weights_by_path[select_weights(scale or 1, weights_by_path)].descriptor.create_module()


def _load_file(path: Path) -> Weights:
    try:
        if path.suffix.lower() in TORCH_SUFFIXES and not _is_safetensors(path):
            architecture, tensors = read_published_checkpoint(path)
            network = _build_trained_network({"network": "published", **asdict(architecture)}, tensors)
            return Weights(network, (architecture.scale, architecture.scale), "")
        return _read_safetensors(path)
    except SafetensorError as error:
        raise InputError(f"weights {path} is truncated or is not a safetensors file: {error}") from error
    except (InputError, OSError) as error:
        raise InputError(f"weights {path} cannot be used: {error}") from error
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"weights {path} does not match its own metadata: {str(error)[:300]}") from error


def _is_safetensors(path: Path) -> bool:
    """Check the header, because `hcgnet train` writes safetensors under any suffix."""
    with path.open("rb") as file:
        return file.read(9).endswith(b"{")


def _read_safetensors(path: Path) -> Weights:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if "format_version" not in metadata:
            raise InputError("it has no format version, so `hcgnet train` did not write it")
        version = int(metadata["format_version"])
        if version > FORMAT_VERSION:
            raise InputError(f"its format {version} is newer than {FORMAT_VERSION}; upgrade hcgnet_ros")
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    description = json.loads(metadata["architecture"])
    network = _build_trained_network(upgrade_v1_description(description) if version == 1 else description, tensors)
    min_scale, max_scale = map(float, json.loads(metadata["scale"]))
    if not 0 < min_scale <= max_scale:
        raise InputError(f"its scale {metadata['scale']} is not a range")
    fixed_scale = create_descriptor(network).fixed_scale
    if fixed_scale and {min_scale, max_scale} != {fixed_scale}:
        raise InputError(f"its scale {metadata['scale']} is not its network's, {fixed_scale}")
    return Weights(network, (min_scale, max_scale), metadata["training_command"])


def _build_trained_network(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Network:
    tensors = {key: tensor.detach().to(torch.float32, copy=True) for key, tensor in tensors.items()}
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{key} holds NaN or infinity")
    with torch.device("meta"):  # An untrusted description allocates no memory.
        network = build_network(description)
    network.load_state_dict(tensors, assign=True)
    return network.eval()
