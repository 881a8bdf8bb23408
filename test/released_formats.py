"""The inputs and the commands with which release 0.3.0 wrote its files in `released/`."""

from pathlib import Path

import numpy as np
import torch

from hcgnet_ros import Upsampler

RELEASED = Path(__file__).parent / "released"
FORMAT_2_WEIGHTS = RELEASED / "2.safetensors"
FORMAT_2_OUTPUTS = RELEASED / "2-outputs.npz"
RATIOS = (1.25, 8)
# For each stride of the network: the tile counts that give that stride, and the step between stored output pixels.
# Each step is coprime with the strides and the tile size, so that the stored pixels cover every phase.
STRIDE_CASES = {1: ((1, 2), 7), 2: ((5, 6), 23), 3: ((10, 12), 47)}
CHECKPOINT_ARGUMENTS = {
    "realtime": ["--architecture", "widths=[4,4]", "output_width=4"],
    "residual": ["--preset", "benchmark", "--architecture", "widths=[4,4]", "output_width=4"],
    "published": ["--preset", "paper", "--architecture", "width=4", "levels=2", "projections=1"],
}
RUN_ARGUMENTS = ["--steps", "3", "--rate", "1e-6"]


def compute_subsampled_output(weights_path, tiles, stride, ratio):
    """Return depth and confidence, stacked, for the input that is built by repeating `tiles`."""
    tile_counts, step = STRIDE_CASES[stride]
    color = np.tile(tiles["color"], (*tile_counts, 1))
    depth = np.tile(tiles[f"millimeters_{ratio}"], tile_counts).astype(np.float32) / np.float32(1000)
    upsampler = Upsampler(weights_path, device="cpu", precision=torch.float32, compile="off")
    return np.stack(upsampler.with_confidence(color, depth))[:, ::step, ::step]
