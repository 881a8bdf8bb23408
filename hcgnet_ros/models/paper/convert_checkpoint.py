"""Reads the `.pth` files of HCGNet's authors and converts their tensor keys to those of `PublishedHCGNet`."""

import pickle
import tarfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from hcgnet_ros.models.paper.published import PublishedArchitecture
from hcgnet_ros.utils.errors import InputError

_LEGACY_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_MAX_EXPANSION = 4  # Of the file size. torch does not compress tensors.


def read_published_checkpoint(path: Path) -> tuple[PublishedArchitecture, dict[str, Tensor]]:
    """Return the architecture that the tensor shapes imply, and the converted state dict. No pickled code is run."""
    source = {key.removeprefix("module."): tensor for key, tensor in _read_tensors(path).items()}
    try:
        width, _, kernel, _ = source["r1_1.down1.conv.weight"].shape
        levels = sum(f"feat{level}.conv1.conv.weight" in source for level in range(9))
        projections = sum(f"r1_{index}.down1.conv.weight" in source for index in range(10))
        architecture = PublishedArchitecture(kernel - 4, levels, projections, width)
        target = {target_key: source[source_key] for target_key, source_key in map_tensor_keys(architecture)}
    except KeyError as error:
        raise InputError(f"it has no tensor {error}, so it is not a checkpoint of the published HCGNet") from error
    for key in list(target):
        if key.endswith("disagreement.bias"):  # The source takes 1 - sigmoid of the opposite difference.
            target[key] = -target[key]
        if key.endswith("from_depth.weight"):
            target[key.replace("from_depth", "from_guide")], target[key] = target[key].chunk(2, 1)
    return architecture, target


def _read_tensors(path: Path) -> Mapping[str, Tensor]:
    size = path.stat().st_size
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > _MAX_EXPANSION * size:
                    raise InputError("it unpacks to far more than its own size")
        elif tarfile.is_tarfile(path):  # Before 2.6, torch runs the code in these even when told not to.
            raise InputError("it is a tar archive, not a torch file of plain tensors")
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        with path.open("rb") as file:
            if file.read(len(_LEGACY_HEADER)) == _LEGACY_HEADER:
                raise InputError(
                    f"it has the file format from before torch 1.6, which torch {torch.__version__} cannot read "
                    "without running pickled code. If you trust the file, convert it with "
                    "torch.save(torch.load(PATH, weights_only=False), NEW_PATH)"
                ) from error
        raise InputError("it is not a torch file of plain tensors, and pickled code is never run") from error
    except (RuntimeError, OSError, MemoryError, EOFError, IndexError, KeyError, zipfile.BadZipFile) as error:
        raise InputError(f"it is truncated or is not a torch file: {str(error)[:120]}") from error
    if not isinstance(tensors, dict) or not all(type(key) is str and torch.is_tensor(tensors[key]) for key in tensors):
        raise InputError("it holds something other than a state_dict")
    # A view with stride 0 is tiny on disk and arbitrarily large once copied.
    if sum(tensor.numel() for tensor in tensors.values()) > _MAX_EXPANSION * size:
        raise InputError("its tensors claim far more than its own size")
    return tensors


def _map_layer_keys(target: str, source: str) -> Iterator[tuple[str, str]]:
    return ((f"{target}.{parameter}", f"{source}.{parameter}") for parameter in ("weight", "bias"))


def _map_activated_keys(target: str, source: str, layer_name: str = "conv") -> Iterator[tuple[str, str]]:
    yield from _map_layer_keys(f"{target}.0", f"{source}.{layer_name}")
    yield f"{target}.1.weight", f"{source}.act.weight"


def map_tensor_keys(architecture: PublishedArchitecture) -> Iterator[tuple[str, str]]:
    """Yield (target key, source key). The source also has tensors that never affect the output."""
    for level in range(architecture.levels):
        yield from _map_level_keys(level, architecture.projections)
    for level, suffix in enumerate(("", "1")[: architecture.levels]):
        yield from _map_activated_keys(f"detail.{level}.up", f"up{suffix}", "deconv")
        for index in range(2):
            yield from _map_activated_keys(f"detail.{level}.lde.mapping.{index}", f"f{suffix}.conv{index + 1}")
        yield from _map_layer_keys(f"detail.{level}.lde.disagreement", f"f{suffix}.conv3.conv")
        yield from _map_activated_keys(f"detail.{level}.down", f"down_LF{level + 1}")
    for index in range(0, 2 * (architecture.scale.bit_length() - 1), 2):
        yield from _map_layer_keys(f"shortcut.0.{index}", f"output_pixshuff.up.{index}.conv")
    yield "shortcut.1.weight", "output_pixshuff.act.weight"
    yield from _map_layer_keys("output", "output_conv.conv")


def _map_level_keys(level: int, projections: int) -> Iterator[tuple[str, str]]:
    number = level + 1
    afp = f"afp.{level}"
    hag = f"hag.{level}"
    for index in range(3):
        yield from _map_activated_keys(f"depth_backbone.{level}.{index}", f"feat{level}.conv{index + 1}")
        yield from _map_activated_keys(f"color_backbone.{level}.{index}", f"feat_color{level}.conv{index + 1}")
    for index in range(4):
        yield from _map_activated_keys(f"{afp}.mce.stages.{index}", f"m{number}.dilaconv{index + 1}")
    yield from _map_layer_keys(f"{afp}.merge", f"m{number}.output_conv1.conv")
    yield from _map_activated_keys(f"{afp}.up", f"r{number}_1.up_conv1", "deconv")
    for index in range(projections):
        yield from _map_activated_keys(f"{afp}.aap.{index}.down", f"r{number}_{index + 1}.down1")
        yield from _map_activated_keys(
            f"{afp}.aap.{index}.up", f"r{number}_{index + 1}.up_conv{1 if index else 2}", "deconv"
        )
    yield from _map_activated_keys(f"{afp}.output", f"output_conv{number}_1")
    yield from _map_layer_keys(f"{hag}.attention", f"s{number}.conv1")
    yield from _map_layer_keys(f"{hag}.from_depth", f"h{number}.conv1.conv")
    yield f"{hag}.activation.weight", f"h{number}.conv1.act.weight"
    yield from _map_layer_keys(f"{hag}.gain", f"h{number}.conv2.conv")
    if level:
        yield from _map_layer_keys(f"transfers.{level - 1}", f"down{number}.conv")
