"""The GPU path: on meta tensors and stubs everywhere, and on CUDA where there is a device."""

import logging

import numpy as np
import pytest
import torch
from published_checkpoints import create_smoothing_tensors
from scenes import AZURE_COLOR, AZURE_DEPTH, AZURE_TF

from hcgnet_ros.filters.temporal import compute_grid_stride
from hcgnet_ros.geometry.camera import Rig, Transform
from hcgnet_ros.models.weights import load_weights
from hcgnet_ros.offline.sample_scene import render_room
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.cuda_graph import GraphedFunction
from hcgnet_ros.pipeline.outputs import Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.pipeline.processor import FrameProcessor, FrameResult, FrameTensors
from hcgnet_ros.pipeline.upsampling import UpsamplingModel, check_device
from hcgnet_ros.pipeline.validation import MismatchError, check_agreement
from hcgnet_ros.utils.errors import InputError

RIG = Rig(AZURE_COLOR, AZURE_DEPTH, Transform.from_quaternion(*AZURE_TF[2:]).inverse())
CPU = torch.device("cpu")


@pytest.fixture(params=["sensor", "benchmark", "published"])
def weights(request, tmp_path):
    if request.param != "published":
        return request.param
    torch.save(create_smoothing_tensors(4), tmp_path / "x4.pth")
    return str(tmp_path / "x4.pth")


@pytest.mark.parametrize("is_camera_moving", [False, True])
def test_frame_processor_never_synchronizes_with_the_host(weights, is_camera_moving):
    """Meta tensors hold no data, so a synchronization, a data-dependent shape or a CPU tensor raises."""
    model = UpsamplingModel(load_weights(weights), torch.device("meta"), precision=torch.float16)
    settings = Settings(max_depth=5, min_confidence=0.5, max_width=1024, cloud_stride=1)
    geometry = Pipeline(settings, model).get_geometry(RIG)
    roi_shape = geometry.roi_camera.shape
    stride = compute_grid_stride(roi_shape)
    with torch.device("meta"):
        inputs = FrameTensors(
            color=torch.empty(720, 1280, 4, dtype=torch.uint8),
            depth=torch.empty(576, 640),
            rotation=torch.empty(3, 3),
            too_near=torch.empty(roi_shape, dtype=torch.uint8),
            previous_depth=torch.empty(roi_shape),
            previous_confidence=torch.empty(roi_shape),
            pixel_classes=torch.empty(roi_shape, dtype=torch.uint8)[::stride, ::stride],
            camera_motion=torch.empty(4, 4),
        )
    requested = Output.DEPTH | Output.DEPTH_MM | Output.CONFIDENCE_UINT8 | Output.MASK | Output.CLOUD
    with torch.inference_mode():
        outputs = FrameProcessor(geometry, model, settings, requested, "bgra", is_camera_moving)(inputs).outputs
    assert [(tensor.is_meta, tensor.shape[:2]) for tensor in outputs.values()] == [(True, (576, 1024))] * 5


def capture_correctly(function, inputs):
    return function


def capture_constant(function, inputs):
    result = function(inputs)
    return lambda _: result


def fail_to_capture(function, inputs):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("wait", [False, True])
@pytest.mark.parametrize("capture", [capture_correctly, capture_constant, fail_to_capture])
def test_graph_is_used_only_if_it_agrees_with_eager_mode(monkeypatch, caplog, capture, wait):
    caplog.set_level(logging.INFO, "hcgnet_ros")
    monkeypatch.setattr("hcgnet_ros.pipeline.cuda_graph.capture_graph", capture)
    function = GraphedFunction(lambda inputs: FrameResult({Output.DEPTH: 2 * inputs.depth}), wait)
    for value in (1.0, 2.0, 3.0, 4.0):
        result = function(FrameTensors(torch.zeros(9, 9, 3), torch.full((9, 9), value)))
        assert result.outputs[Output.DEPTH][0, 0] == 2 * value
        assert len(caplog.records) == (wait or value > 2)
    assert ("stays in eager mode" in caplog.text) == (capture is not capture_correctly)


def test_outputs_without_valid_pixels_agree():
    empty = torch.full((4, 4), torch.nan)
    check_agreement(empty, empty, 0)
    with pytest.raises(MismatchError):
        check_agreement(empty, torch.ones(4, 4), 0.5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a missing GPU stands in for a broken one")
def test_broken_gpu_falls_back_with_auto_and_fails_with_cuda(monkeypatch, caplog):
    monkeypatch.setattr("hcgnet_ros.pipeline.upsampling.select_device", lambda _: torch.device("cuda"))
    assert UpsamplingModel.load("sensor", "auto").device == CPU
    assert "Running on the CPU, because device 'cuda' fails its check" in caplog.text
    with pytest.raises(InputError, match="fails its check against the CPU"):
        UpsamplingModel.load("sensor", "cuda")


def test_device_check_detects_wrong_results(monkeypatch):
    loaded = load_weights("sensor")
    check_device(loaded, CPU, torch.float32)
    upsample = UpsamplingModel.upsample
    factors = iter([1.02, 1])
    monkeypatch.setattr(UpsamplingModel, "upsample", lambda *args, **kw: [upsample(*args, **kw)[0] * next(factors)])
    with pytest.raises(MismatchError, match="differs"):
        check_device(loaded, CPU, torch.float32)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_cuda_graph_agrees_with_the_cpu(weights, caplog):
    caplog.set_level(logging.INFO, "hcgnet_ros")
    frame = render_room(RIG.color, Transform())[0], render_room(RIG.depth, RIG.depth_to_color)[1], RIG
    outputs = Output.COLOR | Output.DEPTH | Output.CONFIDENCE_UINT8 | Output.CLOUD
    settings = Settings(weights=weights, device="cpu", cloud_stride=2)
    expected = Pipeline(settings).process_frame(*frame, outputs)
    actual = Pipeline(settings, UpsamplingModel.load(weights, "cuda", "wait")).process_frame(*frame, outputs)
    assert "now runs as a CUDA graph" in caplog.text
    assert np.isclose(actual.color, expected.color, atol=4).mean() > 0.999
    assert np.isclose(actual.depth, expected.depth, rtol=0.005, equal_nan=True).mean() > 0.995
    assert np.isclose(actual.cloud[..., :3], expected.cloud[..., :3], atol=0.02, equal_nan=True).mean() > 0.995
