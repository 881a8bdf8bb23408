"""The shipped weights on scenes that they were not trained on, scored by independent scripts."""

import importlib
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from hcgnet_ros.cli.main import main
from hcgnet_ros.evaluation.baselines import upsample_nearest
from hcgnet_ros.evaluation.sensor_protocol import evaluate_sensor_protocol, simulate_protocol_sensor
from hcgnet_ros.io.datasets import open_dataset
from hcgnet_ros.utils.units import INLIER_TOLERANCE

# The maximum `wrong` and `flying` for each scale factor. They lie a little above the figures in docs/model.md.
LIMITS = {1.2: (0.66, 0.06), 1.9: (1.155, 0.088), 2.9: (1.79, 0.12), 4: (2.3, 0.18), 8: (5.55, 0.55), 16: (16.94, 1.0)}
# The minimum `right`, and the maximum `false` and `normal_deg`
CAMERA_LIMITS = {
    "real_planes": (99.8, 0.05, 1.1),
    "real_objects": (90.3, 4.85, 8.9),
    "simulated_tof": (96.5, 1.22, 6.7),
    "simulated_tof_module": (91.5, 2.25, 12),
    "simulated_structured_light": (88.6, 0.88, 8.4),
    "simulated_active_stereo": (88.7, 3.15, 11),
}


@pytest.fixture(scope="module")
def scenes(data):
    return [read_scene() for read_scene in open_dataset(data / "test/middlebury2014", False).values()]


@pytest.fixture
def import_scoring_script(scoring_scripts, monkeypatch):
    monkeypatch.syspath_prepend(scoring_scripts)
    return importlib.import_module


@pytest.mark.parametrize("scale_factor", LIMITS)
def test_sensor_score_is_within_limits(data, import_scoring_script, tmp_path, scale_factor):
    script = import_scoring_script("sensor_score")
    script.make(data / "test/middlebury2014", tmp_path, scale_factor)
    assert main(["upsample", *(f"--{name}={tmp_path / name}" for name in ("color", "depth", "out"))]) == 0
    *baselines, actual = script.score(data / "test/middlebury2014", tmp_path, scale_factor).values()
    assert actual["wrong"] <= LIMITS[scale_factor][0]
    assert actual["flying"] <= LIMITS[scale_factor][1]
    assert actual["grown"] <= 2.5
    assert actual["invented"] == 0
    assert all(actual[key] < baseline[key] for baseline in baselines for key in ("mae_mm", "flat_mm"))


@pytest.mark.parametrize("group", CAMERA_LIMITS)
def test_camera_score_is_within_limits(scoring_scripts, import_scoring_script, upsampler, group):
    actual = import_scoring_script("camera_score").score(
        scoring_scripts.parent / "data/judged" / group, {"hcgnet": upsampler}
    )["hcgnet"]
    min_right, max_false, max_normal_deg = CAMERA_LIMITS[group]
    assert actual["right"] >= min_right
    assert actual["false"] <= max_false
    assert actual["normal_deg"] <= max_normal_deg
    assert group != "real_planes" or actual["noise"] <= 1.5
    assert group != "real_objects" or actual["outline_px"] <= 2.8


def test_detail_score_shows_relief_kept_and_paint_flat(scoring_scripts, import_scoring_script, upsampler, monkeypatch):
    script = import_scoring_script("detail_score")
    monkeypatch.setattr(script, "REPEAT_COUNT", 1)
    actual = script.score_detail(scoring_scripts.parent / "data/judged/real_planes", upsampler)
    assert actual.pop("painted") <= 0.1
    assert len(actual) == 6
    assert min(actual.values()) >= 80


@pytest.mark.parametrize("placement_count", [2, pytest.param(6, marks=pytest.mark.slow)])
def test_obstacle_score_is_within_limits(import_scoring_script, monkeypatch, capsys, placement_count):
    script = import_scoring_script("obstacle_score")

    def run_in_process(command, **_):
        assert main(command[1:]) == 0

    monkeypatch.setattr(script, "subprocess", SimpleNamespace(run=run_in_process))
    monkeypatch.setattr(script, "PLACEMENTS", placement_count)
    monkeypatch.setattr(sys, "argv", ["obstacle_score.py", "--seed", "7"])
    script.main()
    erased, thinned = map(json.loads, capsys.readouterr().out.splitlines()[-2:])
    assert erased["mean"] <= 0.3
    assert erased["worst"] <= 15
    assert thinned["mean"] <= 6


def test_output_at_scale_factor_1_is_no_worse_than_input(scenes, upsampler):
    metrics = evaluate_sensor_protocol({"input": upsample_nearest, "output": upsampler}, scenes, 1)
    assert all(metrics["output"][key] <= metrics["input"][key] for key in ("wrong", "flat_mm"))


@pytest.mark.parametrize("scale_factor", [1.9, 4, 8])
def test_two_pixel_misalignment_adds_under_a_quarter_to_the_error(scenes, upsampler, scale_factor):
    methods = {
        str(shift): lambda color, depth, shift=shift: upsampler(np.roll(color, shift, (0, 1)), depth)
        for shift in [(0, 0), (0, 2), (-2, 0)]
    }
    aligned, *shifted = evaluate_sensor_protocol(methods, scenes, scale_factor).values()
    assert all(metrics["wrong"] < 1.25 * aligned["wrong"] for metrics in shifted)


@pytest.mark.parametrize("scale_factor", [1.2, 4])
def test_least_confident_pixels_hold_most_errors(scenes, upsampler, scale_factor):
    rng = np.random.default_rng(0)
    fractions = []
    for color, ground_truth in scenes:
        depth = simulate_protocol_sensor(rng, ground_truth, scale_factor).depth
        output, confidence = upsampler.with_confidence(color, depth)
        is_known = np.isfinite(output + ground_truth)
        is_wrong = (np.abs(output - ground_truth) > INLIER_TOLERANCE * ground_truth)[is_known]
        least_confident = np.argsort(confidence[is_known])[: len(is_wrong) // 20]
        fractions.append(is_wrong[least_confident].sum() / is_wrong.sum())
    assert np.mean(fractions) >= 0.75
