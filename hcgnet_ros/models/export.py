"""Exports a network to ONNX at one image size, and checks the file with ONNX Runtime."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnx_ir.passes import common as passes
from onnxscript import ir, optimizer
from torch import Tensor, nn
from torch.fx import config as fx_config

from hcgnet_ros.models.registry import ExportSpec
from hcgnet_ros.models.trunk import Trunk
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.image_ops import disable_compiler_hints

_MIN_TORCH_VERSION = "2.9"
_OPSET_VERSION = 18
_INPUT_NAMES = ["color", "depth"]
# Float16 changes the confidence slightly, and the surface of a few pixels at depth edges.
_MIN_AGREEMENT = {torch.float32: 0.999, torch.float16: 0.99}
_CONFIDENCE_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.02}
_DEPTH_TOLERANCE = 1e-3  # Both relative and absolute


class _Float16Trunk(nn.Module):
    """Runs a trunk in float16, between float32 inputs and outputs."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        self.trunk = trunk.half()

    def forward(self, color: Tensor, depth: Tensor) -> Tensor:
        return self.trunk(color.half(), depth.half()).float()


@torch.no_grad()
def export_onnx(
    spec: ExportSpec, path: Path, precision: torch.dtype, report_progress: Callable[[str], object]
) -> float:
    """Write `spec.module` to `path` as ONNX.

    Args:
        spec: The float32 module and its example inputs, whose sizes the file keeps.
        path: The file to write.
        precision: Of the trunk: float32 or float16. Everything else is float32.
        report_progress: Receives a message at the start of each step.

    Returns:
        The fraction of the example's pixels on which ONNX Runtime agrees with torch in float32.

    Raises:
        InputError: If that fraction is too low, or the network or the torch version is not supported.
    """
    if torch.__version__ < _MIN_TORCH_VERSION:
        raise InputError(f"exporting needs torch {_MIN_TORCH_VERSION} or later; this is {torch.__version__}")
    module = _convert_trunk_to_float16(spec.module) if precision == torch.float16 else spec.module
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns that torchvision is absent.

    report_progress("[1/4] Tracing the network")
    # This call also fills the caches of constants with real tensors, before tracing would fill them with fake ones.
    expected = spec.module(*spec.inputs)
    with _reduce_tracing_overhead(), disable_compiler_hints():
        traced = torch.export.export(module, spec.inputs, strict=False)
        report_progress("[2/4] Converting it to ONNX")
        program = torch.onnx.export(
            traced,
            input_names=_INPUT_NAMES,
            output_names=spec.output_names,
            opset_version=_OPSET_VERSION,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        report_progress("[3/4] Folding constants")
        _simplify_model(program.model)
        program.save(path, external_data=False)

    report_progress("[4/4] Checking the file with ONNX Runtime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Errors only. It warns of each float16 constant that it cannot fold on a CPU.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    actual = session.run(None, {name: tensor.numpy() for name, tensor in zip(_INPUT_NAMES, spec.inputs)})
    tolerances = (_DEPTH_TOLERANCE, _CONFIDENCE_TOLERANCE[precision])
    agreement = min(
        float(np.isclose(output, reference.numpy(), _DEPTH_TOLERANCE, tolerance, equal_nan=True).mean())
        for output, reference, tolerance in zip(actual, expected if len(actual) > 1 else [expected], tolerances)
    )
    if agreement < _MIN_AGREEMENT[precision]:
        raise InputError(
            f"the export was discarded: ONNX Runtime agrees with torch on {agreement:.1%} of the pixels, "
            f"and the minimum is {_MIN_AGREEMENT[precision]:.1%}"
        )
    return agreement


def _convert_trunk_to_float16(module: nn.Module) -> nn.Module:
    """Return a copy of `module` in which only the trunk is float16."""
    module = deepcopy(module)
    for network in module.modules():
        if isinstance(trunk := getattr(network, "trunk", None), Trunk):
            network.trunk = _Float16Trunk(trunk)
            return module.eval()
    raise InputError("--float16 needs a network with a trunk, and the published network has none; export it in float32")


def _simplify_model(model: ir.Model) -> None:
    """Fold constants, which also removes the sequence operators that TensorRT lacks, and drop the stack traces.

    The default optimizer also rewrites patterns, which takes ten times as long and which every runtime does itself.
    """
    optimizer.inline(model)
    optimizer.fold_constants(model, output_size_limit=8192)  # Larger constants would be most of the file.
    optimizer.remove_unused_nodes(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)
    passes.NameFixPass()(model)


@contextmanager
def _reduce_tracing_overhead() -> Iterator[None]:
    """Suspend the recording of stack traces, and the cyclic collector, which would rescan the graph repeatedly."""
    was_enabled = gc.isenabled()
    records_no_traces = getattr(fx_config, "do_not_emit_stack_traces", False)  # Older versions lack it.
    gc.disable()
    fx_config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = records_no_traces
        if was_enabled:
            gc.enable()
