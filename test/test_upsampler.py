"""`Upsampler`, and the properties of the shipped weights on synthetic scenes."""

import cv2
import numpy as np
import pytest
import torch
from scenes import add_depth_noise, create_box_scene, create_texture, downsample_image
from torch.utils.flop_counter import FlopCounterMode

from hcgnet_ros import Upsampler
from hcgnet_ros.evaluation.baselines import upsample_nearest
from hcgnet_ros.geometry.camera import Transform
from hcgnet_ros.offline.sample_scene import create_sample_rig, render_room
from hcgnet_ros.utils.errors import InputError

SCALE_FACTORS = [0.9, 1.2, 1.9, 2.9, 4, 7.5, 16]
GRAY = np.full((240, 320, 3), 128, np.uint8)


def compute_bad_pixel_fraction(output, true_depth):
    return np.mean(~(np.abs(output - true_depth) < 0.02 * true_depth))


@pytest.fixture(scope="module")
def room():
    return render_room(create_sample_rig().color, Transform())


@pytest.mark.parametrize(
    ("color_shape", "depth_shape"),
    [
        ((1, 1), (1, 1)),
        ((5, 7), (1, 2)),
        ((97, 131), (25, 33)),
        ((60, 80), (240, 320)),
        ((480, 640), (6, 8)),
        ((3, 200), (1, 50)),
    ],
)
def test_upsampler_accepts_any_size(upsampler, color_shape, depth_shape):
    output = upsampler(create_texture(*color_shape), np.full(depth_shape, 2, np.float32))
    assert (output.shape, output.dtype) == (color_shape, np.float32)
    np.testing.assert_allclose(output, 2, rtol=1e-5)


def test_upsampler_accepts_views_and_does_not_modify_inputs(upsampler):
    color, true_depth = create_box_scene()
    depth = add_depth_noise(downsample_image(true_depth, 4))
    read_only = depth.astype(np.float64)
    read_only.flags.writeable = False
    expected = upsampler(color, depth)
    np.testing.assert_array_equal(upsampler(color[..., ::-1].copy()[..., ::-1], read_only), expected)
    np.testing.assert_array_equal(depth, read_only)


@pytest.mark.parametrize(
    ("color", "depth", "expected_message"),
    [
        (GRAY.astype(np.float32), np.ones((60, 80)), "color must be uint8 RGB"),
        (GRAY, np.ones((60, 80), np.uint16), "depth must be float meters"),
        (GRAY, np.full((60, 80), 1500.0), "millimet"),
        (GRAY, np.ones((80, 80)), "do not show the same view"),
    ],
)
def test_upsampler_rejects_invalid_input(upsampler, color, depth, expected_message):
    with pytest.raises(InputError, match=expected_message):
        upsampler(color, depth)


def test_explicit_scale_is_applied_and_logs_discarded_pixels(upsampler, caplog):
    color, true_depth = create_box_scene()
    coarse = downsample_image(add_depth_noise(true_depth), 4)
    np.testing.assert_array_equal(Upsampler(scale=4.0, device="cpu")(color, coarse), upsampler(color, coarse))
    assert "discards" not in caplog.text
    true_depth[:, 20] = 1  # Between the pixels of the coarse grid
    pole = Upsampler(scale=8)(color, np.roll(true_depth, 3, 1))[:, :40] < 1.1
    assert pole[:, 16:24].all()  # It is as wide as a pixel of that grid, and not lost.
    assert "scale 8 discards 75600 of the 76800" in caplog.text


@pytest.mark.parametrize("invalid", [np.nan, np.inf, -np.inf, 0, -1])
@pytest.mark.parametrize("scale", [0, 3])
def test_invalid_depth_stays_invalid(invalid, scale):
    output, confidence = Upsampler(scale=scale).with_confidence(GRAY, np.full((60, 80), invalid, np.float32))
    assert np.isnan(output).all()
    assert not confidence.any()


@pytest.mark.parametrize("scale_factor", SCALE_FACTORS)
@pytest.mark.parametrize("mixed", [False, True])
def test_depth_edge_has_no_flying_pixels(upsampler, scale_factor, mixed):
    color, true_depth = create_box_scene(480, 640)
    output = upsampler(
        color,
        add_depth_noise(
            downsample_image(true_depth, scale_factor, cv2.INTER_AREA if mixed else cv2.INTER_NEAREST_EXACT)
        ),
    )
    assert not np.any((output > 1.1) & (output < 2.9))
    assert compute_bad_pixel_fraction(output, true_depth) < 0.001 * max(scale_factor, 2)


@pytest.mark.parametrize("scale_factor", [1, 2, 4, 8])
@pytest.mark.parametrize("visible_in_color", [True, False])
def test_speckles_do_not_grow_and_thin_pole_is_kept(upsampler, scale_factor, visible_in_color):
    color, depth = GRAY.copy(), add_depth_noise(np.full((240 // scale_factor, 320 // scale_factor), 3, np.float32))
    depth[5::7, 5:20:7], depth[:, 30] = 0.25, 1.5
    pole = np.s_[:, 30 * scale_factor : 31 * scale_factor]
    if visible_in_color:
        color[pole] = 60
    output = upsampler(color, depth)
    assert np.sum(output < 1) <= np.sum(upsample_nearest(color, depth) < 1)
    assert (np.abs(output[pole] - 1.5) < 0.03).any(1).mean() > 0.97
    assert np.sum(np.abs(output - 1.5) < 0.03) < 1.3 * output[pole].size


@pytest.mark.parametrize("scale_factor", [1, 2, 4, 8])
def test_dropouts_are_filled_but_shadows_and_large_holes_are_not(upsampler, scale_factor):
    color, true_depth = create_box_scene(480, 640)
    occluded = np.zeros(true_depth.shape, bool)
    occluded[121:358, 182:214] = occluded[40:140, 480:600] = True  # The box's shadow, and glare
    depth = add_depth_noise(downsample_image(np.where(occluded, np.float32(np.nan), true_depth), scale_factor))
    depth[2::9, 2:15:5] = np.nan
    output = upsampler(color, depth)
    assert np.isfinite(output[:, :150]).all()
    assert np.isnan(output[occluded]).mean() > 1 - 0.03 * scale_factor  # At most the outer half depth pixel is filled.
    assert np.sum(output[:, :213] < 2) < 10  # `nearest` grows the box that far into its shadow in all 237 rows.
    assert np.nanquantile(np.abs(output / true_depth - 1), 0.998) < 0.006
    assert np.isfinite(output[130:350, 214:230]).mean() > 0.98  # Its rim follows the color.


@pytest.mark.parametrize("scale_factor", SCALE_FACTORS)
def test_texture_is_not_copied_into_depth(upsampler, scale_factor):
    wall = downsample_image(np.full((240, 320), 2, np.float32), scale_factor)
    np.testing.assert_allclose(upsampler(create_texture(240, 320), wall), 2, atol=1e-5)
    mean_output = np.mean([upsampler(create_texture(240, 320), add_depth_noise(wall, seed)) for seed in range(8)], 0)
    assert np.sqrt(np.mean((mean_output - 2) ** 2)) < 0.001


@pytest.mark.parametrize("scale_factor", SCALE_FACTORS)
@pytest.mark.parametrize("level", [0, 255])
def test_blank_color_is_no_worse_than_nearest(upsampler, room, scale_factor, level):
    color, true_depth = np.full_like(room[0], level), room[1]
    depth = add_depth_noise(downsample_image(true_depth, scale_factor))
    depth[np.random.default_rng(0).random(depth.shape) < 0.01] = np.nan
    assert compute_bad_pixel_fraction(upsampler(color, depth), true_depth) <= compute_bad_pixel_fraction(
        upsample_nearest(color, depth), true_depth
    )


@pytest.mark.parametrize("scale_factor", [1, 2, 4, 8])
def test_grazing_floor_has_no_steps(upsampler, scale_factor):
    """Seen from 30 cm up, out to 6 m or to where depth changes by 15 % from one depth pixel to the next."""

    def render_floor(rows):
        return np.repeat((0.3 * 525 / (max(26, 6.5 * scale_factor) + rows))[:, None], 320 // scale_factor, 1).astype(
            np.float32
        )

    output = upsampler(
        create_texture(240, 320), add_depth_noise(render_floor((np.arange(240 // scale_factor) + 0.5) * scale_factor))
    )
    error = np.abs(output / render_floor(np.arange(240) + 0.5)[:, :1] - 1)[scale_factor:-scale_factor]
    assert np.isfinite(error).mean() > 0.998
    assert np.nanquantile(error, 0.99) < 0.02


@pytest.mark.parametrize("scale_factor", SCALE_FACTORS)
def test_static_scene_flickers_less_than_input(upsampler, room, scale_factor):
    color, true_depth = room
    inputs = [add_depth_noise(downsample_image(true_depth, scale_factor), seed) for seed in range(4)]
    colors = [
        np.clip(add_depth_noise(color.astype(np.float32), seed, 0.015), 0, 255).astype(np.uint8) for seed in range(4)
    ]
    flicker = [np.nanmean(np.std(list(map(method, colors, inputs)), 0)) for method in (upsampler, upsample_nearest)]
    assert flicker[0] < 0.8 * flicker[1]


def test_min_confidence_removes_exactly_the_less_confident_pixels(upsampler, room):
    color, depth = room[0], add_depth_noise(downsample_image(room[1], 8))
    output, confidence = upsampler.with_confidence(color, depth)
    assert 0 < np.mean(confidence < 0.9) < 0.1
    strict = Upsampler(device="cpu", min_confidence=0.9)(color, depth)
    np.testing.assert_array_equal(strict, np.where(confidence < 0.9, np.nan, output))


@pytest.mark.skipif(torch.__version__ < "2.5", reason="older counters miss convolutions in inference mode")
@pytest.mark.parametrize("scale_factor", [0.9, 4, 16])
def test_vga_frame_costs_at_most_7_gflops(upsampler, room, scale_factor):
    with FlopCounterMode(display=False) as counter:
        upsampler(room[0], downsample_image(room[1], scale_factor))
    assert 1e9 < counter.get_total_flops() <= 7e9


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_half_precision_agrees_with_float32(room, precision):
    if precision == torch.float16 and torch.__version__ < "2.2":
        pytest.skip("this torch has no float16 on a CPU")
    color, depth = room[0][100:340, :320], add_depth_noise(downsample_image(room[1][100:340, :320], 4))
    outputs = [Upsampler(device="cpu", precision=dtype)(color, depth) for dtype in (torch.float32, precision)]
    assert np.isclose(*outputs, rtol=0.002, equal_nan=True).mean() > 0.998
