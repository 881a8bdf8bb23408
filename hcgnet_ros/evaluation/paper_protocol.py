"""The HCGNet paper's protocol: the input is the bicubically downsampled ground truth."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from hcgnet_ros.evaluation.metrics import Metrics, average_metrics
from hcgnet_ros.io.datasets import SceneReaders, is_gray_level_dataset
from hcgnet_ros.io.images import write_color
from hcgnet_ros.io.visualization import render_error_maps
from hcgnet_ros.models.paper.bicubic import get_resamplers
from hcgnet_ros.models.paper.sensor_adapter import fill_holes, run_normalized
from hcgnet_ros.models.registry import FixedScaleDescriptor
from hcgnet_ros.models.weights import check_scale, load_weights, select_weights
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.utils.devices import select_device, to_device
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage


class DatasetProtocol(NamedTuple):
    """How the paper scores one data set."""

    is_8_bit: bool  # The ground truth and metrics are gray levels. Otherwise they are meters and centimeters.
    is_disparity: bool  # The network takes levels / 255, and its input and output are rounded to levels.
    border_px: int  # Excluded from the metrics
    weights: str  # The default


DATASET_PROTOCOLS = {
    "nyu": DatasetProtocol(is_8_bit=False, is_disparity=False, border_px=6, weights="benchmark"),
    "lu": DatasetProtocol(is_8_bit=True, is_disparity=False, border_px=0, weights="benchmark"),
    "middlebury": DatasetProtocol(is_8_bit=True, is_disparity=True, border_px=0, weights="benchmark_middlebury"),
}


class ScoredOutput(NamedTuple):
    """An (H, W) output in the unit of the ground truth, with its `rmse` and `mad`."""

    output: Array
    metrics: Metrics


def detect_dataset_protocol(path: Path) -> DatasetProtocol:
    """Return NYU's protocol for metric depth, and for 8-bit depth the one that the directory's name contains."""
    if not is_gray_level_dataset(path):
        return DATASET_PROTOCOLS["nyu"]
    names = {"lu", "middlebury"}.intersection(re.findall("[a-z]+", path.resolve().name.lower()))
    if len(names) != 1:
        raise InputError(f"{path} contains 8-bit depth; specify --rules lu or --rules middlebury")
    return DATASET_PROTOCOLS[names.pop()]


def convert_to_disparity(ground_truth: DepthImage) -> Array:
    """Return hole-filled inverse depth, scaled to a maximum of 220 and rounded, like Middlebury's 8-bit images."""
    inverse_depth = 1 / fill_holes(torch.from_numpy(ground_truth)).numpy()
    return np.asarray(np.rint(inverse_depth * (220 / inverse_depth.max())))


def evaluate_paper_dataset(
    readers: SceneReaders,
    protocol: DatasetProtocol,
    settings: Settings,
    scales: Sequence[float] | None = None,
    visualization_directory: Path | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield a table row for each scale, scene and method, followed by each scale's means.

    `settings` selects the weights and the device. `scales` defaults to those of the weights.
    """
    weights_by_path = load_weights(settings.weights)
    device = select_device(settings.device)
    scales = scales or [weights.scales[0] for weights in weights_by_path.values()]
    for scale in scales:
        check_scale(scale, weights_by_path)
    for scale in scales:
        descriptor = weights_by_path[select_weights(scale, weights_by_path)].descriptor
        if not isinstance(descriptor, FixedScaleDescriptor):
            raise InputError(
                f"weights '{settings.weights}' are for sensor input; the paper protocol needs '{protocol.weights}'"
            )
        descriptor.network.to(device)
        metrics_by_method: dict[str, list[Metrics]] = {}
        for name, read in tqdm(readers.items(), f"x{scale:g}", unit="scene", leave=False):
            color, ground_truth = read()
            results = evaluate_paper_protocol(descriptor, color, ground_truth, protocol, device)
            for method, result in results.items():
                metrics_by_method.setdefault(method, []).append(result.metrics)
                yield {"scale": scale, "scene": name, "method": method, **result.metrics}
            if visualization_directory:
                outputs = {method: result.output for method, result in results.items()}
                error_maps = render_error_maps(color, ground_truth, outputs)
                write_color(visualization_directory / f"{name}-x{scale:g}.png", error_maps)
        for method, frames in metrics_by_method.items():
            yield {"scale": scale, "scene": "mean", "method": method, **average_metrics(frames)}


@torch.inference_mode()
def evaluate_paper_protocol(
    descriptor: FixedScaleDescriptor,
    color: RgbImage,
    ground_truth: Array,
    protocol: DatasetProtocol,
    device: torch.device,
) -> dict[str, ScoredOutput]:
    """Score "bicubic" and "hcgnet" on one scene, cropped to a multiple of the network's scale factor."""
    scale = descriptor.fixed_scale
    rows, columns = (size // scale for size in ground_truth.shape)
    if min(rows, columns) * scale <= 2 * protocol.border_px:
        raise InputError(f"a {ground_truth.shape[1]}x{ground_truth.shape[0]} image is too small for scale {scale}")
    crop = np.s_[: rows * scale, : columns * scale]
    target = to_device(ground_truth[crop], device)[None, None]
    guide = to_device(color[crop], device).permute(2, 0, 1)[None] / 255
    resamplers = get_resamplers(rows, columns, scale, device)
    if protocol.is_disparity:
        # The paper resizes with Pillow, which rounds 8-bit images after each axis.
        depth = _round_to_levels(
            resamplers.downsample.rows @ _round_to_levels(target @ resamplers.downsample.columns.T)
        )
        bicubic = _round_to_levels(resamplers.upsample.rows @ _round_to_levels(depth @ resamplers.upsample.columns.T))
        output = _round_to_levels(descriptor.run_network(guide, depth / 255) * 255)
    else:
        depth = resamplers.downsample(target if protocol.is_8_bit else fill_holes(target))
        bicubic = resamplers.upsample(depth)
        output = run_normalized(descriptor.run_network, guide, depth)
    return {
        "bicubic": _score_output(bicubic[0, 0].cpu().numpy(), ground_truth[crop], protocol),
        "hcgnet": _score_output(output[0, 0].cpu().numpy(), ground_truth[crop], protocol),
    }


def _round_to_levels(image: Tensor) -> Tensor:
    return (image + 0.5).floor().clamp(0, 255)


def _score_output(output: Array, ground_truth: Array, protocol: DatasetProtocol) -> ScoredOutput:
    error = (output - ground_truth) * (1 if protocol.is_8_bit else 100)
    border = protocol.border_px
    error = error[border : error.shape[0] - border, border : error.shape[1] - border].astype(np.float64)
    return ScoredOutput(output, {"rmse": float(np.sqrt(np.nanmean(error**2))), "mad": float(np.nanmean(np.abs(error)))})
