"""Measures the latency, rate and memory of the pipeline and of each interface, on a synthetic frame."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from hcgnet_ros.geometry.camera import Rig
from hcgnet_ros.io.images import write_color, write_depth
from hcgnet_ros.io.pairing import FilePair
from hcgnet_ros.models.registry import build_network
from hcgnet_ros.offline.file_processing import FileJob, upsample_files
from hcgnet_ros.offline.replay import encode_driver_frame, generate_driver_messages, get_driver_topics
from hcgnet_ros.offline.sample_scene import create_sample_rig, render_sample_frame
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.parameters.presets import Preset
from hcgnet_ros.pipeline.api import Upsampler
from hcgnet_ros.pipeline.outputs import FrameOutputs, Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.pipeline.upsampling import UpsamplingModel, get_compile_mode
from hcgnet_ros.utils.devices import synchronize_device
from hcgnet_ros.utils.memory import get_rss_mb, reset_peak_rss
from hcgnet_ros.utils.types import DepthImage, RgbImage

_PIPELINE_STAGES = {
    "rectify": Output.COLOR,
    "register": Output.REGISTERED_DEPTH,
    "pipeline": Output.COLOR | Output.DEPTH | Output.CLOUD,
}
# The keyword arguments of `Upsampler` for each stage
_UPSAMPLER_STAGES: dict[str, dict[str, Any]] = {
    "upsampler": {},
    "upsampler_plain": {"compile": "off"},
    "upsampler_float32": {"compile": "off", "precision": torch.float32},
}
STAGES = (*_PIPELINE_STAGES, *_UPSAMPLER_STAGES, "upsample", "bag", "node", "node_start", "baseline")
REQUIRED_MODULES = {"bag": "rosbags", "node": "rclpy", "node_start": "rclpy"}
_CAMERA_RATE_HZ = 30
_ROUND_COUNT = 4
_MAX_WRITTEN_PIXELS = 50 * 640 * 480  # Over all frames of the `upsample` or `bag` stage
_BASELINE_REPEATS = {"cpu": 3, "cuda": 20}


class Timing(NamedTuple):
    """The measurements of one stage."""

    durations_s: list[float]
    peak_rss_mb: float  # Of the whole process
    rate_hz: float | None = None  # None means the inverse of the median duration.


class _Frame(NamedTuple):
    color: RgbImage
    depth: DepthImage
    rig: Rig


class _TimedPipeline(Pipeline):
    """Records when each frame starts, so that the intervals include a command's reading and writing."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline.settings, pipeline.model)
        self.start_times_s: list[float] = []

    def process_frame(self, *args: Any, **kwargs: Any) -> FrameOutputs:
        self.start_times_s.append(time.perf_counter())
        return super().process_frame(*args, **kwargs)


def run_benchmark(
    rigs: Sequence[tuple[str, Rig]], stages: Collection[str], settings: Settings, repeats: int
) -> Iterator[dict[str, Any]]:
    """Yield a table row for each named rig and each of `stages`. docs/commands.md describes the stages."""
    compile_mode = get_compile_mode(default="wait")
    model = UpsamplingModel.load(settings.weights, settings.device, compile_mode)
    upsamplers = {
        stage: Upsampler(settings.weights, device=settings.device, **{"compile": compile_mode, **options})
        for stage, options in _UPSAMPLER_STAGES.items()
        if stage in stages
    }
    for input_name, rig in rigs:
        frame = _Frame(*render_sample_frame(rig), rig)
        pipeline = Pipeline(settings, model)
        calls: dict[str, Callable[[], object]] = {
            stage: _create_stream_call(Pipeline(settings, model), frame, outputs)
            for stage, outputs in _PIPELINE_STAGES.items()
            if stage in stages
        }
        registered = pipeline.process_frame(*frame, Output.COLOR | Output.REGISTERED_DEPTH)
        for stage, upsampler in upsamplers.items():
            calls[stage] = partial(upsampler, registered.color, registered.registered_depth)
        timings = _time_calls(calls, model.device, repeats)
        for stage, run_command in (("upsample", _run_upsample_command), ("bag", _run_bag_command)):
            if stage in stages:
                timings[stage] = _time_command(run_command, frame, pipeline, repeats)
        if "node" in stages or "node_start" in stages:
            encoding = "bgra8" if input_name == "azure_kinect" else "rgb8"
            timings["node"], timings["node_start"] = _time_node(frame, encoding, settings, repeats)
        yield from (_format_row(input_name, rig, stage, timings[stage]) for stage in timings if stage in stages)
    if "baseline" in stages:
        rig = create_sample_rig(640, 480, 4, registered=True)
        yield _format_row("registered", rig, "baseline", _time_published_network(rig, model.device))


def _create_stream_call(pipeline: Pipeline, frame: _Frame, outputs: Output) -> Callable[[], object]:
    stamps_ns = count(1, 10**9 // _CAMERA_RATE_HZ)
    return lambda: pipeline.process_frame(*frame, outputs, next(stamps_ns))


def _time_call(call: Callable[[], object], device: torch.device) -> float:
    start_s = time.perf_counter()
    call()
    synchronize_device(device)
    return time.perf_counter() - start_s


def _time_calls(calls: Mapping[str, Callable[[], object]], device: torch.device, repeats: int) -> dict[str, Timing]:
    """Interleave the calls in rounds, so that a change in system load affects all of them equally."""
    timings = {}
    for stage, call in calls.items():
        _time_call(call, device)  # One-time set-up
        reset_peak_rss()
        _time_call(call, device)
        timings[stage] = Timing([], get_rss_mb(peak=True))
    for round_index in range(min(_ROUND_COUNT, repeats)):
        for stage, call in calls.items():
            _time_call(call, device)  # Refills the CPU caches
            timings[stage].durations_s.extend(
                _time_call(call, device) for _ in range(round_index, repeats, _ROUND_COUNT)
            )
    return timings


def _time_command(
    run_command: Callable[[_Frame, Pipeline, int, Path], None], frame: _Frame, pipeline: Pipeline, repeats: int
) -> Timing:
    """Return the intervals between a command's frames, without the first."""
    frame_count = 2 + min(repeats, max(3, _MAX_WRITTEN_PIXELS // frame.color[..., 0].size))
    timed_pipeline = _TimedPipeline(pipeline)
    reset_peak_rss()
    with TemporaryDirectory() as directory:
        run_command(frame, timed_pipeline, frame_count, Path(directory))
    return Timing(np.diff(timed_pipeline.start_times_s[1:]).tolist(), get_rss_mb(peak=True))


def _run_upsample_command(frame: _Frame, pipeline: Pipeline, frame_count: int, directory: Path) -> None:
    inputs = FilePair(directory / "color.jpg", directory / "depth.png")
    write_color(inputs.color, frame.color)
    write_depth(inputs.depth, frame.depth)
    jobs = [FileJob(inputs, {Output.DEPTH: directory / f"{index}.png"}) for index in range(frame_count)]
    upsample_files(jobs, pipeline, frame.rig)


def _run_bag_command(frame: _Frame, pipeline: Pipeline, frame_count: int, directory: Path) -> None:
    from hcgnet_ros.io.bag_reader import open_bag  # rosbags is optional.
    from hcgnet_ros.io.bag_writer import write_recording
    from hcgnet_ros.offline.bag_processing import BagProcessor

    preset = Preset()
    messages = generate_driver_messages([(frame.color, frame.depth)] * frame_count, frame.rig, preset, _CAMERA_RATE_HZ)
    write_recording(directory / "input", get_driver_topics(preset), messages)
    with open_bag(directory / "input") as bag:
        processor = BagProcessor(bag, {name: f"/{topic}" for name, topic in preset.topics.items()}, pipeline)
        processor.write_bag(directory / "output", ("depth/image_rect", "points"), "mcap")


def _time_node(frame: _Frame, encoding: str, settings: Settings, repeats: int) -> tuple[Timing, Timing]:
    """Return the latency from a frame to its cloud, and the time from launch to the first cloud."""
    from hcgnet_ros.ros.node_client import launch_node  # ROS is optional.

    messages = encode_driver_frame(*frame, encoding)
    parameters = {"weights": settings.weights, "device": settings.device, "max_width": settings.max_width}
    launch_time_s = time.monotonic()
    with launch_node("points", parameters, frame.rig.depth_to_color) as client:
        start_up = Timing([client.wait_for_node(messages) - launch_time_s], get_rss_mb(client.pid, peak=True))
        client.stream_frames(messages, min(200, 10 * repeats), _CAMERA_RATE_HZ)  # Until compiled code is loaded
        latencies_s, rate_hz = client.stream_frames(messages, 3 * repeats, _CAMERA_RATE_HZ)
        return Timing(latencies_s, get_rss_mb(client.pid, peak=True), rate_hz), start_up


@torch.inference_mode()
def _time_published_network(rig: Rig, device: torch.device) -> Timing:
    """Time the paper's architecture in eager float32. Its speed does not depend on the weights."""
    network = build_network({"network": "published", "scale": 4}).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    color = torch.rand(1, 3, *rig.color.shape)
    depth = torch.rand(1, 1, *rig.depth.shape)
    reset_peak_rss()
    durations_s = [
        _time_call(lambda: network(color.to(device), depth.to(device)).cpu(), device)
        for _ in range(1 + _BASELINE_REPEATS[device.type])
    ]
    return Timing(durations_s[1:], get_rss_mb(peak=True))


def _format_row(input_name: str, rig: Rig, stage: str, timing: Timing) -> dict[str, Any]:
    median_s, p99_s = np.quantile(timing.durations_s, (0.5, 0.99)).tolist()
    return {
        "size": f"{rig.color.width}x{rig.color.height}",
        "scale": round(rig.color.fx / rig.depth.fx, 2),
        "input": input_name,
        "stage": stage,
        "median_ms": 1000 * median_s,
        "p99_ms": 1000 * p99_s,
        "ns_a_pixel": 1e9 * median_s / (rig.color.width * rig.color.height),
        "rate_hz": timing.rate_hz or 1 / median_s,
        "peak_mb": round(timing.peak_rss_mb),
    }
