"""`hcgnet train` and its losses. The networks are tiny, so that the tests are fast."""

import math
import multiprocessing
import os
import re
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
from scenes import add_depth_noise, create_box_scene, create_texture
from torch.utils._pytree import tree_flatten

from hcgnet_ros import Upsampler
from hcgnet_ros.cli.main import main
from hcgnet_ros.data.sensor_batches import SensorBatch
from hcgnet_ros.data.statistical_camera import SimulatedDepth
from hcgnet_ros.evaluation.baselines import upsample_bilinear
from hcgnet_ros.evaluation.sensor_protocol import compute_sensor_metrics, evaluate_sensor_protocol
from hcgnet_ros.geometry.camera import Transform
from hcgnet_ros.io.calibration import write_scale_factor
from hcgnet_ros.io.images import read_color, read_depth, write_color, write_depth
from hcgnet_ros.models.realtime.cells import build_layout, merge_cells, split_into_cells
from hcgnet_ros.models.realtime.inputs import preprocess_inputs
from hcgnet_ros.models.registry import build_network
from hcgnet_ros.models.weights import Weights, load_weights, save_weights
from hcgnet_ros.offline.sample_scene import create_sample_rig, render_room
from hcgnet_ros.training import trainer
from hcgnet_ros.training.config import TrainingConfig, TrainingData
from hcgnet_ros.training.objectives import PaperObjective
from hcgnet_ros.training.optimizer import Optimizer
from hcgnet_ros.training.sensor_loss import build_targets, compute_gradient_loss, compute_robust_loss

TINY_RUN = ["--architecture", "widths=[8,8]", "output_width=8", "--generated", "0"]
TINY_PUBLISHED = ["--preset", "paper", "--architecture", "width=8", "levels=2", "projections=2"]


@pytest.fixture(autouse=True)
def reduce_cost(request, monkeypatch):
    """Use small batches, and plot only in the tests named for it."""
    monkeypatch.setattr("hcgnet_ros.data.sensor_batches._BATCH_SIZE", 2)
    monkeypatch.setattr("hcgnet_ros.training.objectives._BENCHMARK_BATCH_PIXEL_COUNT", 4 * 64**2)
    if "plot" not in request.node.name:
        monkeypatch.setattr(trainer, "_plot_curves", lambda *_: None)
    yield
    torch.set_flush_denormal(False)


def load_single_weights(path):
    [weights] = load_weights(path).values()
    return weights


def write_tiny_weights(path):
    torch.manual_seed(0)
    network = build_network({"network": "realtime", "widths": [8, 8], "output_width": 8})
    save_weights(path, Weights(network, (0.9, 16), "first command"))
    return str(path)


def interrupt_at_step(monkeypatch, step_count):
    """Save a checkpoint after each step, and interrupt step `step_count`. Return a list with an item per step."""
    steps = []
    run_step = Optimizer.step

    def count_step(*arguments):
        steps.append(run_step(*arguments))
        if len(steps) == step_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "_CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(Optimizer, "step", count_step)
    return steps


def test_sensor_preset_trains_weights_that_beat_bilinear(training, tmp_path, capsys):
    assert main([*training, *TINY_RUN, "--scales", "3", "5", "--rate", "0.1", "--steps", "30"]) == 0
    weights = load_single_weights(tmp_path / "mine.safetensors")
    assert (weights.descriptor.name, weights.scales) == ("realtime", (3, 5))
    assert weights.training_command.endswith("--steps 30")
    room = render_room(create_sample_rig().color, Transform())
    methods = {"trained": Upsampler(tmp_path / "mine.safetensors"), "bilinear": upsample_bilinear}
    metrics = evaluate_sensor_protocol(methods, [room], 4)
    assert metrics["trained"]["wrong"] < 0.5 * metrics["bilinear"]["wrong"]
    assert main(training) == 1
    assert "exists; --out must be a new file" in capsys.readouterr().err


@pytest.mark.compatibility
def test_interrupted_run_resumes_only_with_same_config_network_and_data(training, tmp_path, monkeypatch, capsys):
    steps = interrupt_at_step(monkeypatch, 3)
    command = [*training, *TINY_RUN, "--steps", "4"]
    assert main(command) == 130
    assert not (tmp_path / "mine.safetensors").exists()
    stored = torch.load(tmp_path / "mine.safetensors.checkpoint", weights_only=True)
    assert (stored["version"], stored["step"], stored["run"]["generated"]) == (3, 2, 0)

    assert main([*command, "--steps", "7"]) == 1
    assert "belongs to a run with steps 4, not 7" in capsys.readouterr().err
    assert main([*command, "--architecture", "widths=[4,4]"]) == 1
    assert "does not hold" in capsys.readouterr().err
    depth_path = tmp_path / "depth/a.png"
    original = depth_path.read_bytes()
    write_depth(depth_path, 2 * read_depth(depth_path))
    assert main(command) == 1
    assert "belongs to a run on other --data" in capsys.readouterr().err
    depth_path.write_bytes(original)

    assert main(command) == 0
    assert len(steps) == 3 + 2
    assert not (tmp_path / "mine.safetensors.checkpoint").exists()


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(b"", "is truncated"), (b"PK\3\4", "is truncated"), ([1], "not a checkpoint"), ({"version": 4}, "newer than 3")],
)
def test_invalid_checkpoint_is_rejected_and_kept(training, tmp_path, capsys, content, expected_message):
    path = tmp_path / "mine.safetensors.checkpoint"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        torch.save(content, path)
    assert main(training) == 1
    assert expected_message in capsys.readouterr().err
    assert path.exists()


def test_unwritable_output_is_rejected_before_training(training, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trainer.Trainer, "train", None)
    assert main([*training, "--out", str(tmp_path / "color/a.png/mine.safetensors")]) == 1
    assert "Not a directory" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        [*TINY_PUBLISHED, "--rate", "0.003"],
        ["--preset", "benchmark", "--architecture", "widths=[16,16]"],
        ["--preset", "benchmark", "--disparity", "--generated", "0", "--architecture", "widths=[16]"],
    ],
)
def test_bicubic_presets_reduce_validation_error_and_plot_it(training, tmp_path, caplog, arguments):
    assert main([*training, *arguments, "--steps", "50", "--validate", str(tmp_path)]) == 0
    errors = [float(message.split()[-1]) for message in caplog.messages if "validation" in message]
    assert len(errors) == 6
    assert errors[-1] < 0.8 * errors[0]
    assert read_color(tmp_path / "mine.safetensors.loss.png").shape == (600, 720, 3)


def test_paper_preset_has_published_schedule():
    config = TrainingConfig("paper", scales=(4, 4), **PaperObjective.get_defaults(4, False, False))
    assert (config.steps, PaperObjective.get_defaults(16, False, False)["steps"]) == (375_000, 750_000)
    learning_rates = [PaperObjective.get_learning_rate(config, epoch * 1875) for epoch in (0, 99, 100, 150)]
    assert learning_rates == pytest.approx([1e-4, 1e-4, 1e-5, 1e-6])


def run_torchrun(arguments):
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "hcgnet_ros.cli", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert result.stdout.count("Wrote") == 1, result.stderr
    return result.returncode


def test_seed_determines_result_and_two_processes_share_gradients(training, tmp_path):
    def train_output_layer(name, launch=main, seed="0"):
        assert launch([*training, *TINY_PUBLISHED, "--steps", "3", "--seed", seed, "--out", str(tmp_path / name)]) == 0
        return load_single_weights(tmp_path / name).network.output.weight

    single = train_output_layer("single")
    assert torch.equal(single, train_output_layer("repeated"))
    assert (single - train_output_layer("other_seed", seed="1")).abs().max() > 0.01
    # The initial weights are equal, and the second process's batches change the updates.
    assert 1e-7 < (single - train_output_layer("distributed", run_torchrun)).abs().max() < 1e-3


def test_compiled_functions_get_one_set_of_shapes_per_stride(training, monkeypatch):
    shapes = defaultdict(set)

    def record_shapes(function, dynamic):
        def call(*arguments):
            shapes[function].add(tuple(getattr(leaf, "shape", leaf) for leaf in tree_flatten(arguments)[0]))
            return function(*arguments)

        return call

    monkeypatch.setattr(torch, "compile", record_shapes)
    monkeypatch.setattr("hcgnet_ros.data.sensor_batches._REUSE_COUNT", 1)  # Each step has a new scale factor.
    assert main([*training, *TINY_RUN, "--steps", "6", "--compile"]) == 0
    assert len(shapes) == 2
    assert max(map(len, shapes.values())) <= 2  # Each further set would cause a recompilation.


class UnpicklableList(list):
    def __reduce_ex__(self, protocol):
        raise AssertionError("the training data was pickled")


@pytest.mark.compatibility
def test_data_loader_workers_get_no_pickled_copy_of_data():
    config = TrainingConfig("paper", steps=1, learning_rate=1e-4, scales=(4, 4))
    data = TrainingData([[create_box_scene()]], textures=UnpicklableList())
    objective = PaperObjective(build_network({"network": "residual", "widths": [8]}), config, data)
    start_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("forkserver", force=True)  # The default from Python 3.14
    try:
        batch = next(trainer.load_batches(objective, 0, trainer.DistributedContext(torch.device("cpu"))))
    finally:
        multiprocessing.set_start_method(start_method, force=True)
    assert batch.target.shape == (8, 64, 64)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--preset", "paper", "--scale", "3"], "2, 4, 8 or 16"),
        (["--preset", "paper", "--scales", "4", "8"], "needs one integer --scale"),
        (["--preset", "paper", "--init", "sensor"], "holds the realtime network"),
        (["--preset", "paper", "--architecture", "scale=8"], "set the scale factor with --scale"),
        (["--network", "published"], "trains realtime, not --network published"),
        (["--scales", "4", "2"], "must be ascending"),
        (["--generated", "1.5"], "from 0 to 1, got 1.5"),
        (["--seed", "-1"], "must not be negative"),
        (["--disparity"], "benchmark and paper presets only"),
        (["--architecture", "levels=4"], "'levels'"),
        (["--architecture", "hag=2"], "'hag' must be of type bool"),
        (["--architecture", "hag"], "takes NAME=VALUE"),
        (["--init", "sensor", "--architecture", "hag=false"], "--init holds"),
        (["--leave-out", "a"], "leaves nothing"),
        (["--leave-out", "b"], "b is not an image in --data"),
    ],
)
def test_train_rejects_invalid_arguments(training, capsys, arguments, expected_message):
    assert main([*training, *arguments]) == 1
    assert expected_message in capsys.readouterr().err


@pytest.fixture
def fine_tuning(tmp_path):
    """The start of a command that fine-tunes on a stationary recording, with a scale factor of 1.9."""
    _, depth = create_box_scene(90, 120)
    depth *= np.linspace(1, 1.3, 120, dtype=np.float32)
    for index in range(10):
        write_color(tmp_path / f"color/{index}.png", create_texture(90, 120))
        write_depth(tmp_path / f"depth/{index}.png", add_depth_noise(depth, index, 0.006))
    write_scale_factor(tmp_path, 1.9)
    return ["train", "--data", str(tmp_path), "--out", str(tmp_path / "tuned")]


def parse_validation_errors(output):
    return map(float, re.search(r"recording \(%\): (\S+) with the new weights, (\S+) with", output).groups())


def test_fine_tuning_reduces_error_on_unseen_frames(fine_tuning, tmp_path, monkeypatch, capsys, caplog):
    # Without simulated samples, the gain can only come from the recording.
    monkeypatch.setattr("hcgnet_ros.data.sensor_batches._RECORDED_FRACTION", 1)
    init = write_tiny_weights(tmp_path / "init")
    assert main([*fine_tuning, "--generated", "0", "--init", init, "--steps", "20", "--rate", "0.1"]) == 0
    weights = load_single_weights(tmp_path / "tuned")
    assert weights.scales == (1.9, 1.9)
    assert weights.training_command.startswith("first command && hcgnet train")
    after, before = parse_validation_errors(capsys.readouterr().out)
    assert after < 0.8 * before
    assert "WORSE" not in caplog.text


def test_fine_tuning_warns_when_error_rises(fine_tuning, tmp_path, monkeypatch, capsys, caplog):
    init = write_tiny_weights(tmp_path / "init")
    monkeypatch.setattr(
        "hcgnet_ros.training.validation._compute_recording_error",
        lambda frames, device, weights: 1 if tmp_path / "init" in weights else 2,
    )
    assert main([*fine_tuning, "--generated", "0", "--init", init, "--steps", "1"]) == 0
    assert tuple(parse_validation_errors(capsys.readouterr().out)) == (2, 1)
    assert "The new weights are WORSE" in caplog.text


def test_fine_tuning_on_ground_truth_reports_across_scale_range(training, tmp_path, capsys):
    init = write_tiny_weights(tmp_path / "init")
    options = ["--init", init, "--scales", "2", "8", "--steps", "1", "--validate", str(tmp_path)]
    assert main([*training, "--generated", "0", *options]) == 0
    assert re.findall(r"Validation bad pixels at scale (\d)", capsys.readouterr().out) == ["4", "2", "8"]


def test_sensor_metrics_count_each_error_type():
    ground_truth = np.full((40, 40), 2, np.float32)
    occluded = np.zeros((40, 40), bool)
    occluded[20:] = True
    occluded_lr = occluded[::2, ::2].copy()
    simulated = SimulatedDepth(np.where(occluded_lr, np.nan, 2), occluded_lr, occluded)
    output = np.where(occluded, np.nan, ground_truth)
    output[0, :4] = np.nan
    output[1, :4] = 3
    output[39, :8] = 1
    expected = {"wrong": 100 * 16 / 1600, "flying": 100 * 12 / 804, "grown": 1, "invented": 100 * 8 / 640}
    actual = compute_sensor_metrics(output, ground_truth, simulated)
    assert actual == pytest.approx(expected | {"mae_mm": 12000 / 804, "flat_mm": 4000 / 796})


def test_robust_loss_is_zero_without_error_and_symmetric():
    at_tolerance = 0.5 * math.log(23 / 3) + 1
    assert compute_robust_loss(torch.tensor([0, 0.02, -0.02])).tolist() == pytest.approx([0, *[at_tolerance] * 2])


def test_sensor_gradient_loss_counts_tilt_but_not_offset():
    tilt = split_into_cells(torch.arange(8.0).expand(1, 8, 8) / 6000)
    weight = torch.ones_like(tilt)
    assert compute_gradient_loss(tilt, weight) == pytest.approx(math.log(2))
    assert compute_gradient_loss(0.01 * weight, weight) == 0


def test_sensor_costs_rank_false_depth_above_hole_and_add_erasure():
    color = torch.zeros(1, 8, 8, 3)
    ground_truth = torch.full((1, 8, 8), 2.0)
    depth = ground_truth.clone()
    depth[..., 4:] = math.nan
    empty_mask = torch.zeros(1, 8, 8, dtype=torch.bool)
    batch = SensorBatch(color, depth, ground_truth, empty_mask, empty_mask, torch.ones(1), 1)
    inputs = preprocess_inputs(color, depth, build_layout((8, 8), (8, 8), depth.device), 1, True)
    targets = build_targets(batch, inputs)
    assert merge_cells(targets.usable)[0, 0].tolist() == [1] * 6 + [0] * 2
    costs = [merge_cells(cost)[0, 0] for cost in (targets.hole_cost, targets.too_near_cost, targets.too_far_cost)]
    assert [cost[3].item() for cost in costs] == pytest.approx([1.5, 2.3, 2.8], abs=0.01)
    assert [cost[4].item() for cost in costs] == pytest.approx([1, 3.7, 5.7], abs=0.01)
