"""The loss of the `realtime` network: surface selection, accuracy, smoothness, confidence, and the cost of holes.

Images are in that network's cell layout. Depth is in log meters, and costs are in units of one wrong pixel.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hcgnet_ros.data.sensor_batches import SensorBatch
from hcgnet_ros.models.realtime import cells
from hcgnet_ros.models.realtime.estimates import FUSION_TOLERANCE, DepthEstimate
from hcgnet_ros.models.realtime.inputs import CENTER_INDEX, PreprocessedInputs, Window, find_fillable_pixels
from hcgnet_ros.models.realtime.network import HeadOutputs, Prediction, decode_outputs
from hcgnet_ros.utils.image_ops import max_filter
from hcgnet_ros.utils.units import INLIER_TOLERANCE

_MAX_SLOPE = 0.06  # Per pixel
_MAX_CURVATURE = 0.003  # Of a surface that counts as smooth
_UNKNOWN = 1e3  # The log depth of a pixel without ground truth


class Targets(NamedTuple):
    """The loss's targets and weights at the predicted pixels."""

    log_depth: Tensor
    usable: Tensor  # 1 where the ground truth is known and lies within the fill radius of a measurement
    weight: Tensor
    neighbors: list[Tensor]  # The true log depth at 3x3 positions, one depth pixel apart
    slope: Tensor  # Per predicted pixel
    smooth_weight: Tensor
    scale_factor: Tensor  # Predicted pixels per depth pixel
    hole_cost: Tensor
    too_near_cost: Tensor
    too_far_cost: Tensor


def build_targets(batch: SensorBatch, inputs: PreprocessedInputs) -> Targets:
    """Compute the targets at the pixels that `inputs` predicts."""
    _, height, width = batch.ground_truth.shape
    spacing = round(width / batch.depth.shape[2])
    padded = F.pad(batch.ground_truth.log(), (spacing,) * 4, mode="replicate").nan_to_num(_UNKNOWN)

    def shift(dy: int, dx: int) -> Tensor:
        return padded[:, spacing + dy :, spacing + dx :][:, :height, :width]

    def to_cells(image: Tensor) -> Tensor:
        return cells.split_into_cells(image[:, :: inputs.stride, :: inputs.stride].float())

    right, left, down, up = (shift(*offset) - shift(0, 0) for offset in ((0, 1), (0, -1), (1, 0), (-1, 0)))
    # At an edge, the smaller of the two differences lies along the pixel's own surface.
    slope = (right.abs().minimum(left.abs()) + down.abs().minimum(up.abs())).clamp(max=_MAX_SLOPE)
    smooth = max_filter((right + left).abs() + (down + up).abs(), 1) < _MAX_CURVATURE
    log_depth = to_cells(shift(0, 0))
    known = to_cells(shift(0, 0) < _UNKNOWN)
    occluded_lr = to_cells(batch.depth_pixel_occluded)
    occluded = to_cells(batch.occluded)

    window = inputs.window
    scale_factor = inputs.layout.scale_factor * inputs.stride
    unreliability = batch.unreliability.view(-1, 1, 1, 1, 1)
    unmeasured = ~window.valid[CENTER_INDEX]
    input_depth = window.log_depth_center + window.normalized_depths[CENTER_INDEX] * window.log_depth_scale
    # A hole or the background in place of a correct measurement costs extra.
    erased_cost = 0.5 * (~unmeasured & ((input_depth - log_depth).abs() < INLIER_TOLERANCE))
    # In a shadow even a correct guess has a small cost. On the shadow's blocky boundary, a hole has one.
    shadow_cost = (1 - occluded) * 0.5 * (5 / scale_factor).clamp(max=1) - 0.25 * occluded
    # A false depth costs more from a coarse or an unreliable camera, and where none was measured.
    false_cost = 1 + 0.3 * (scale_factor / 16) ** 2 + unreliability * (1.3 + 1.4 * unmeasured)
    return Targets(
        log_depth=log_depth * known,
        usable=known * find_fillable_pixels(batch.depth, inputs.layout),
        # The statistical camera model's errors are few, so they count double.
        weight=(1 - 0.7 * occluded_lr) * torch.where(unreliability > 0, 1.0, 2.0),
        neighbors=[to_cells(shift(*offset)) for offset in product((-spacing, 0, spacing), repeat=2)],
        slope=to_cells(slope) * inputs.stride,
        smooth_weight=to_cells(smooth) * torch.where(unreliability > 0, 3.0, 1.0),
        scale_factor=inputs.layout.scale_factor,
        hole_cost=1 - occluded_lr + erased_cost + occluded_lr * shadow_cost,
        # Foreground that grows into a shadow is a false obstacle, whose size grows with the scale factor.
        too_near_cost=false_cost + occluded_lr.maximum(occluded) + 13 * (scale_factor / 16) ** 3 * occluded_lr,
        # Background in a hole may hide an object that returned no light.
        too_far_cost=false_cost + erased_cost + 2 * unreliability * unmeasured,
    )


def compute_loss(outputs: HeadOutputs, window: Window, color: Tensor, targets: Targets) -> Tensor:
    """Decode the network's `outputs` for `window` and `color`, and return the scalar loss."""
    prediction = decode_outputs(outputs, window, color, torch.ones_like(targets.scale_factor))
    usable = targets.usable * prediction.estimate.valid
    weight = usable * targets.weight
    error = _compute_error(prediction.estimate, targets)
    candidates = (window.log_depth_center + depth * window.log_depth_scale for depth in window.normalized_depths)
    fits = (_compute_fit(candidate, targets, targets.scale_factor) for candidate in candidates)
    selection_loss = _compute_selection_loss(prediction.neighbor_estimate.weights, fits)
    depth_loss = compute_robust_loss(error) + 2 * selection_loss * prediction.neighbor_estimate.valid
    if prediction.plane_estimate is not None:
        depth_loss = depth_loss + _compute_plane_loss(prediction, targets)
    is_inlier = (error.abs() <= INLIER_TOLERANCE).float()
    confidence_loss = F.binary_cross_entropy_with_logits(prediction.confidence_logit, is_inlier, reduction="none")
    keep_loss = _compute_weighted_bce(prediction.keep_logit, targets.hole_cost - _compute_cost(error, targets))
    pixel_loss = depth_loss * weight + (0.5 * confidence_loss + 1.5 * keep_loss) * usable
    return pixel_loss.mean() + 0.6 * compute_gradient_loss(error, weight * targets.smooth_weight)


def _compute_plane_loss(prediction: Prediction, targets: Targets) -> Tensor:
    """Supervise both estimates and the selections among planes directly, since a hard selection has no gradient."""
    neighbors = prediction.neighbor_estimate
    planes = prediction.plane_estimate
    fit = prediction.plane_fit
    assert planes is not None and fit is not None and prediction.use_plane_logit is not None
    candidates = (-candidate.detach().clamp(min=1e-9).log() for candidate in prediction.plane_candidates)
    plane_loss = _compute_selection_loss(planes.weights, (_compute_fit(value, targets, 0.5) for value in candidates))

    cell_size = targets.log_depth.shape[2]
    center_targets = targets._replace(
        log_depth=targets.log_depth[:, :, cell_size // 2, None, cell_size // 2, None],
        slope=cells.sum_over_cell(targets.slope) / cell_size**2,
    )
    dy, dx = cells.list_offsets(fit.weights.shape[2], fit.weights)
    fits = _compute_fit(
        -fit.candidates.clamp(min=1e-9).log(), center_targets, cell_size * (dy * dy + dx * dx).sqrt() / 2
    )
    probability = cells.sum_over_cell(fit.weights * fits) / cells.sum_over_cell(fit.weights)
    point_loss = -torch.log(probability + 0.02 * cells.max_over_cell(fits) + 1e-4)

    neighbor_error = _compute_error(neighbors, targets)
    plane_error = _compute_error(planes, targets)
    differs = neighbors.valid & planes.valid & ((plane_error - neighbor_error).abs() > FUSION_TOLERANCE)
    cost_reduction = _compute_cost(neighbor_error, targets) - _compute_cost(plane_error, targets) - 0.05
    fusion_loss = _compute_weighted_bce(prediction.use_plane_logit, cost_reduction) * differs
    estimate_loss = compute_robust_loss(neighbor_error) + 0.5 * compute_robust_loss(plane_error)
    return 0.3 * estimate_loss + 0.5 * plane_loss + 0.2 * point_loss + fusion_loss


def compute_robust_loss(error: Tensor) -> Tensor:
    """Return each pixel's loss: a logarithm that prefers one surface to the mean of two, and a soft outlier count."""
    return 0.5 * (error.abs() / 0.003).log1p() + 2 * error**4 / (error**4 + INLIER_TOLERANCE**4)


def _compute_weighted_bce(logit: Tensor, cost_reduction: Tensor) -> Tensor:
    """Return the binary cross-entropy of `logit` against `cost_reduction > 0`, weighted by `abs(cost_reduction)`."""
    target = (cost_reduction > 0).float()
    return F.binary_cross_entropy_with_logits(logit, target, reduction="none") * cost_reduction.abs()


def compute_gradient_loss(error: Tensor, weight: Tensor) -> Tensor:
    """Return the loss on the change of `error` over three pixels, which tilts normals."""
    weight = cells.merge_cells(weight * (error.detach().abs() < 1.5 * INLIER_TOLERANCE))
    error = cells.merge_cells(error)
    return cells.sum_tensors(
        (((errors[..., 3:] - errors[..., :-3]).abs() / 0.0005).log1p() * weights[..., 3:] * weights[..., :-3]).mean()
        for errors, weights in ((error, weight), (error.mT, weight.mT))
    )


def _compute_error(estimate: DepthEstimate, targets: Targets) -> Tensor:
    return (-estimate.inverse_depth.log() - targets.log_depth) * targets.usable * estimate.valid


def _compute_fit(log_depth: Tensor, targets: Targets, distance_px: Tensor | float) -> Tensor:
    """Return a value near 1 for a candidate on the true surface, allowing for its slope over `distance_px`."""
    excess = ((log_depth - targets.log_depth).abs() - 1.5 * distance_px * targets.slope).relu()
    return 1 / (1 + (excess / INLIER_TOLERANCE).square())


def _compute_selection_loss(weights: Sequence[Tensor], fits: Iterable[Tensor]) -> Tensor:
    fits = list(fits)
    probability = cells.sum_tensors(weight * fit for weight, fit in zip(weights, fits)) / cells.sum_tensors(weights)
    return -torch.log(probability + 0.02 * reduce(torch.maximum, fits) + 1e-4)


def _compute_cost(error: Tensor, targets: Targets) -> Tensor:
    """Return the cost of a valid output with `error`. A flying pixel costs extra."""
    error = error.detach()
    distance = reduce(torch.minimum, ((neighbor - targets.log_depth - error).abs() for neighbor in targets.neighbors))
    cost = torch.where(error < 0, targets.too_near_cost, targets.too_far_cost) + 1.1 * (distance > INLIER_TOLERANCE)
    return cost * (error.abs() > INLIER_TOLERANCE)
