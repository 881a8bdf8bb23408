"""State dicts with the tensor keys of the paper's authors."""

import json
import math
import zlib

import numpy as np
import torch

from hcgnet_ros.models.paper.convert_checkpoint import map_tensor_keys
from hcgnet_ros.models.paper.published import PublishedArchitecture, PublishedHCGNet


def create_reference_tensors(reference_directory, scale):
    """Return the seeded random weights with which the reference outputs were computed."""

    def sample_weights(key, shape):
        noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
        if key.endswith(".act.weight"):
            return 0.25 + 0.05 * noise
        return 0.05 * noise if key.endswith(".bias") else noise / math.sqrt(math.prod(shape[1:]))

    shapes = json.loads((reference_directory / f"x{scale}.json").read_text())
    return {key: torch.from_numpy(sample_weights(key, shape).astype(np.float32)) for key, shape in shapes.items()}


def create_smoothing_tensors(scale):
    """Return a narrow, one-level network that only interpolates, so that its edges are full of flying pixels."""
    architecture = PublishedArchitecture(scale, levels=1, projections=1, width=2)
    tensors = {key: torch.zeros_like(tensor) for key, tensor in PublishedHCGNet(architecture).state_dict().items()}
    for layer in ("depth_backbone.0.0.0", "depth_backbone.0.1.0", "depth_backbone.0.2.0", "output"):
        kernel = tensors[f"{layer}.weight"]
        kernel[0, 0, kernel.shape[2] // 2, kernel.shape[3] // 2] = 1
    taps = torch.tensor([[0.25, 0.75, 0], [0, 0.75, 0.25]])
    for stage in range(scale.bit_length() - 1):
        for channel, (y, x) in enumerate(np.ndindex(2, 2)):
            tensors[f"shortcut.0.{2 * stage}.weight"][channel, 0] = taps[y][:, None] * taps[x]
    tensors["hag.0.from_depth.weight"] = tensors["hag.0.from_depth.weight"].repeat(1, 2, 1, 1)
    return {source_key: tensors[target_key] for target_key, source_key in map_tensor_keys(architecture)}
