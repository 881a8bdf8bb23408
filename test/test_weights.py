"""Weights files, the registry's interface, and `load_network`. Run this file to record the shipped weights' outputs."""

import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from hcgnet_ros.models.convolutional import inference
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scenes import create_box_scene, downsample_image

from hcgnet_ros import Upsampler, load_network
from hcgnet_ros.models.blocks import AAP, HAG, LDE, MCE
from hcgnet_ros.models.paper import residual
from hcgnet_ros.models.paper.bicubic import get_resamplers
from hcgnet_ros.models.registry import build_network, create_descriptor
from hcgnet_ros.models.trunk import AFP
from hcgnet_ros.models.weights import Weights, find_weights, load_weights, save_weights, select_weights
from hcgnet_ros.utils.errors import InputError

pytestmark = pytest.mark.compatibility

TEST_DIRECTORY = Path(__file__).parent
SHIPPED_PATH = find_weights("sensor")[0]
with safe_open(SHIPPED_PATH, "pt") as file:
    METADATA = file.metadata()


def test_shipped_weights_have_complete_metadata():
    shipped = load_weights("sensor")
    assert METADATA["format_version"] == "2"
    assert sum(path.stat().st_size for path in shipped) < 6e6
    for scale in (0.9, 2, 3.4, 8, 16):
        min_scale, max_scale = shipped[select_weights(scale, shipped)].scales
        assert min_scale <= scale <= max_scale
    for weights in shipped.values():
        assert weights.training_command.startswith("hcgnet train ")
        assert {type(module) for module in weights.network.modules()} >= {LDE, HAG, AFP, MCE, AAP}


def compute_shipped_outputs():
    inputs = np.load(TEST_DIRECTORY / "released/outputs.npz")
    upsample = Upsampler(device="cpu", precision=torch.float32).with_confidence
    return {name: np.stack(upsample(inputs["color"], inputs[name])) for name in ("depth_1.2", "depth_4")}


def test_shipped_weights_give_their_recorded_outputs():
    expected = np.load(TEST_DIRECTORY / "shipped.npz")
    for name, actual in compute_shipped_outputs().items():
        # Another CPU may break a near tie the other way.
        assert np.isclose(actual, expected[name], rtol=1e-3, atol=1e-3, equal_nan=True).mean() > 0.999


def test_find_weights_lists_only_the_files_of_that_name():
    assert [path.stem for path in find_weights("benchmark")] == ["benchmark-x4", "benchmark-x8", "benchmark-x16"]


@pytest.mark.parametrize(("scale", "expected"), [(0.5, "fine"), (2.9, "fine"), (4, "coarse"), (40, "coarse")])
def test_select_weights_takes_the_closest_range(scale, expected):
    weights_by_path = {"coarse": Weights(None, (3.4, 16), ""), "fine": Weights(None, (0.9, 3.4), "")}
    assert select_weights(scale, weights_by_path) == expected


def test_saving_preserves_the_tensors(tmp_path):
    save_weights(tmp_path / "copy", load_weights(SHIPPED_PATH)[SHIPPED_PATH])
    torch.testing.assert_close(load_file(tmp_path / "copy"), load_file(SHIPPED_PATH), rtol=0, atol=0)


def replace_architecture_fields(**changes):
    return {**METADATA, "architecture": json.dumps(json.loads(METADATA["architecture"]) | changes)}


@pytest.mark.parametrize(
    ("metadata", "tensors", "expected_message"),
    [
        (None, {}, "no format version"),
        (METADATA | {"format_version": "3"}, {}, "format 3 is newer"),
        (replace_architecture_fields(network="unet"), {}, "'unet' is unknown"),
        (replace_architecture_fields(hag=2), {}, "'hag' must be of type bool, got int 2"),
        (replace_architecture_fields(widths=[10**6] * 3), {}, "widths must be integers from 1 to 512"),
        (replace_architecture_fields(widths=[512] * 3), {}, "does not match its own metadata"),
        (METADATA, {"head.bias": torch.tensor([torch.nan])}, "head.bias holds NaN"),
    ],
)
def test_load_weights_rejects_invalid_contents(tmp_path, metadata, tensors, expected_message):
    save_file(load_file(SHIPPED_PATH) | tensors, tmp_path / "invalid.safetensors", metadata)
    with pytest.raises(InputError, match=f"invalid.safetensors.*{expected_message}"):
        load_weights(tmp_path / "invalid.safetensors")


@pytest.mark.parametrize("length", [0, 100, -100])
def test_load_weights_rejects_a_truncated_file(tmp_path, length):
    (tmp_path / "weights").write_bytes(SHIPPED_PATH.read_bytes()[:length])
    with pytest.raises(InputError, match="is truncated"):
        load_weights(tmp_path / "weights")


@pytest.mark.parametrize(("name", "expected"), [("residual", torch.bfloat16), ("published", torch.float32)])
def test_move_to_device_keeps_only_the_published_network_in_float32(name, expected):
    descriptor = create_descriptor(build_network({"network": name}))
    assert descriptor.move_to_device(torch.device("cpu"), torch.bfloat16) == expected
    assert {parameter.dtype for parameter in descriptor.network.parameters()} == {expected}


@pytest.mark.parametrize("is_capturing", [False, True])
def test_residual_network_keeps_the_matrices_that_a_cuda_graph_reads(monkeypatch, is_capturing):
    monkeypatch.setattr(residual, "_is_capturing_graph", lambda _: is_capturing)
    network = build_network({"network": "residual", "widths": [4]})
    network(torch.rand(1, 3, 24, 24), torch.rand(1, 1, 6, 6))
    matrix = weakref.ref(get_resamplers(6, 6, 4, torch.device("cpu")).downsample.rows)
    get_resamplers.cache_clear()
    assert (matrix() is not None) == is_capturing


@pytest.mark.parametrize("name", ["sensor", "benchmark"])
def test_load_network_has_one_calling_convention(name):
    color, ground_truth = create_box_scene()
    depth = torch.from_numpy(downsample_image(ground_truth, 4))[None, None] / 4
    with torch.no_grad():
        output = load_network(name, scale=4)(torch.from_numpy(color).permute(2, 0, 1)[None] / 255, depth)
    assert output.shape == (1, 1, 240, 320)
    assert np.isclose(4 * output[0, 0], ground_truth, rtol=0.02).mean() > 0.9


if __name__ == "__main__":
    recorded = {name: outputs.astype(np.float16) for name, outputs in compute_shipped_outputs().items()}
    np.savez_compressed(TEST_DIRECTORY / "shipped.npz", **recorded)
