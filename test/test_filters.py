"""The relief filter on constructed predictions, and the image operations that it uses."""

import numpy as np
import pytest
import torch
from scenes import add_depth_noise, create_texture

from hcgnet_ros.filters.relief import restore_relief
from hcgnet_ros.utils.image_ops import max_filter, min_filter, resize_nearest

pytestmark = pytest.mark.compatibility

BLOCK = np.s_[..., 50:58, 70:78]


def to_tensor(image):
    return torch.from_numpy(np.atleast_3d(image)).permute(2, 0, 1)[None]


def filter_flat_wall(relative_height, color, noise=0.002):
    """Return the output and the confidence for a block on a noisy wall, which the network has flattened."""
    depth = np.full((120, 160), 2, np.float32)
    depth[BLOCK] *= 1 - relative_height
    flat = torch.full((1, 1, 120, 160), 2.0)
    return restore_relief(flat, torch.ones_like(flat), to_tensor(color), to_tensor(add_depth_noise(depth, 0, noise)))


@pytest.mark.parametrize("relative_height", [0.008, -0.008, 0.03])
def test_relief_filter_restores_a_block_that_color_does_not_show(relative_height):
    output, _ = filter_flat_wall(relative_height, np.zeros((120, 160, 3), np.uint8))
    assert (1 - output[..., 51:57, 71:77] / 2).mean() == pytest.approx(relative_height, rel=0.15)
    assert (output[..., :40, :] == 2).all()


def test_relief_filter_does_not_copy_texture_or_noise():
    output, _ = filter_flat_wall(0, create_texture(120, 160))
    assert (output / 2 - 1).square().mean().sqrt() < 0.0002


def test_relief_filter_ignores_small_errors_of_a_camera_that_makes_gross_ones():
    depth = add_depth_noise(np.full((120, 160), 2, np.float32))
    depth[BLOCK] *= 1.01
    depth[10:20, 10:20] = 3
    flat = torch.full((1, 1, 120, 160), 2.0)
    output, _ = restore_relief(flat, torch.ones_like(flat), torch.zeros(1, 3, 120, 160), to_tensor(depth))
    assert (output == 2).all()


def test_relief_filter_lowers_confidence_only_near_its_threshold():
    color = np.zeros((120, 160, 3), np.uint8)
    confidences = [
        filter_flat_wall(height, color, 0.008)[1][..., 53:55, 73:75].mean() for height in np.arange(0, 0.032, 0.001)
    ]
    assert confidences[0] == confidences[-1] == 1
    assert min(confidences) < 0.8


@pytest.mark.parametrize("radius", [0, 1, 2, 3, 6])
def test_min_and_max_filters_equal_max_pooling(radius):
    image = torch.rand(1, 1, 11, 17, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.max_pool2d(image, 2 * radius + 1, 1, radius)
    assert torch.equal(max_filter(image, radius), expected)
    assert torch.equal(min_filter(-image, radius), -expected)


def test_resize_nearest_takes_the_pixel_under_each_center():
    assert resize_nearest(torch.arange(3).expand(2, 3), (1, 7)).tolist() == [[0, 0, 1, 1, 1, 2, 2]]
