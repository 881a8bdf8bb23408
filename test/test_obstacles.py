"""Measured obstacles reach the output by construction, also under weights that try to erase them."""

import math
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from scenes import add_depth_noise, create_texture

from hcgnet_ros.geometry.camera import Camera, Rig, Transform
from hcgnet_ros.models.realtime.estimates import NeighborOutputs, PlaneOutputs
from hcgnet_ros.models.registry import build_network
from hcgnet_ros.models.weights import Weights, load_weights
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.outputs import Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.pipeline.upsampling import UpsamplingModel
from hcgnet_ros.utils.resize import resize_nearest

COLOR_CAMERA = Camera.from_focal_length(192, 128, 200)
# Masks of the distance from the shape's center, in depth pixels
SHAPES = {
    "pole": lambda x, y: np.abs(x) < 0.5,
    "wire": lambda x, y: np.abs(y + 0.4 * x) < 0.5,
    "pair": lambda x, y: (np.abs(x) < 1) & (np.abs(y) < 0.5),
    "post": lambda x, y: np.abs(x) < 1.5,
}


def create_erasing_network(keep_logit):
    """Return a network that predicts the farthest surface everywhere, or holes for a negative `keep_logit`."""
    network = build_network({"network": "realtime", "widths": [4], "output_width": 4})
    bias = network.head.bias.data.view(-1, 16)
    bias[NeighborOutputs._fields.index("background_bias")] = 100
    bias[NeighborOutputs._fields.index("keep_logit")] = keep_logit
    network.place_head.bias.data.view(-1, 16)[PlaneOutputs._fields.index("foreground_bias")] = -100
    return network


@pytest.fixture(scope="module", params=["shipped", "predicts_background", "predicts_holes"])
def pipeline(request):
    if request.param == "shipped":
        weights_by_path = load_weights("sensor")
    else:
        network = create_erasing_network(-1000 if request.param == "predicts_holes" else 1000)
        weights_by_path = {Path(request.param): Weights(network, (0.9, 16), "")}
    return Pipeline(Settings(), UpsamplingModel(weights_by_path, torch.device("cpu"), precision=torch.float32))


def upsample_in_darkness(pipeline, shape, scale_factor, offset):
    """Return the mask of the output at the shape's depth, and the output indices of the shape's depth pixels."""
    camera = Camera.from_focal_length(2 * round(110 / scale_factor), 2 * round(70 / scale_factor), 200 / scale_factor)
    baseline = (4 + offset) / camera.fx
    x, y, _ = camera.compute_rays() + np.array([baseline, 0, 0])[:, None, None]
    on_shape = SHAPES[shape](x * camera.fx - 3.2, y * camera.fx - 0.3)
    depth = add_depth_noise(np.where(on_shape, 1, 3).astype(np.float32))
    color = np.random.default_rng(0).integers(0, 8, (*COLOR_CAMERA.shape, 3), np.uint8)
    rig = Rig(COLOR_CAMERA, camera, Transform((baseline, 0, 0)))
    output = pipeline.process_frame(color, depth, rig, Output.DEPTH).depth
    rows, columns = np.rint([y[on_shape] * 200 + COLOR_CAMERA.cy, x[on_shape] * 200 + COLOR_CAMERA.cx]).astype(int)
    inside = (np.abs(rows - 64) < 50) & (np.abs(columns - 96) < 80)
    return np.abs(output - 1) < 0.05, (rows[inside], columns[inside])


@pytest.mark.parametrize("scale_factor", [0.6, 0.9, 1.2, 2.9, 7.5])
@pytest.mark.parametrize("shape", ["pole", "wire", "pair"])
def test_thin_objects_survive_at_any_subpixel_offset(pipeline, shape, scale_factor):
    if scale_factor < 0.9 and shape == "pair":
        shape = "post"  # A pair would shrink to one depth pixel, which is a speckle.
    for offset in (0, 0.25, 0.5, 0.75):
        foreground, indices = upsample_in_darkness(pipeline, shape, scale_factor, offset)
        dilated = cv2.dilate(foreground.view(np.uint8), np.ones((2 * math.ceil(scale_factor) + 1,) * 2))
        assert dilated[indices].all()
        assert foreground.sum() >= 0.7 * len(indices[0]) * scale_factor**2


@pytest.mark.parametrize("scale_factor", [1, 4])
def test_solid_object_never_vanishes(pipeline, scale_factor):
    foreground, indices = upsample_in_darkness(pipeline, "post", scale_factor, 0)
    assert cv2.dilate(foreground.view(np.uint8), np.ones((19, 19)))[indices].all()


def test_pole_survives_in_a_depth_column_that_no_output_pixel_reads(pipeline):
    for column in range(40, 51):
        depth = np.full((100, 100), 3, np.float32)
        depth[:, column] = 1
        output = pipeline.process_frame(np.zeros((90, 90, 3), np.uint8), depth, None, Output.DEPTH).depth
        assert (np.abs(output - 1) < 0.05).any(1).all()


@pytest.mark.parametrize("center", range(40, 90, 7))
def test_interior_of_an_object_without_color_edges_survives(upsampler, center):
    y, x = np.indices((120, 160))
    distance = np.hypot(y - 60, x - center)
    output = upsampler(create_texture(120, 160) // 2, np.where(distance < 9, 1, 2).astype(np.float32))
    assert not (output[distance < 4.5] > 1.01).any()
    assert np.isfinite(output[distance < 4.5]).mean() > 0.5


@pytest.mark.parametrize(
    ("shape", "scale_factor"), [((720, 1280), 1), ((721, 1283), 1.2), ((1080, 1920), 2.9), ((1081, 1919), 1)]
)
def test_large_images_keep_poles_of_any_width_and_sharp_edges(upsampler, shape, scale_factor):
    depth = np.full([round(size / scale_factor) for size in shape], 3, np.float32)
    column = 20
    for width in (1, 2, 3, 4, 5, 40) * 6:
        depth[:, column : column + width] = 1
        column += width + 13
    ground_truth = resize_nearest(depth, shape)
    output = upsampler(np.uint8(np.dstack([60 * ground_truth] * 3)), depth)
    assert np.mean(np.abs(output / ground_truth - 1) < 0.005) > 0.995
    assert np.mean(output[ground_truth == 1] < 1.01) > 0.999
