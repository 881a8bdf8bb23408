"""The `realtime` architecture's stages, on values that can be computed by hand."""

import math

import pytest
import torch

from hcgnet_ros.models.flying_pixels import compute_inlier_log_depth
from hcgnet_ros.models.realtime import cells, estimates
from hcgnet_ros.models.realtime.inputs import preprocess_inputs

pytestmark = pytest.mark.compatibility


@pytest.mark.parametrize(
    ("shape", "expected"), [((480, 640), 1), ((480, 848), 1), ((720, 1280), 2), ((1080, 1920), 3), ((1536, 2048), 3)]
)
def test_stride_grows_with_the_image(shape, expected):
    assert cells.choose_stride(*shape) == expected


def test_cell_layout_round_trips_and_gathers_neighbors():
    image = torch.arange(96.0).view(1, 8, 12)
    split = cells.split_into_cells(image)
    assert split[0, 1, 2, 3, 2] == image[0, 4 + 2, 8 + 3]
    assert torch.equal(cells.merge_cells(split), image)
    assert cells.gather_neighbors(split[:, :, :1, :1])[0, 0, :, :, 1].tolist() == [[0, 0, 0], [0, 4, 8], [48, 52, 56]]


@pytest.mark.parametrize(
    ("depths", "is_flying"),
    [
        ([1, 1, 1, 2, 3, 3, 3], True),
        ([3, 3, 3, 1, 3, 3, 3], False),  # A pole
        ([1, 1.2, 1.4, 1.7, 2, 2.4, 2.9], False),  # A steep floor
        ([1, 1, 1, 1.01, 1.02, 1.02, 1.02], False),  # Noise
        ([1, 1.1, 1.1, 1.2, 1.3, 1.3, 1.4], False),  # Stairs
        ([1, 1, math.nan, 2, 3, 3, 3], False),
    ],
)
def test_flying_pixel_filter_removes_only_pixels_between_level_surfaces(depths, is_flying):
    row = torch.tensor([depths], dtype=torch.float32)
    assert compute_inlier_log_depth(row, keep_stairs=True)[0, 3].isinf() == is_flying
    assert compute_inlier_log_depth(row.T, keep_stairs=True)[3, 0].isinf() == is_flying


def test_blend_stays_on_the_most_probable_surface():
    values = list(torch.tensor([1.0, 1.5, 9.0]))
    logits = list(torch.tensor([0.0, -1.0, -1.0]))
    mean, outlier_fraction, _ = estimates.blend_one_surface(values, logits, torch.tensor(1.0))
    second_weight = 0.5 * (1 - 0.5**2)
    assert mean == pytest.approx((1 + 1.5 * second_weight) / (1 + second_weight))
    assert outlier_fraction == pytest.approx(1 - (1 + second_weight) / 2)


@pytest.mark.parametrize(("background_bias", "edge_column"), [(0.0, 9), (9.0, 4)])
def test_neighbor_estimate_follows_color_unless_biased(background_bias, edge_column):
    color = torch.zeros(1, 8, 16, 3)
    color[:, :, 9:] = 200  # One pixel beyond the boundary between the depth pixels
    depth = torch.tensor([[[1.0, 1, 3, 3]] * 2])
    inputs = preprocess_inputs(color, depth, cells.build_layout((8, 16), (2, 4), depth.device), stride=1, planes=True)
    outputs = estimates.NeighborOutputs(*torch.zeros(12))._replace(background_bias=torch.tensor(background_bias))
    actual = 1 / cells.merge_cells(estimates.aggregate_neighbors(outputs, inputs.window).inverse_depth)
    assert actual[0, 3].tolist() == pytest.approx([1] * edge_column + [3] * (16 - edge_column))


def fit_and_evaluate_planes(inverse_depth, weight):
    """Return the four plane candidates of each pixel as images, with all network outputs at 0."""
    inverse_depth, weight = (cells.split_into_cells(image[None]) for image in (inverse_depth, weight))
    outputs = torch.zeros(1, weight.shape[1], estimates.FIT_OUTPUT_COUNT, 1, weight.shape[4])
    fit = estimates.fit_planes(outputs, inverse_depth, weight, torch.zeros(3, *weight.shape))
    return [cells.merge_cells(candidate)[0] for candidate in estimates.evaluate_planes(fit.planes)]


def test_planes_follow_a_slope_across_a_hole():
    y, x = torch.meshgrid(torch.arange(96.0), torch.arange(96.0), indexing="ij")
    slope = 1 + 4e-4 * y - 6e-4 * x
    weight = torch.ones(96, 96)
    weight[41:47, 38:49] = 0
    for plane in fit_and_evaluate_planes(slope * weight, weight):
        torch.testing.assert_close(plane[8:-8, 8:-8], slope[8:-8, 8:-8], rtol=0, atol=1e-4)


def test_planes_average_noise_but_not_two_surfaces():
    step = torch.ones(96, 96)
    step[:, 48:] = 1.1
    noise = 0.002 * torch.randn(96, 96, generator=torch.Generator().manual_seed(0))
    plane = fit_and_evaluate_planes(step + noise, torch.ones(96, 96))[0][8:-8]  # Of the cell above and to the left
    error = torch.cat([plane[:, 8:50] - 1, plane[:, 50:] - 1.1], 1)
    assert error.std() < 0.0002
    assert error.abs().max() < 0.001


@pytest.mark.parametrize(("from_planes", "logit", "expected"), [(1.01, 1, 1.005), (1.5, 1, 1.5), (1.5, -1, 1)])
def test_fusion_blends_close_estimates_and_selects_between_distant_ones(from_planes, logit, expected):
    valid = torch.tensor(True)
    outputs = estimates.PlaneOutputs(*torch.zeros(9))._replace(use_plane_logit=torch.tensor(logit))
    both = (estimates.DepthEstimate(value, valid, torch.tensor(0.0), []) for value in torch.tensor([1.0, from_planes]))
    assert estimates.fuse_estimates(outputs, *both, valid).inverse_depth == pytest.approx(expected)
