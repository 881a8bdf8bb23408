"""Runs a module in eager mode until its compiled form is ready and has given the same result."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor, nn

from hcgnet_ros.compilation.cache import CompiledFunction, can_compile, get_compiled_function
from hcgnet_ros.utils.errors import format_exception
from hcgnet_ros.utils.memory import trim_heap

log = logging.getLogger(__name__)
# Seconds of frames of one size before the cache is read, and before the compiler starts. A short job does neither.
LOAD_DELAY_S = 1.0
COMPILE_DELAY_S = 10.0
_MAX_FRAME_INTERVAL_S = 2.0  # A longer interval is a pause, and counts as this much.
_MAX_SHAPE_COUNT = 8


@dataclass
class _ShapeState:
    """The progress of compilation for one set of input shapes."""

    last_call_time: float = field(default_factory=time.monotonic)
    active_time_s: float = 0
    has_tried_loading: bool = False
    has_tried_compiling: bool = False
    thread: threading.Thread | None = None
    unvalidated: CompiledFunction | None = None
    compiled: CompiledFunction | None = None


class BackgroundCompiledModule:
    """A module from tensors to a tuple of tensors, which is compiled once for each set of input shapes.

    Args:
        name: Of the module, for the log.
        module: It runs on the CPU, and its weights must not change.
        create_test_inputs: Maps real inputs to others of the same shapes, which have edges and holes.
        check_outputs: Takes the compiled and the eager outputs, and raises if they differ.
        wait: Whether the first call for each shape waits for the compiler.
    """

    def __init__(
        self,
        name: str,
        module: nn.Module,
        create_test_inputs: Callable[..., Sequence[Tensor]],
        check_outputs: Callable[[Sequence[Tensor], Sequence[Tensor]], None],
        wait: bool,
    ) -> None:
        self._name = name
        self._module = module
        self._create_test_inputs = create_test_inputs
        self._check_outputs = check_outputs
        self._wait = wait
        self._states: dict[tuple[tuple[int, ...], ...], _ShapeState] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Return the module's outputs."""
        inputs = tuple(tensor.contiguous() for tensor in inputs)  # Compiled code assumes these strides.
        key = tuple(tuple(tensor.shape) for tensor in inputs)
        if key not in self._states:
            self._states = dict(list(self._states.items())[1 - _MAX_SHAPE_COUNT :]) | {key: _ShapeState()}
        state = self._states[key]
        if not state.compiled:
            self._advance_compilation(state, inputs)
        return (state.compiled or self._module)(*inputs)

    def _advance_compilation(self, state: _ShapeState, inputs: Sequence[Tensor]) -> None:
        """Count this frame's time, start loading or compiling when it is due, and validate a finished function."""
        now = time.monotonic()
        state.active_time_s += min(now - state.last_call_time, _MAX_FRAME_INTERVAL_S)
        state.last_call_time = now
        may_compile = self._wait or state.active_time_s > COMPILE_DELAY_S
        may_load = state.active_time_s > LOAD_DELAY_S and not state.has_tried_loading
        is_busy = (state.thread and state.thread.is_alive()) or state.unvalidated
        if (may_compile or may_load) and not state.has_tried_compiling and not is_busy:
            state.has_tried_loading = True
            state.has_tried_compiling = may_compile
            arguments = state, self._create_test_inputs(*inputs), may_compile
            state.thread = threading.Thread(target=self._load_or_compile, args=arguments, daemon=True)
            state.thread.start()
            if self._wait:
                state.thread.join()
        if function := state.unvalidated:  # On this thread, because two frames at once would need the memory of both
            state.unvalidated = None
            with self._fall_back_to_eager():
                test_inputs = self._create_test_inputs(*inputs)
                expected = self._module(*test_inputs)
                trim_heap()  # The buffers of eager mode, which the compiled code cannot reuse
                self._check_outputs(function(*test_inputs), expected)
                state.compiled = function
                log.info("%s now runs compiled", self._name)

    def _load_or_compile(self, state: _ShapeState, inputs: Sequence[Tensor], may_compile: bool) -> None:
        with self._fall_back_to_eager():
            if can_compile():
                state.unvalidated = get_compiled_function(self._module, inputs, may_compile)

    @contextmanager
    def _fall_back_to_eager(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A compiler can fail in any way, and eager mode is always sufficient.
            log.info("%s stays in eager mode: %s", self._name, format_exception(error))
