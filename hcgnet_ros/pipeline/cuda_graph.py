"""Replays all kernels of a frame as one CUDA graph, which removes the cost of launching them one by one."""

import logging
from collections.abc import Callable

import torch

from hcgnet_ros.pipeline.processor import FrameResult, FrameTensors
from hcgnet_ros.pipeline.validation import check_agreement, create_test_images
from hcgnet_ros.utils.errors import format_exception

log = logging.getLogger(__name__)
FrameFunction = Callable[[FrameTensors], FrameResult]
_WARM_UP_COUNT = 2  # Libraries select kernels and fill caches in the first calls, which a graph cannot hold.


def capture_graph(function: FrameFunction, inputs: FrameTensors) -> FrameFunction:
    """Return a function that replays `function`. Its results are valid until its next call."""
    buffers = FrameTensors._make(None if tensor is None else tensor.clone() for tensor in inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(inputs.color.device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = function(buffers)

    def replay_graph(inputs: FrameTensors) -> FrameResult:
        for buffer, tensor in zip(buffers, inputs):
            if buffer is not None and tensor is not None:
                buffer.copy_(tensor, non_blocking=True)
        graph.replay()
        return result

    return replay_graph


class GraphedFunction:
    """Runs `function` in eager mode at first, and then as a CUDA graph if that gives the same result."""

    def __init__(self, function: FrameFunction, wait: bool) -> None:
        """With `wait`, the first frame warms up and captures the graph. Otherwise the third one captures it."""
        self._eager = function  # It also keeps alive the weights and the maps that the graph reads.
        self._function = function
        self._wait = wait
        self._call_count = 0

    def __call__(self, inputs: FrameTensors) -> FrameResult:
        """Process a frame. The shapes and the set of `inputs` must be the same in every call."""
        while self._wait and self._call_count < _WARM_UP_COUNT:
            self._eager(inputs)
            self._call_count += 1
        if self._call_count == _WARM_UP_COUNT:
            try:
                self._function = self._capture_and_check(inputs)
                log.info("The frame now runs as a CUDA graph")
            except RuntimeError as error:
                log.warning("The frame stays in eager mode, because its CUDA graph failed: %s", format_exception(error))
        self._call_count += 1
        return self._function(inputs)

    def _capture_and_check(self, inputs: FrameTensors) -> FrameFunction:
        """Check on other images than the captured ones, so that a value which was frozen into the graph shows."""
        replay_graph = capture_graph(self._eager, inputs)
        color, depth = create_test_images(inputs.color.shape, inputs.depth.shape)
        test_inputs = inputs._replace(color=color.to(inputs.color.device), depth=depth.to(inputs.depth.device))
        actual = replay_graph(test_inputs).outputs
        for key, expected in self._eager(test_inputs).outputs.items():
            check_agreement(actual[key], expected)
        return replay_graph
