"""Validation metrics, computed through the pipeline or the protocol in which the weights will be used."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from hcgnet_ros.data.recording import RecordedFrame, create_input_and_target
from hcgnet_ros.data.scene_sampler import Scene
from hcgnet_ros.evaluation.metrics import UpsampleFunction
from hcgnet_ros.evaluation.paper_protocol import DATASET_PROTOCOLS, convert_to_disparity, evaluate_paper_protocol
from hcgnet_ros.evaluation.sensor_protocol import evaluate_sensor_protocol
from hcgnet_ros.models.registry import FixedScaleDescriptor
from hcgnet_ros.models.weights import Weights
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.outputs import Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.pipeline.upsampling import UpsamplingModel
from hcgnet_ros.training.config import TrainingConfig, TrainingData
from hcgnet_ros.utils.units import INLIER_TOLERANCE

WeightsByPath = Mapping[Path, Weights]


class Validation(NamedTuple):
    """A metric of weights on the validation data. Lower is better."""

    title: str
    evaluate: Callable[[WeightsByPath], float]


def create_validations(config: TrainingConfig, data: TrainingData, device: torch.device) -> list[Validation]:
    """Return the metrics that apply to `data`. The first is the one to monitor during training."""
    scenes = data.validation_scenes
    if config.preset != "sensor":
        evaluate = partial(_compute_paper_error, scenes, config.disparity, device)
        return [Validation("MAD" if config.disparity else "RMSE (cm)", evaluate)] if scenes else []
    validations = []
    if data.validation_frames:
        evaluate = partial(_compute_recording_error, data.validation_frames, device)
        validations.append(Validation("error on the recording (%)", evaluate))
    if scenes:
        low, high = config.scales
        for scale_factor in (math.sqrt(low * high), low, high) if low < high else (low,):
            evaluate = partial(_compute_bad_pixel_percent, scenes, scale_factor, device)
            validations.append(Validation(f"bad pixels at scale {scale_factor:.3g} (%)", evaluate))
    return validations


def _create_upsample_function(weights: WeightsByPath, device: torch.device) -> UpsampleFunction:
    model = UpsamplingModel(copy.deepcopy(weights), device, "off", torch.float32)  # It modifies its networks.
    pipeline = Pipeline(Settings(max_width=0), model)
    return lambda color, depth: pipeline.process_frame(color, depth, None, Output.DEPTH).depth


def _compute_bad_pixel_percent(
    scenes: Sequence[Scene], scale_factor: float, device: torch.device, weights: WeightsByPath
) -> float:
    methods = {"hcgnet": _create_upsample_function(weights, device)}
    return evaluate_sensor_protocol(methods, scenes, scale_factor)["hcgnet"]["wrong"]


def _compute_recording_error(frames: Sequence[RecordedFrame], device: torch.device, weights: WeightsByPath) -> float:
    """Return the mean relative error in percent. An outlier or a hole counts as TOLERANCE."""
    upsample = _create_upsample_function(weights, device)
    rng = np.random.default_rng(0)
    error_sum = 0.0
    pixel_count = 0
    for frame in frames:
        height, width = (round(size * frame.scale_factor) for size in frame.depth.shape)
        color, depth, target = create_input_and_target(rng, frame, (height, width))
        errors = np.fmin(np.abs(upsample(color, depth) / target - 1), INLIER_TOLERANCE)[target > 0]
        error_sum += float(errors.sum())
        pixel_count += errors.size
    return 100 * error_sum / pixel_count if pixel_count else math.nan


def _compute_paper_error(
    scenes: Sequence[Scene], disparity: bool, device: torch.device, weights: WeightsByPath
) -> float:
    [descriptor] = (stored.descriptor for stored in weights.values())
    assert isinstance(descriptor, FixedScaleDescriptor)
    protocol = DATASET_PROTOCOLS["middlebury" if disparity else "nyu"]
    results = (
        evaluate_paper_protocol(
            descriptor, color, convert_to_disparity(depth) if disparity else depth, protocol, device
        )
        for color, depth in scenes
    )
    return fmean(result["hcgnet"].metrics["mad" if disparity else "rmse"] for result in results)
