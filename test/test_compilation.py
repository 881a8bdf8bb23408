"""The compiled CPU path: its cache, its validation, and the fallback to eager mode."""

import logging
import threading

import numpy as np
import pytest
import torch
from compiled_stubs import ScaleAndOffset
from scenes import add_depth_noise, create_box_scene, downsample_image

from hcgnet_ros import Upsampler
from hcgnet_ros.compilation import background, cache
from hcgnet_ros.compilation.compiler_process import pad_by_concatenation

COLOR, TRUE_DEPTH = create_box_scene(98, 133)
DEPTH = add_depth_noise(downsample_image(TRUE_DEPTH, 2.9))
needs_compiler = pytest.mark.skipif(not cache.can_compile(), reason="compiling needs g++ and torch 2.9")


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caplog.set_level(logging.INFO, "hcgnet_ros")


def create_small_module(wait=True):
    return background.BackgroundCompiledModule(
        "The module", ScaleAndOffset(), lambda depth: [depth], torch.testing.assert_close, wait
    )


def install_stub_compiler(monkeypatch, get_compiled_function):
    monkeypatch.setattr(background, "can_compile", lambda: True)
    monkeypatch.setattr(background, "get_compiled_function", get_compiled_function)


@needs_compiler
def test_small_module_is_compiled_and_loaded_from_cache(monkeypatch, caplog):
    depth = torch.from_numpy(DEPTH)
    for run_count in (1, 2):
        torch.testing.assert_close(create_small_module()(depth), ScaleAndOffset()(depth))
        assert caplog.text.count("now runs compiled") == run_count
        monkeypatch.setattr(cache, "_run_compiler", None)


@pytest.mark.slow
@needs_compiler
def test_compiled_network_agrees_with_eager_mode_on_another_frame(upsampler, caplog):
    depth = DEPTH.copy()
    depth[5:15, 5:15] = np.nan
    actual = Upsampler(device="cpu", compile="wait")(COLOR, depth)
    assert "now runs compiled" in caplog.text
    assert np.isnan(actual[22:36, 22:36]).all()
    assert np.isclose(actual, upsampler(COLOR, depth), rtol=0.002, equal_nan=True).mean() > 0.998


@needs_compiler
def test_failing_compiler_leaves_eager_mode_and_no_files(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CXX", "false")
    assert create_small_module()(torch.ones(1)) == (2, 2)
    assert "stays in eager mode" in caplog.text
    assert not list(tmp_path.glob("hcgnet_ros/*"))


@pytest.mark.compatibility
def test_missing_compiler_leaves_eager_mode(upsampler, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    np.testing.assert_array_equal(Upsampler(device="cpu", compile="wait")(COLOR, DEPTH), upsampler(COLOR, DEPTH))
    assert not list(tmp_path.glob("hcgnet_ros/*"))


def scale_first_pixels(image, factor):
    """Scale 0.3 % of the pixels."""
    return image * torch.where(torch.arange(image.numel()).view_as(image) < 0.003 * image.numel(), factor, 1)


@pytest.mark.parametrize(
    ("corrupt", "is_accepted"),
    [
        (lambda depth, confidence: (depth * 1.0001, confidence), True),
        (lambda depth, confidence: (scale_first_pixels(depth, 1.02), confidence), False),
        (lambda depth, confidence: (depth, scale_first_pixels(confidence, 0.9)), False),
        (lambda depth, confidence: (depth.nan_to_num(2), confidence), False),
        (lambda depth, confidence: (depth * torch.nan, confidence), False),
    ],
)
def test_compiled_code_is_validated_on_edges_and_holes_for_any_input(monkeypatch, caplog, corrupt, is_accepted):
    install_stub_compiler(monkeypatch, lambda module, *_: lambda *inputs: corrupt(*module(*inputs)))
    Upsampler(device="cpu", compile="wait")(COLOR, np.full((98, 133), np.nan, np.float32))
    assert ("now runs compiled" in caplog.text, "stays in eager mode" in caplog.text) == (is_accepted, not is_accepted)


@pytest.mark.parametrize("margins", [[0, 3], [1, 1, 1, 1], [0, 0, 2, 0], [0, 0, 0, 0]])
def test_pad_by_concatenation_equals_constant_padding(margins):
    image = torch.rand(2, 3, 5)
    assert pad_by_concatenation(image, margins, 7).equal(torch.nn.functional.pad(image, margins, value=7))


def test_frames_continue_during_compilation_and_validation_runs_on_their_thread(monkeypatch):
    is_compiled = threading.Event()
    caller_ids = set()
    initial_threads = set(threading.enumerate())

    def run_compiled(depth):
        caller_ids.add(threading.get_ident())
        return ScaleAndOffset()(depth)

    monkeypatch.setattr(background, "LOAD_DELAY_S", -1)
    install_stub_compiler(monkeypatch, lambda *_: is_compiled.wait() and run_compiled)
    module = create_small_module(wait=False)
    assert [module(torch.ones(1))[0] for _ in range(3)] == [2, 2, 2]
    [compiler_thread] = set(threading.enumerate()) - initial_threads
    is_compiled.set()
    compiler_thread.join()
    assert not caller_ids
    module(torch.ones(1))
    assert caller_ids == {threading.get_ident()}


@pytest.mark.parametrize("fault", [None, "corrupt", "writable file", "writable directory"])
def test_cache_never_loads_a_corrupt_or_world_writable_entry(monkeypatch, fault):
    monkeypatch.setattr(cache, "_run_compiler", lambda module, inputs, path: path.write_bytes(b"code" * 100))
    monkeypatch.setattr(cache, "_load_package", lambda path: path)
    arguments = ScaleAndOffset(), [torch.ones(1)]
    entry = cache.get_compiled_function(*arguments, may_compile=True)
    if fault == "corrupt":
        entry.write_bytes(b"code" * 50 + bytes(8) + b"code" * 48)
    elif fault:
        (entry if fault == "writable file" else entry.parent).chmod(0o777)
    assert cache.get_compiled_function(*arguments, may_compile=False) == (None if fault else entry)
    assert entry.exists() == (not fault)
