import math
import weakref
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from scenes import AZURE_COLOR, AZURE_DEPTH, AZURE_TF, noisy, plane_depth, reduced, texture, true_rays

from hcgnet_ros.camera.align import align_guide
from hcgnet_ros.camera.calibration import Camera, Rig, Transform
from hcgnet_ros.camera.lens import Lens
from hcgnet_ros.camera.rectify import Rectification
from hcgnet_ros.camera.register import Registration
from hcgnet_ros.offline.sample import render, sample_frame, sample_rig
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.settings.parameters import Settings

pytestmark = pytest.mark.compatibility

CPU = torch.device("cpu")
SMALL = Camera.centred(160, 120, 130)
SLANT = np.array([0.36, 0.48, 0.8])


def register(depth, source, target, transform):
    return Registration(source, target, transform, CPU)(torch.from_numpy(depth)).numpy()


LENS_TERMS = (0.2, -0.1, 2e-3, -3e-3, 0.02, 0.3, -0.05, 0.01, 4e-3, -1e-3, -5e-3, 2e-3, 0.03, -0.02)


@pytest.mark.parametrize(("terms", "fisheye"), [*((count, False) for count in (0, 4, 5, 8, 12, 14)), (4, True)])
def test_a_lens_puts_each_point_where_opencv_does(terms, fisheye):
    camera = replace(SMALL, fy=140, distortion=LENS_TERMS[:terms], fisheye=fisheye)
    points = np.random.default_rng(0).uniform((-0.6, -0.6, 1), (0.6, 0.6, 3), (1, 200, 3))
    points[0, 0, :2] = 0
    project = cv2.fisheye.projectPoints if fisheye else cv2.projectPoints
    expected, _ = project(points, np.zeros(3), np.zeros(3), camera.matrix, np.array(camera.distortion))
    found = torch.stack(Lens(camera)(*torch.from_numpy(points[0].T).float()), 1)
    np.testing.assert_allclose(found, expected.reshape(-1, 2), atol=1e-3)


def test_a_lens_shows_nothing_behind_it_or_past_where_its_polynomial_turns_back():
    points = torch.tensor([[0.1, 0, 1], [0.1, 0, -1], [1.8, 0, 1]])
    columns, _ = Lens(replace(SMALL, distortion=(-0.3, 0, 0, 0)))(*points.T)
    assert ((columns >= 0) & (columns < SMALL.width)).tolist() == [True, False, False]


@pytest.mark.parametrize("zoom", [0.5, 1, 3.3])
def test_a_wall_stays_dense_and_flat_on_any_grid(zoom):
    pose = Transform.from_quaternion((0.05, -0.01, 0.02), (0.02, -0.01, 0.015, 0.9996))
    source, target = Camera.centred(200, 160, 130), SMALL.resized(round(160 * zoom), round(120 * zoom))
    found = register(plane_depth(source, SLANT, 1.5, pose), source, target, pose)
    np.testing.assert_allclose(found, plane_depth(target, SLANT, 1.5), rtol=6e-4)


def test_a_wall_through_eight_term_lenses_is_flat_into_the_corners():
    rig = Rig(AZURE_COLOR, AZURE_DEPTH, Transform.from_quaternion(*AZURE_TF[2:]).inverse())
    depth = plane_depth(rig.depth, SLANT, 1.5, rig.depth_to_color)
    cloud = Pipeline(Settings())(texture(720, 1280), depth, rig, ["cloud"])["cloud"][..., :3]
    assert np.isfinite(cloud[[0, 0, -1, -1], [150, -150, 150, -150]]).all()
    assert np.isnan(cloud[:, :20]).all()  # Outside the depth camera's view
    assert np.nanquantile(np.abs(cloud @ SLANT - 1.5), 0.999) < 0.005


@pytest.mark.parametrize("offset", [(0.05, 0, 0), (-0.05, 0, 0), (0, 0.05, 0.02)])
def test_registered_depth_is_what_the_colour_camera_would_see(offset):
    camera, pose = Camera.centred(320, 240, 260), Transform(offset)
    found, truth = register(render(camera, pose)[1], camera, camera, pose), render(camera, Transform())[1]
    assert np.isfinite(found).mean() > 0.93
    assert (np.abs(found - truth) > 0.02 * truth).mean() < 0.005


def box_seen_from_the_side():
    """The box moves 13 samples to the right, and the wall behind it 2."""
    depth = np.full((120, 160), 3.25, np.float32)
    depth[30:90, 50:100] = 0.5
    return depth, SMALL, SMALL, Transform((0.05, 0, 0))


def test_the_nearest_surface_wins_and_its_shadow_stays_empty():
    row = register(*box_seen_from_the_side())[60]
    np.testing.assert_allclose(row[2:], [3.25] * 50 + [np.nan] * 11 + [0.5] * 50 + [3.25] * 47, rtol=1e-6)


def test_the_background_does_not_show_through_a_hole_in_the_foreground():
    depth, *geometry = box_seen_from_the_side()
    depth[55:61, 92:98] = np.nan
    assert np.nanmax(register(depth, *geometry)[30:90, 63:113]) == pytest.approx(0.5)


def test_the_rim_of_a_near_surface_shows_what_landed_there_or_nothing():
    """The z-buffer puts a box at 0.5 m in each of these cells. The wall is at 3.25 m."""
    found = torch.tensor([0.5, 3.25, 0.6, math.inf, 3.25])  # By looking back
    landed = torch.tensor([0.5, 3.25, 3.25, 3.25, math.inf])
    visible = Registration(*box_seen_from_the_side()[1:], CPU)._visible(torch.full((5,), 0.5), landed, found)
    on_the_box, passed_it, slid_along_its_side, into_a_hole, in_its_shadow = visible.tolist()
    assert (on_the_box, passed_it) == (0.5, 3.25)
    assert slid_along_its_side == into_a_hole == in_its_shadow == math.inf


@pytest.mark.parametrize("zoom", [0.5, 1])
@pytest.mark.parametrize("samples_apart", [0, 6, 6.25, 6.5, 6.75])
def test_a_pole_one_sample_wide_is_registered(zoom, samples_apart):
    depth = noisy(np.full(SMALL.shape, 3, np.float32))
    depth[:, 70] /= 3
    found = register(
        depth, SMALL, SMALL.resized(round(160 * zoom), round(120 * zoom)), Transform((samples_apart / 130, 0, 0))
    )
    rows, columns = np.nonzero(found < 2)
    assert len(set(rows)) == len(found)
    assert np.abs((columns + 0.5) / zoom - 70.5 - samples_apart).max() < 0.6 / zoom


def test_a_pole_is_hidden_by_what_comes_before_it():
    depth, *geometry = box_seen_from_the_side()
    depth[:, 103] = 2
    column = register(depth, *geometry)[:, 106]
    np.testing.assert_allclose(column[[10, 60]], [2, 0.5], rtol=1e-6)


def test_a_change_keeps_the_maps_that_it_does_not_touch_and_frees_the_rest():
    rig, first = Rig(AZURE_COLOR, SMALL), Pipeline(Settings())
    rectify, register = (weakref.ref(part) for part in first.geometry(rig)[2:4])
    same = first.changed({"min_confidence": 0.5, "weights": "sensor"})
    assert same.geometry(rig)[2:4] == (rectify(), register())
    assert same.changed({"scale": 8}).geometry(rig).rectify is rectify()
    assert register() is None


@pytest.mark.parametrize("metres", [0.1, 0.4, 9])
def test_work_is_done_only_where_the_depth_camera_sees_and_nothing_is_lost(metres):
    rig = Rig(Camera.centred(320, 240, 150), Camera.centred(40, 30, 75), Transform((0.03, -0.01, 0.0)))
    pipeline, frame = Pipeline(Settings()), (np.zeros((240, 320, 3), np.uint8), np.full((30, 40), metres, np.float32))
    part, whole = (pipeline(*frame, rig, parts)["depth"] for parts in (["depth"], ["depth", "samples"]))
    assert np.prod(pipeline.geometry(rig).bounds[2:]) < 320 * 240 / 4
    assert np.isfinite(whole).sum() >= 80 * 60
    outlines = [cv2.boundingRect(np.isfinite(each).view(np.uint8)) for each in (part, whole)]
    np.testing.assert_allclose(*outlines, atol=2)  # One sample
    assert np.nanmedian(part) == pytest.approx(metres, rel=1e-4)


def test_a_lens_that_folds_back_shows_the_scene_only_once():
    source = replace(SMALL, distortion=(-0.3, 0, 0, 0, 0))
    found = register(np.ones(source.shape, np.float32), source, Camera.centred(160, 120, 35), Transform())
    assert np.isfinite(found[60, 80])
    assert np.isnan(found[60, :40]).all()


def test_fisheye_pixels_follow_the_angle():
    camera = Camera.from_ros(160, 120, SMALL.matrix.ravel(), [0, 0, 0, 0], "equidistant")
    x, _ = camera.source_pixels(Camera(2, 1, 1, 1, 0, 0))[0, 1]
    assert x == pytest.approx(SMALL.cx + 130 * np.pi / 4, abs=1e-3)


def test_colour_is_rectified_alike_by_opencv_and_by_torch():
    source = AZURE_DEPTH.resized(320, 288)

    def painted(rays):
        return (127 + 120 * np.sin(9 * rays)).astype(np.uint8)

    rectify, distorted = Rectification(source, source.rectified(), CPU), painted(true_rays(source))
    bgra = torch.from_numpy(np.dstack([distorted[..., ::-1], distorted[..., :1]]))
    for found in (rectify(bgra, "bgra"), rectify.on_device(bgra, "bgra")):
        np.testing.assert_allclose(found.numpy().astype(int), painted(true_rays(source.rectified())), atol=2)


@pytest.mark.parametrize("shift", [(0, 0), (0, 2), (-3, 0), (2, -2)])
def test_the_guide_is_moved_back_onto_the_depths_edges(shift):
    color = texture(240, 320)
    depth = torch.from_numpy(reduced(1 + color[..., 0].astype(np.float32) / 100, 3))
    aligned = align_guide(torch.from_numpy(np.roll(color, shift, (0, 1))), depth).numpy()
    np.testing.assert_array_equal(aligned[4:-4, 4:-4], color[4:-4, 4:-4])


def test_a_guide_is_not_moved_without_evidence():
    color, unrelated = texture(240, 320), np.random.default_rng(0).uniform(1, 3, (60, 80))
    for depth in (np.ones((60, 80)), unrelated):
        np.testing.assert_array_equal(align_guide(torch.from_numpy(color), torch.from_numpy(depth).float()), color)


@pytest.mark.parametrize("ratio", [2.9, 4, 8, 16])
def test_a_few_long_edges_do_not_move_an_aligned_guide(ratio):
    color, truth = render(sample_rig(720, 480).color, Transform())
    np.testing.assert_array_equal(align_guide(torch.from_numpy(color), torch.from_numpy(reduced(truth, ratio))), color)


def test_the_scale_follows_the_focal_lengths_and_keeps_every_sample(caplog):
    caplog.set_level("INFO", "hcgnet_ros")
    images = texture(720, 1280), np.ones(AZURE_DEPTH.shape, np.float32)
    assert Pipeline(Settings())(*images, Rig(AZURE_COLOR, AZURE_DEPTH), ["samples"])["samples"].shape == (594, 1056)
    assert "Scale 1.21" in caplog.text
    assert "discards" not in caplog.text
    Pipeline(Settings(scale=4))(*images, Rig(AZURE_COLOR, AZURE_DEPTH), ["samples"])
    assert "scale 4 discards 334772 of the 368640" in caplog.text


def test_max_width_keeps_image_camera_and_cloud_in_step():
    rig = sample_rig()
    frame = Pipeline(Settings(max_width=320, min_depth=2))(*sample_frame(rig), rig, ["color", "depth", "cloud"])
    assert frame["camera"] == Camera(320, 240, 262.4, 262.4, 159.5, 119.5)
    assert frame["color"].shape[:2] == frame["depth"].shape == frame["cloud"].shape[:2] == (240, 320)
    assert 2 <= np.nanmin(frame["depth"]) < 2.01
