"""The paper's network, its authors' checkpoints, and the adapter that runs fixed-scale networks on sensor depth."""

import os
import pickle
import zipfile

import cv2
import numpy as np
import pytest
import torch
from published_checkpoints import create_reference_tensors, create_smoothing_tensors
from scenes import create_box_scene, create_texture, downsample_image

from hcgnet_ros import Upsampler, load_network
from hcgnet_ros.cli.main import main
from hcgnet_ros.io.images import read_depth, write_color, write_depth
from hcgnet_ros.models.blocks import AAP, HAG, LDE, MCE
from hcgnet_ros.models.paper import published
from hcgnet_ros.models.registry import build_network, create_descriptor
from hcgnet_ros.models.weights import Weights, save_weights
from hcgnet_ros.utils.errors import InputError

COLOR, GROUND_TRUTH = create_box_scene()


@pytest.fixture
def checkpoint_path(tmp_path):
    torch.save(create_smoothing_tensors(8), tmp_path / "nyu_x8.pth")
    return tmp_path / "nyu_x8.pth"


@pytest.mark.parametrize(("scale", "prefix"), [(2, ""), (4, "module."), (8, ""), (16, "")])
def test_converted_checkpoint_matches_the_reference_outputs(reference, tmp_path, scale, prefix):
    tensors = {prefix + name: tensor for name, tensor in create_reference_tensors(reference, scale).items()}
    torch.save(tensors, tmp_path / "x.pth")
    network = load_network(tmp_path / "x.pth")
    vectors = np.load(reference / f"x{scale}.npz")
    (tmp_path / "x.pth").unlink()
    with torch.no_grad():
        output = network(torch.from_numpy(vectors["color"]), torch.from_numpy(vectors["depth"]))
    np.testing.assert_allclose(output, vectors["output"], rtol=0, atol=2e-6)
    assert {type(module) for module in network.modules()} >= {LDE, HAG, MCE, AAP}


@pytest.mark.parametrize(
    "changes", [{}, {"levels": 4}, {"levels": 1}, {"projections": 3}, {"lde": False}, {"lde": False, "hag": False}]
)
def test_each_configuration_uses_all_parameters_and_round_trips(tmp_path, changes):
    network = build_network({"network": "published", "scale": 2, "width": 4, **changes})
    inputs = torch.rand(1, 3, 12, 10), torch.rand(1, 1, 6, 5)
    output = network(*inputs)
    output.sum().backward()
    assert all(weight.grad is not None for weight in network.parameters())
    save_weights(tmp_path / "saved.pth", Weights(network, (2, 2), ""))
    assert torch.equal(load_network(tmp_path / "saved.pth")(*inputs), output)


def test_network_rejects_inputs_of_another_scale(checkpoint_path):
    with pytest.raises(InputError, match="at scale 8"):
        load_network(checkpoint_path)(torch.rand(1, 3, 16, 16), torch.rand(1, 1, 4, 4))


@pytest.mark.parametrize("weights", ["checkpoint", "benchmark"])
@pytest.mark.parametrize(
    ("size", "scale_factor"), [((240, 320), 8), ((237, 315), 8), ((240, 320), 2.9), ((240, 320), 20)]
)
def test_adapter_keeps_meters_and_holes_without_flying_pixels(checkpoint_path, weights, size, scale_factor):
    color, ground_truth = create_box_scene(*size)
    depth = downsample_image(ground_truth, scale_factor, 3)  # INTER_AREA creates flying pixels at the edges.
    depth[: len(depth) // 10] = 0
    output = Upsampler(checkpoint_path if weights == "checkpoint" else weights)(color, depth)
    assert output.shape == size
    assert np.isnan(output[:16]).all()
    assert output[120, 160] == pytest.approx(1, rel=0.02)
    assert np.nanmedian(output[200:]) == pytest.approx(3, rel=0.005)
    assert np.isfinite(output[48:]).mean() > 0.75
    # A pixel whose 3x3 depth pixels all lie on the box is on it, whatever the network predicts.
    margin = 2 * round(max(scale_factor, 8))
    np.testing.assert_allclose(
        output[cv2.erode((ground_truth == 1).view(np.uint8), np.ones((2 * margin + 1,) * 2)) > 0], 1, rtol=0.025
    )
    assert weights != "benchmark" or np.isclose(output[ground_truth == 1], 1, rtol=0.025).mean() > 0.75
    assert not ((output > 1.1) & (output < 2.9)).any()


@pytest.mark.parametrize("value", [np.nan, 2.0])
def test_adapter_preserves_constant_depth(checkpoint_path, value):
    depth = np.full((30, 40), value, np.float32)
    np.testing.assert_allclose(Upsampler(checkpoint_path)(COLOR, depth), np.full((240, 320), value), rtol=1e-5)


def test_upsample_command_loads_a_checkpoint_and_rejects_another_scale(checkpoint_path, tmp_path, capsys):
    write_color(tmp_path / "c.png", COLOR)
    write_depth(tmp_path / "d.png", downsample_image(GROUND_TRUTH, 8))
    files = [f"--{name}={tmp_path / name[0]}.png" for name in ("color", "depth", "out")]
    assert main(["upsample", *files, "--weights", str(checkpoint_path), "--scale", "4"]) == 1
    assert f"scale 4 contradicts weights {checkpoint_path}, which are for scale 8" in capsys.readouterr().err
    assert main(["upsample", *files, "--weights", str(checkpoint_path), "--scale", "8"]) == 0
    assert read_depth(tmp_path / "o.png")[120, 160] == 1


def test_node_loads_a_checkpoint(harness, checkpoint_path):
    from ros_harness import FakeCamera, get_points

    from hcgnet_ros.offline.sample_scene import create_sample_rig

    harness.start_node(f"weights:={checkpoint_path}")
    harness.subscribe_outputs("points")
    camera = FakeCamera(COLOR, downsample_image(GROUND_TRUTH, 8), create_sample_rig(320, 240, 8, registered=True))
    z = get_points(harness.wait_for_outputs(camera)["points"])[..., 2]
    assert z[120, 160] == pytest.approx(1)
    assert not ((z > 1.1) & (z < 2.9)).any()
    assert "which are for scale 8" in harness.set_parameter("scale", 4).reason


@pytest.mark.parametrize("scale", [2, 16])
def test_tiling_leaves_no_seam(monkeypatch, scale):
    torch.manual_seed(0)
    network = build_network({"network": "published", "scale": scale, "width": 2, "projections": 2})
    for name, weight in network.named_parameters():  # So that distant pixels contribute, as they do after training
        if weight.ndim == 4 and not name.startswith("output"):
            weight.data *= 1.5
    network.output.bias.data += 0.5 - network.output.bias.data
    rows, columns = {2: (230, 330), 16: (66, 60)}[scale]
    color = torch.from_numpy(create_texture(rows * scale, columns * scale)).permute(2, 0, 1)[None] / 255
    depth = torch.rand(1, 1, rows, columns)
    tile_shapes = []
    with torch.no_grad():
        expected = network(color, depth).clamp(0, 1)
        monkeypatch.setattr(published, "_MAX_TILE_VALUE_COUNT", 2 * {2: 300, 16: 800}[scale] ** 2)
        network.register_forward_pre_hook(lambda _, inputs: tile_shapes.append(inputs[0].shape))
        difference = create_descriptor(network).run_network(color, depth) - expected
    assert len(tile_shapes) >= 4
    assert difference.abs().max() < 0.01 * expected.std()


def test_legacy_file_format_loads_only_if_torch_reads_it_safely(checkpoint_path):
    torch.save(create_smoothing_tensors(8), checkpoint_path, _use_new_zipfile_serialization=False)
    try:
        torch.load(checkpoint_path, weights_only=True)
    except pickle.UnpicklingError:  # As in torch 2.16
        with pytest.raises(InputError, match=r"format from before torch 1\.6.*convert it with"):
            load_network(checkpoint_path)
    else:
        assert load_network(checkpoint_path).architecture.scale == 8


class _DirectoryCreator:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return os.mkdir, (str(self._path),)


def test_loader_never_runs_pickled_code(tmp_path):
    torch.save({"weight": _DirectoryCreator(tmp_path / "executed")}, tmp_path / "invalid.pth")
    with pytest.raises(InputError, match=r"invalid\.pth.*pickled code is never run"):
        load_network(tmp_path / "invalid.pth")
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"output_conv.conv.bias": None}, "no tensor 'output_conv.conv.bias'"),
        ({"output_conv.conv.bias": torch.tensor([torch.nan])}, "holds NaN"),
        ({"output_conv.conv.bias": torch.zeros(3)}, "size mismatch"),
        ({"output_conv.conv.bias": torch.zeros(1).expand(10**12)}, "claim far more"),
        ({"r1_1.down1.conv.weight": torch.zeros(2, 2, 7, 7)}, "2, 4, 8 or 16, not 3"),
        ({"epoch": 3}, "other than a state_dict"),
    ],
)
def test_loader_rejects_invalid_checkpoints(tmp_path, changes, expected_message):
    tensors = create_smoothing_tensors(8) | changes
    torch.save({name: value for name, value in tensors.items() if value is not None}, tmp_path / "invalid.pth")
    with pytest.raises(InputError, match=f"(?s)invalid.pth.*{expected_message}"):
        load_network(tmp_path / "invalid.pth")


@pytest.mark.parametrize("length", [0, 3, 1000, -100])
def test_loader_rejects_a_truncated_checkpoint(checkpoint_path, length):
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"nyu_x8\.pth.*(truncated|not a torch file)"):
        load_network(checkpoint_path)


def test_loader_rejects_a_checkpoint_that_expands_too_much(checkpoint_path):
    with zipfile.ZipFile(checkpoint_path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("nyu_x8/data/big", bytes(10**7))
    with pytest.raises(InputError, match="unpacks to far more"):
        load_network(checkpoint_path)
