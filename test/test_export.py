"""`hcgnet export`. Only one test runs an export, because tracing takes many seconds."""

import numpy as np
import pytest
import torch

from hcgnet_ros.cli.main import main
from hcgnet_ros.models.realtime.estimates import NeighborOutputs
from hcgnet_ros.models.registry import build_network
from hcgnet_ros.models.weights import Weights, load_weights, save_weights
from hcgnet_ros.offline.sample_scene import create_sample_rig, render_sample_frame

pytest.importorskip("onnxscript")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

# Operators that docs/operators.md of onnx/onnx-tensorrt lists as supported by TensorRT 11.5. Check any new one there.
TENSORRT_OPERATORS = """
    Abs Add And AveragePool Cast Clip Concat Conv Div Equal Exp Expand Floor Gather GatherElements Greater IsInf IsNaN
    Less Log MatMul Max Min Mul Neg Not Or Pad Pow Reciprocal ReduceMax ReduceSum Relu Reshape Resize Round Sigmoid Sign
    Slice Split Squeeze Sub Transpose Unsqueeze Where Identity ScatterElements
"""


def test_float16_export_matches_torch_and_suits_tensorrt(tmp_path, capsys):
    torch.manual_seed(0)
    network = build_network({"network": "realtime", "widths": [8], "output_width": 8})
    for head in (network.head, network.place_head, network.cell_head):
        torch.nn.init.normal_(head.weight, std=0.05)  # Otherwise they are 0, and the trunk has no effect.
    network.head.bias.data.view(-1, 16)[NeighborOutputs._fields.index("keep_logit")] = 10
    save_weights(tmp_path / "weights", Weights(network, (1, 16), ""))
    path = tmp_path / "network.onnx"
    options = ["--size=133x98", "--depth-size=46x34", "--float16", f"--weights={tmp_path / 'weights'}", f"--out={path}"]
    assert main(["export", *options]) == 0
    assert "[4/4]" in capsys.readouterr().err

    color, depth = render_sample_frame(create_sample_rig(133, 98, 2.9, registered=True), phase=0.3)
    depth[5:15, 5:15] = 0
    depth[20, 20:23] = np.nan, np.inf, -1
    inputs = {"color": color[None].astype(np.float32), "depth": depth[None]}
    actual = onnxruntime.InferenceSession(path).run(["upsampled", "confidence"], inputs)
    [weights] = load_weights(tmp_path / "weights").values()
    with torch.no_grad():
        expected = weights.descriptor.upsample(torch.from_numpy(color)[None], torch.from_numpy(depth)[None])
    assert 0.9 < np.isfinite(actual[0]).mean() < 1
    assert np.isclose(actual[0], expected[0], rtol=1e-3, equal_nan=True).mean() > 0.999
    assert np.isclose(actual[1], expected[1], atol=0.01).mean() > 0.999

    graph = onnx.load(path).graph
    assert {node.op_type for node in graph.node} <= set(TENSORRT_OPERATORS.split())
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    types |= {initializer.name: initializer.data_type for initializer in graph.initializer}
    assert not set(types.values()) & {onnx.TensorProto.UINT8, onnx.TensorProto.INT16, onnx.TensorProto.DOUBLE}
    assert {types[node.input[1]] for node in graph.node if node.op_type == "Conv"} == {onnx.TensorProto.FLOAT16}
    head = [node for node in graph.node if node.op_type == "MatMul"][-1]
    assert types[head.output[0]] == onnx.TensorProto.FLOAT


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--depth-size=16x12", "--scale=4"], "not both"),
        (["--depth-size=20x15"], "exactly 4 times"),
        (["--float16"], "the published network has none"),
    ],
)
def test_export_rejects_invalid_options(tmp_path, capsys, options, expected_message):
    save_weights(tmp_path / "weights", Weights(build_network({"network": "published", "width": 2}), (4, 4), ""))
    path = tmp_path / "network.onnx"
    assert main(["export", "--size=64x48", f"--weights={tmp_path / 'weights'}", f"--out={path}", *options]) == 1
    assert expected_message in capsys.readouterr().err
    assert not path.exists()


def test_export_keeps_an_existing_file(tmp_path, capsys):
    (tmp_path / "network.onnx").write_text("existing")
    assert main(["export", f"--out={tmp_path / 'network.onnx'}"]) == 1
    assert "exists" in capsys.readouterr().err
    assert (tmp_path / "network.onnx").read_text() == "existing"
