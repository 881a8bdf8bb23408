"""The `fill_reach` parameter."""

import cv2
import numpy as np
import pytest
from scenes import add_depth_noise, create_box_scene, downsample_image, render_plane_depth

from hcgnet_ros import DepthPipeline, Upsampler
from hcgnet_ros.geometry.camera import Camera
from hcgnet_ros.io.images import read_color, read_depth
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.resize import resize_nearest

pytestmark = pytest.mark.compatibility

GLARE = np.s_[10:50, 20:70]
SHADOW = np.s_[61:178, 84:107]
BLACK_OBJECT = np.s_[190:220, 30:70]
WIDE_HOLE = np.s_[20:220, 230:310]


def create_scene_with_holes(scale_factor):
    color, true_depth = create_box_scene()
    wall = render_plane_depth(Camera.from_focal_length(320, 240, 300), np.array([0.3, 0, 0.95]), 3)
    true_depth = np.where(true_depth > 1, wall, true_depth)
    color[BLACK_OBJECT] = 15
    measured = true_depth.copy()
    measured[GLARE] = measured[SHADOW] = measured[BLACK_OBJECT] = measured[WIDE_HOLE] = np.nan
    return color, add_depth_noise(downsample_image(measured, scale_factor)), true_depth


@pytest.mark.parametrize("radius", [0, 1, 2, 16])
@pytest.mark.parametrize("scale_factor", [1, 2])
def test_output_stays_within_fill_reach_of_a_measurement(scale_factor, radius):
    color, depth, _ = create_scene_with_holes(scale_factor)
    output, confidence = Upsampler(fill_reach=radius).with_confidence(color, depth)
    allowed = cv2.dilate(np.isfinite(depth).view(np.uint8), np.ones((2 * radius + 1,) * 2))
    remote = resize_nearest(allowed, output.shape) == 0
    assert remote.any()
    assert np.isnan(output[remote]).all()
    np.testing.assert_array_equal(confidence > 0, np.isfinite(output))


@pytest.mark.parametrize("scale_factor", [2, 4])
def test_large_reach_fills_glare_but_not_a_shadow_or_an_unmeasured_object(upsampler, scale_factor):
    color, depth, true_depth = create_scene_with_holes(scale_factor)
    default = upsampler(color, depth)
    filled = Upsampler(device="cpu", fill_reach=16)(color, depth)
    assert np.isnan(default[GLARE]).mean() > 0.5
    np.testing.assert_allclose(filled[GLARE], true_depth[GLARE], rtol=0.005)
    for area in (SHADOW, BLACK_OBJECT, np.isfinite(default)):
        np.testing.assert_array_equal(filled[area], default[area])


def test_large_reach_fills_the_real_mug_and_leaves_its_handle_open(data):
    directory = data / "cameras/azure_kinect"
    images = read_color(directory / "color/0000.jpg"), read_depth(directory / "depth/0000.png")
    default, filled = (DepthPipeline(directory, fill_reach=radius)(*images).depth for radius in (2, 16))
    face = np.s_[390:620, 340:440]
    handle_opening = np.s_[455:500, 525:565]
    shadow = np.s_[560:590, 530:560]
    assert np.isnan(default[face]).mean() > 0.3
    assert (filled[face] < 0.3).mean() > 0.9
    assert np.isnan(default[handle_opening]).mean() > 0.9
    hole_labels = cv2.connectedComponents(np.isnan(default).view(np.uint8), connectivity=4)[1]
    assert np.isnan(filled[hole_labels == np.median(hole_labels[handle_opening])]).all()
    assert np.isnan(filled[shadow]).all()


@pytest.mark.parametrize("radius", [-1, 2.5, "2"])
def test_invalid_fill_reach_is_rejected(radius):
    with pytest.raises(InputError, match="fill_reach must be"):
        Upsampler(fill_reach=radius)
