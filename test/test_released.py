"""Weights and checkpoints of past releases. `outputs.npz` has release 0.2.0's outputs, and `2-outputs.npz` 0.3.0's."""

import copy
import shutil

import numpy as np
import pytest
import torch
from released_formats import (
    CHECKPOINT_ARGUMENTS,
    FORMAT_2_OUTPUTS,
    FORMAT_2_WEIGHTS,
    RATIOS,
    RELEASED,
    RUN_ARGUMENTS,
    STRIDE_CASES,
    compute_subsampled_output,
)

from hcgnet_ros import Upsampler
from hcgnet_ros.cli.main import main
from hcgnet_ros.models.weights import load_weights, save_weights
from hcgnet_ros.training.optimizer import Optimizer

pytestmark = pytest.mark.compatibility

FORMAT_1_WEIGHTS = {"1": RELEASED / "1.safetensors", "0.2.0": RELEASED / "1-from-0.2.0.safetensors"}


def assert_matches_recorded_output(path, name, scale_factor):
    recorded = np.load(RELEASED / "outputs.npz")
    actual = Upsampler(path, device="cpu", precision=torch.float32)(
        recorded["color"], recorded[f"depth_{scale_factor}"]
    )
    np.testing.assert_allclose(actual, recorded[f"{name}_{scale_factor}"], rtol=1e-4)


@pytest.mark.parametrize("name", FORMAT_1_WEIGHTS)
@pytest.mark.parametrize("scale_factor", [1.2, 4])
def test_format_1_weights_reproduce_recorded_output_also_after_saving(tmp_path, name, scale_factor):
    assert_matches_recorded_output(FORMAT_1_WEIGHTS[name], name, scale_factor)
    save_weights(tmp_path / "again", load_weights(FORMAT_1_WEIGHTS[name])[FORMAT_1_WEIGHTS[name]])
    assert_matches_recorded_output(tmp_path / "again", name, scale_factor)


@pytest.fixture
def disable_relief_filter(monkeypatch):
    """Release 0.3.0 returned the network's output without the relief filter."""
    monkeypatch.setattr(
        "hcgnet_ros.models.realtime.inference.restore_relief", lambda output, confidence, *_: (output, confidence)
    )


def compute_format_2_agreement(weights_path, stride, scale_factor):
    """Return the fraction of output values that equal the recorded ones."""
    recorded = np.load(FORMAT_2_OUTPUTS)
    actual = compute_subsampled_output(weights_path, recorded, stride, scale_factor)
    return np.isclose(actual, recorded[f"output_{stride}_{scale_factor}"], rtol=1e-4, atol=1e-5, equal_nan=True).mean()


@pytest.mark.parametrize("stride", STRIDE_CASES)
@pytest.mark.parametrize("scale_factor", RATIOS)
@pytest.mark.usefixtures("disable_relief_filter")
def test_format_2_weights_reproduce_recorded_output(stride, scale_factor):
    # On another CPU, rounding may change the result of a near tie.
    assert compute_format_2_agreement(FORMAT_2_WEIGHTS, stride, scale_factor) > 0.995


@pytest.mark.parametrize("zeroed_module", [None, "trunk", "head", "place_head", "cell_head"])
@pytest.mark.usefixtures("disable_relief_filter")
def test_format_2_output_survives_saving_and_depends_on_each_module(tmp_path, zeroed_module):
    [weights] = load_weights(FORMAT_2_WEIGHTS).values()
    if zeroed_module:
        for parameter in weights.network.get_submodule(zeroed_module).parameters():
            torch.nn.init.zeros_(parameter)
    save_weights(tmp_path / "copy", weights)
    assert (compute_format_2_agreement(tmp_path / "copy", 1, RATIOS[0]) > 0.995) == (zeroed_module is None)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("1", ["--init", str(FORMAT_1_WEIGHTS["1"])]),
        ("2", ["--architecture", "widths=[8,8]", "output_width=8"]),
        # In that release, `sensor` named weights without planes.
        ("2", ["--init", "sensor", "--architecture", "widths=[8,8]", "output_width=8"]),
        *((f"3-{network}", arguments) for network, arguments in CHECKPOINT_ARGUMENTS.items()),
    ],
)
def test_released_checkpoint_resumes_with_optimizer_state(training, tmp_path, monkeypatch, capsys, name, arguments):
    """Each run was interrupted after two steps of three."""
    states_before_step = []
    run_step = Optimizer.step

    def record_state_and_step(optimizer, *step_arguments):
        states_before_step.append(copy.deepcopy(optimizer.state_dict()))
        run_step(optimizer, *step_arguments)

    monkeypatch.setattr(Optimizer, "step", record_state_and_step)
    shutil.copy(RELEASED / f"{name}.checkpoint", tmp_path / "mine.safetensors.checkpoint")
    assert main([*training, *arguments, *RUN_ARGUMENTS]) == 0
    assert "| 2/3" in capsys.readouterr().err
    [weights] = load_weights(tmp_path / "mine.safetensors").values()
    stored = torch.load(RELEASED / f"{name}.checkpoint", weights_only=True)
    rounding = 1e-3 if weights.descriptor.stored_precision == torch.float16 else 0
    torch.testing.assert_close(dict(weights.network.state_dict()), dict(stored["network"]), rtol=rounding, atol=1e-5)
    [restored] = states_before_step
    assert restored.keys() == stored["optimiser"].keys()
    for optimizer_name, expected in stored["optimiser"].items():
        assert expected["state"]
        torch.testing.assert_close(restored[optimizer_name]["state"], expected["state"], rtol=0, atol=0)


def test_format_1_weights_keep_their_head_when_planes_are_added(training, tmp_path):
    options = ["--architecture", "planes=true", "--steps", "1", "--rate", "1e-6"]
    assert main([*training, "--init", str(FORMAT_1_WEIGHTS["0.2.0"]), *options]) == 0
    [old], [new] = (load_weights(path).values() for path in (FORMAT_1_WEIGHTS["0.2.0"], tmp_path / "mine.safetensors"))
    assert (old.network.architecture.planes, new.network.architecture.planes) == (False, True)
    torch.testing.assert_close(new.network.head.weight, old.network.head.weight, rtol=0, atol=1e-5)
