"""`hcgnet eval` under the camera and sensor protocols, and its agreement with the independent evaluation scripts."""

import json
import runpy

import numpy as np
import pytest

from hcgnet_ros.cli import evaluate
from hcgnet_ros.cli.main import main
from hcgnet_ros.evaluation.baselines import BASELINES, upsample_bilinear
from hcgnet_ros.evaluation.camera_protocol import SIMULATED_CAMERAS
from hcgnet_ros.geometry.camera import Transform
from hcgnet_ros.io.images import write_color, write_depth
from hcgnet_ros.offline.sample_scene import create_sample_rig, render_room, render_sample_frame

RIG = create_sample_rig(320, 240, 1, registered=True)
COLOR, GROUND_TRUTH = render_room(RIG.color, Transform())


def run_eval(capsys, *arguments):
    assert main(["eval", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


def write_dataset(directory, depth):
    write_color(directory / "color/room.png", COLOR)
    write_depth(directory / "depth/room.png", depth)
    return directory


@pytest.fixture
def bilinear_upsampler(monkeypatch):
    """Replace the network with a cheap method that makes every type of error."""
    monkeypatch.setattr(evaluate, "Upsampler", lambda *_, **__: upsample_bilinear)


def test_camera_protocol_scores_real_depth_against_ground_truth(tmp_path, capsys):
    write_depth(tmp_path / "truth/room.png", GROUND_TRUTH)
    raw, filtered, output = run_eval(capsys, write_dataset(tmp_path, render_sample_frame(RIG)[1]))
    assert [row["method"] for row in (raw, filtered, output)] == ["input", "bilateral", "hcgnet"]
    assert raw["noise"] == pytest.approx(2, rel=0.05)  # The sample frame's 0.2 %
    assert output["normal_deg"] < filtered["normal_deg"] < raw["normal_deg"]
    assert output["right"] > raw["right"]


def test_camera_protocol_simulates_cameras_for_ground_truth_only(tmp_path, capsys):
    rows = run_eval(capsys, write_dataset(tmp_path, GROUND_TRUTH), "--protocol", "camera")
    normal_errors = {(row["camera"], row["method"]): row["normal_deg"] for row in rows}
    assert all(normal_errors[camera, "hcgnet"] < normal_errors[camera, "input"] for camera in SIMULATED_CAMERAS)


@pytest.mark.compatibility
def test_sensor_protocol_ranks_network_above_baselines(tmp_path, capsys):
    rows = {row["method"]: row for row in run_eval(capsys, write_dataset(tmp_path, GROUND_TRUTH), "--scale", 2.9)}
    assert list(rows) == ["nearest", "bilinear", "joint_bilateral", "hcgnet"]
    assert rows["hcgnet"]["wrong"] < rows["joint_bilateral"]["wrong"] < rows["nearest"]["wrong"]


def write_case(directory, **overrides):
    write_dataset(directory, GROUND_TRUTH + 0.2)
    write_depth(directory / "truth.png", np.where(GROUND_TRUTH < 1.9, GROUND_TRUTH, np.nan))
    write_depth(directory / "small.png", GROUND_TRUTH[::2, ::2])
    case = {"kind": "objects", "focal": 260, "color": "color/room.png", "depth": "depth/room.png", "truth": "truth.png"}
    (directory / "case.json").write_text(json.dumps(case | overrides))


@pytest.mark.parametrize(("kind", "expected_inlier_percent"), [("objects", 100), ("scene", 0)])
@pytest.mark.parametrize("path", [".", "group", "group/room"])
def test_case_removes_sensor_bias_for_objects_only(
    tmp_path, capsys, bilinear_upsampler, path, kind, expected_inlier_percent
):
    write_case(tmp_path / "group/room", kind=kind)
    raw = run_eval(capsys, tmp_path / path)[0]
    assert (raw["camera"], raw["right"]) == ("group", expected_inlier_percent)
    assert (raw["outline_px"] is None) == (kind == "scene")


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"kind": "planes"}, "case.json has no key 'rectangles'"),
        ({"kind": "walls"}, "'walls' is not a valid"),
        ({"focal": 0}, "focal must be positive, got 0"),
        ({"kind": "planes", "rectangles": [[900, 0, 950, 50]]}, "[900, 0, 950, 50] has fewer than 3 valid"),
        ({"truth": "small.png"}, "truth has shape (120, 160), but color has (240, 320)"),
    ],
)
def test_eval_rejects_invalid_case(tmp_path, capsys, bilinear_upsampler, overrides, expected_message):
    write_case(tmp_path, **overrides)
    assert main(["eval", str(tmp_path)]) == 1
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize(
    "group",
    [
        "real_planes",
        "real_objects",
        *(pytest.param(f"simulated_{camera}", marks=pytest.mark.slow) for camera in SIMULATED_CAMERAS),
    ],
)
def test_camera_metrics_agree_with_independent_script(scoring_scripts, capsys, bilinear_upsampler, group):
    script = runpy.run_path(scoring_scripts / "camera_score.py")
    directory = scoring_scripts.parent / "data/judged" / group
    methods = {"input": script["enlarged"], "bilateral": script["bilateral"](19), "hcgnet": upsample_bilinear}
    expected = script["score"](directory, methods)
    actual = {row["method"]: row for row in run_eval(capsys, directory)}
    for method, metrics in expected.items():
        assert {name: actual[method][name] for name in metrics} == pytest.approx(metrics, abs=0.011)


@pytest.mark.parametrize("scale", [2.9, pytest.param(4.0, marks=pytest.mark.slow)])
def test_sensor_metrics_agree_with_independent_script(
    scoring_scripts, data, tmp_path, capsys, bilinear_upsampler, scale
):
    script = runpy.run_path(scoring_scripts / "sensor_score.py")
    directory = data / "test/middlebury2014"
    script["make"](directory, tmp_path, scale)
    expected = script["score"](directory, tmp_path, scale)
    actual = {row["method"]: row for row in run_eval(capsys, directory, "--scale", scale)}
    for method in BASELINES:
        assert {name: actual[method][name] for name in expected[method]} == pytest.approx(expected[method], abs=0.011)
