"""The process that compiles one module. Its arguments are JOB and OUTPUT, and it exits when its standard input closes.

The compiler settings change only rounding, and a torch that lacks one of them only gives slower code.
"""

import math
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

_INDUCTOR_OPTIONS = {
    "freezing": True,  # Prepacks the weights, and fuses activations into convolutions.
    "cpp.dynamic_threads": True,
    # With these, all arithmetic on a pixel fuses into one loop.
    "max_fusion_size": 512,
    "cpp.max_horizontal_fusion_size": 512,
    "cpp.enable_floating_point_contract_flag": "fast",
    "pick_loop_orders": False,
    "realize_reads_threshold": 8,  # Recomputing a mask is faster than storing it as bytes.
    "assert_indirect_indexing": False,  # Every index comes from a `Layout`, or is clamped.
    "compile_threads": 1,
}


def pad_by_concatenation(image: Tensor, margins: list[int], value: float = 0) -> Tensor:
    """Pad with a constant. Inductor then writes the image directly into the result, without masked loads."""
    for dimension, before, after in zip(range(-1, -image.ndim - 1, -1), margins[::2], margins[1::2]):
        if before or after:
            shapes = [list(image.shape), list(image.shape)]
            shapes[0][dimension] = before
            shapes[1][dimension] = after
            image = torch.cat([image.new_full(shapes[0], value), image, image.new_full(shapes[1], value)], dimension)
    return image


def _patch_inductor() -> None:
    with suppress(ImportError, AttributeError):
        from torch._inductor import decomposition
        from torch._inductor.codegen.cpp import CppVecOverrides

        decomposition.decompositions[torch.ops.aten.constant_pad_nd.default] = pad_by_concatenation
        # This approximation is inlined. A call to the exact function spills every vector register.
        CppVecOverrides.exp2 = staticmethod(lambda x: f"({x} * decltype({x})({math.log(2)})).exp_u20()")  # type: ignore[method-assign]


def _exit_with_parent(build_directory: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(build_directory, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # The group holds only this process and the compilers that it started.


def main(job_path: Path, output_path: Path) -> None:
    """Compile the module and the example inputs in `job_path`, which the parent process has just written."""
    os.nice(10)
    threading.Thread(target=_exit_with_parent, args=(job_path.parent,), daemon=True).start()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(job_path.parent / "inductor")
    from torch._inductor import aoti_compile_and_package

    module, inputs = torch.load(job_path, weights_only=False)
    _patch_inductor()
    with torch.no_grad():
        program = torch.export.export(module, tuple(inputs), strict=False)
        aoti_compile_and_package(program, package_path=str(output_path), inductor_configs=_INDUCTOR_OPTIONS)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
