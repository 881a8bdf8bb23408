"""The on-disk cache of compiled modules, and their loader."""

import ctypes
import hashlib
import logging
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_void_p
from functools import cache, lru_cache
from pathlib import Path
from zipfile import ZipFile

import torch
from safetensors.torch import save
from torch import Tensor, nn

log = logging.getLogger(__name__)
CompiledFunction = Callable[..., Sequence[Tensor]]
_MIN_TORCH_VERSION = "2.9"
_MAX_ENTRY_COUNT = 32
_compiler_lock = threading.Lock()
_get_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_void_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_create_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))


def can_compile() -> bool:
    """Return whether this torch and a C++ compiler can compile a module."""
    return torch.__version__ >= _MIN_TORCH_VERSION and bool(shutil.which(os.environ.get("CXX", "g++")))


def get_compiled_function(module: nn.Module, inputs: Sequence[Tensor], may_compile: bool) -> CompiledFunction | None:
    """Load `module` for inputs like these from the cache, or else compile it if `may_compile`, or else return None.

    An entry's file name is a hash of everything that determines its code, and then a checksum of its content.
    """
    directory = _prepare_cache_directory()
    weights = save({name: tensor.contiguous() for name, tensor in module.state_dict().items()})
    signature = repr((module, [(tensor.shape, tensor.dtype) for tensor in inputs])).encode()
    key = _compute_digest(_describe_environment() + signature + weights)
    for path in directory.glob(f"{key}-*.pt2"):
        if _is_private(path) and path.stem == f"{key}-{_compute_digest(path.read_bytes())}":
            path.touch()
            return _load_package(path)
        log.warning("Deleted %s, which is corrupt or writable by other users", path)
        path.unlink()
    if not may_compile:
        return None
    with _compiler_lock, tempfile.TemporaryDirectory(prefix=".unfinished-", dir=directory) as build_directory:
        package = Path(build_directory, "module.pt2")
        _run_compiler(module, inputs, package)
        package.chmod(0o600)
        path = package.replace(directory / f"{key}-{_compute_digest(package.read_bytes())}.pt2")
    for stale in sorted(directory.glob("*.pt2"), key=os.path.getmtime)[:-_MAX_ENTRY_COUNT]:
        stale.unlink(missing_ok=True)
    return _load_package(path)


def _prepare_cache_directory() -> Path:
    """Return the cache directory. It holds executable code, so it is emptied if other users could write to it."""
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hcgnet_ros"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if directory.stat().st_uid != os.geteuid():
        raise PermissionError(f"{directory} belongs to another user; set XDG_CACHE_HOME to a directory that you own")
    if not _is_private(directory):
        log.warning("Emptied %s, which was writable by other users", directory)
        directory.chmod(0o700)
        for path in directory.glob("*.pt2"):
            path.unlink()
    return directory


def _is_private(path: Path) -> bool:
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@cache
def _describe_environment() -> bytes:
    """Return the torch version, the CPU's instruction sets and this package's source, on which the code depends."""
    cpu_features = re.findall(rb"^(?:flags|Features).*", Path("/proc/cpuinfo").read_bytes(), re.MULTILINE)[:1]
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(b"".join([torch.__version__.encode(), *cpu_features, *sources])).digest()


def _run_compiler(module: nn.Module, inputs: Sequence[Tensor], output_path: Path) -> None:
    """Compile in a child process, because the compiler holds the GIL for a long time and keeps its memory."""
    job_path = output_path.with_suffix(".job")
    torch.save((module, list(inputs)), job_path)
    with subprocess.Popen(
        [sys.executable, "-m", "hcgnet_ros.compilation.compiler_process", str(job_path), str(output_path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        cwd=output_path.parent,
        start_new_session=True,
    ) as process:
        assert process.stdout
        output = process.stdout.read()
        if process.wait():
            raise RuntimeError(output.decode(errors="replace").strip()[-250:])


@lru_cache(maxsize=_MAX_ENTRY_COUNT)  # A library is never unloaded, so it must not be loaded twice.
def _load_package(path: Path) -> CompiledFunction:
    with ZipFile(path) as package:
        [library] = (name for name in package.namelist() if name.endswith(".so"))
        # A package with this JSON file calls back into torch's own loader for some operators.
        if library.removesuffix(".so") + ".json" not in package.namelist():
            with tempfile.TemporaryDirectory(dir=path.parent) as directory:
                return _SharedLibraryFunction(ctypes.CDLL(package.extract(library, directory)))
    from torch._inductor import aoti_load_package  # This import takes a second.

    function: CompiledFunction = aoti_load_package(str(path), run_single_threaded=True)
    return function


class _SharedLibraryFunction:
    """Calls AOTInductor's C interface without the GIL. torch's loader holds it, which blocks a node for each frame."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._model = c_void_p()
        self._output_count = c_size_t()
        _check_status(library.AOTInductorModelContainerCreateWithDevice(byref(self._model), c_size_t(1), b"cpu", None))
        weakref.finalize(self, library.AOTInductorModelContainerDelete, self._model).atexit = False
        _check_status(library.AOTInductorModelContainerGetNumOutputs(self._model, byref(self._output_count)))

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(list(inputs))
        input_handles = (c_void_p * len(inputs))(*(_get_pointer(capsule, None) for capsule in capsules))
        output_handles = (c_void_p * self._output_count.value)()
        arguments = input_handles, c_size_t(len(inputs)), output_handles, self._output_count, None, None
        _check_status(self._library.AOTInductorModelContainerRun(self._model, *arguments))
        capsules = [_create_capsule(handle, None, None) for handle in output_handles]
        return tuple(torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(capsules))


def _check_status(status: int) -> None:
    if status:  # The interface gives no cause, and validated code can only fail to allocate.
        raise MemoryError("the compiled code failed, probably for lack of memory")
