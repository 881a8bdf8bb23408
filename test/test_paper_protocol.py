"""`hcgnet eval --protocol paper`, and the shipped weights for that protocol."""

import json

import cv2
import numpy as np
import pytest
import torch
from scenes import create_box_scene
from torch.utils.flop_counter import FlopCounterMode

from hcgnet_ros import load_network
from hcgnet_ros.cli.main import main
from hcgnet_ros.io.images import read_color, write_color, write_depth
from hcgnet_ros.models.paper.bicubic import get_resamplers
from hcgnet_ros.models.registry import build_network
from hcgnet_ros.models.weights import Weights, find_weights, save_weights


def evaluate_means(capsys, *arguments):
    assert main(["eval", "--protocol", "paper", "--json", *map(str, arguments)]) == 0
    return {row["method"]: row for row in json.loads(capsys.readouterr().out) if row["scene"] == "mean"}


def test_bicubic_downsampling_matches_pillow():
    pillow = pytest.importorskip("PIL.Image")
    image = np.random.default_rng(0).random((48, 64), np.float32)
    expected = pillow.fromarray(image).resize((8, 6), pillow.BICUBIC)
    actual = get_resamplers(6, 8, 8, torch.device("cpu")).downsample(torch.from_numpy(image))
    np.testing.assert_allclose(actual, np.asarray(expected), atol=1e-6)


@pytest.mark.parametrize(
    ("scale", "lu_rmse", "middlebury_mad", "middlebury_rmse"),
    [
        pytest.param(4, 2.42, 0.534, 2.24, marks=pytest.mark.slow),
        pytest.param(8, 4.54, 0.996, 3.2, marks=pytest.mark.slow),
        (16, 7.38, 1.888, 4.75),
    ],
)
def test_bicubic_baseline_matches_paper(data, tmp_path, capsys, scale, lu_rmse, middlebury_mad, middlebury_rmse):
    network = build_network({"network": "residual", "scale": scale, "widths": [2], "output_width": 2})
    save_weights(tmp_path / "tiny", Weights(network, (scale, scale), ""))
    lu = evaluate_means(capsys, data / "test/lu", "--weights", tmp_path / "tiny")["bicubic"]
    assert round(lu["rmse"], 2) == lu_rmse
    middlebury = evaluate_means(capsys, data / "test/middlebury2005", "--weights", tmp_path / "tiny")["bicubic"]
    assert round(middlebury["mad"], 3) == middlebury_mad
    assert round(middlebury["rmse"], 2) == middlebury_rmse


@pytest.mark.parametrize(
    ("dataset", "scale", "expected_rmse"),
    [("lu", 8, 1.753), pytest.param("middlebury2005", 16, 2.21, marks=pytest.mark.slow)],
)
def test_benchmark_weights_reproduce_documented_rmse(data, capsys, dataset, scale, expected_rmse):
    means = evaluate_means(capsys, data / "test" / dataset, "--scale", scale)
    assert means["hcgnet"]["rmse"] == pytest.approx(expected_rmse, abs=0.005)


def test_benchmark_weights_stay_within_size_and_flop_limits():
    paths = find_weights("benchmark") + find_weights("benchmark_middlebury")
    assert sum(path.stat().st_size for path in paths) < 12e6
    for path in paths:
        network = load_network(path).to("meta")
        scale = network.architecture.scale
        color = torch.empty(1, 3, 480, 640, device="meta")
        depth = torch.empty(1, 1, 480 // scale, 640 // scale, device="meta")
        with FlopCounterMode(display=False) as counter:
            network(color, depth)
        assert counter.get_total_flops() < 27e9


@pytest.mark.compatibility
def test_metric_depth_is_scored_in_centimeters_with_error_maps(tmp_path, capsys):
    color, ground_truth = create_box_scene(243, 322)
    ground_truth[:20] = np.nan
    write_color(tmp_path / "color/box.png", color)
    write_depth(tmp_path / "depth/box.png", ground_truth)
    means = evaluate_means(capsys, tmp_path, "--scale", 8, "--pictures", tmp_path / "pictures")
    assert 5 < means["bicubic"]["rmse"] < 20
    assert means["hcgnet"]["rmse"] < 0.8 * means["bicubic"]["rmse"]
    assert read_color(tmp_path / "pictures/box-x8.png").shape == (480, 960, 3)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "--rules lu or --rules middlebury"),
        (["--rules", "nyu"], "like a visualization"),
        (["--rules", "lu", "--weights", "sensor"], "are for sensor input"),
        (["--rules", "lu", "--scale", "3"], "scale 3 contradicts"),
    ],
)
def test_paper_protocol_rejects_invalid_arguments(tmp_path, capsys, arguments, expected_message):
    color, _ = create_box_scene()
    write_color(tmp_path / "color/box.png", color)
    (tmp_path / "depth").mkdir()
    cv2.imwrite(str(tmp_path / "depth/box.png"), color[..., 0])
    assert main(["eval", str(tmp_path), "--protocol", "paper", *arguments]) == 1
    assert expected_message in capsys.readouterr().err
