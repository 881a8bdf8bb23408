"""Runs the pipeline on image files."""

import logging
import math
import operator
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from hcgnet_ros.geometry.camera import Rig
from hcgnet_ros.io.filesystem import check_disk_space
from hcgnet_ros.io.images import read_color, read_depth, write_color, write_depth
from hcgnet_ros.io.pairing import FilePair, list_pairs
from hcgnet_ros.io.ply import write_ply
from hcgnet_ros.messages.throttle import LogThrottle
from hcgnet_ros.pipeline.frame_geometry import create_registered_rig
from hcgnet_ros.pipeline.outputs import FrameOutputs, Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.utils.errors import InputError

log = logging.getLogger(__name__)
_WRITERS = {Output.DEPTH: write_depth, Output.CLOUD: write_ply, Output.PREVIEW: write_color}


class FileJob(NamedTuple):
    """The input files of one frame, and the file for each of DEPTH, CLOUD and PREVIEW that is requested."""

    inputs: FilePair
    outputs: Mapping[Output, Path]


def list_file_jobs(color: Path, depth: Path, targets: Mapping[Output, Path], depth_suffix: str) -> list[FileJob]:
    """Return one job for two files. For two directories, return one for each pair, with `targets` as directories."""
    if not color.is_dir() and not depth.is_dir():
        if color.resolve() == depth.resolve():
            raise InputError(f"--color and --depth are the same file, {color}")
        return [FileJob(FilePair(color, depth), targets)]
    suffixes = {Output.DEPTH: depth_suffix, Output.CLOUD: ".ply", Output.PREVIEW: ".png"}
    return [
        FileJob(pair, {output: path / (pair.color.stem + suffixes[output]) for output, path in targets.items()})
        for pair in list_pairs(color, depth)
    ]


def check_output_paths(jobs: Sequence[FileJob], other_inputs: Iterable[Path]) -> None:
    """Raise `InputError` if an output would overwrite an input or another output, or cannot be written."""
    used_paths = {path.resolve() for paths in (other_inputs, *(job.inputs for job in jobs)) for path in paths}
    for path in (path for job in jobs for path in job.outputs.values()):
        if path.resolve() in used_paths:
            raise InputError(f"{path} would overwrite an input or another output")
        used_paths.add(path.resolve())
    for path in jobs[0].outputs.values():
        check_disk_space(path)


def upsample_files(
    jobs: Sequence[FileJob], pipeline: Pipeline, rig: Rig | None, focal_length_px: float | None = None
) -> None:
    """Process the jobs in order. Without a `rig`, the depth must be registered, and `focal_length_px` applies."""
    throttle = LogThrottle(10)
    with ThreadPoolExecutor(1) as writer:  # Encoding a large PNG takes as long as computing its depth.
        pending_write = writer.submit(lambda: None)
        for inputs, outputs in tqdm(jobs, unit="frame", disable=len(jobs) == 1):
            color = read_color(inputs.color)
            depth = read_depth(inputs.depth, pipeline.settings.depth_unit, too_near=-math.inf)
            try:
                if rig:
                    frame_rig = rig.rescale_to_image(color, depth)
                else:
                    frame_rig = create_registered_rig(color.shape, depth.shape, focal_length_px)
            except InputError as error:
                raise InputError(f"{inputs.color} and {inputs.depth}: {error}") from error
            frame = pipeline.process_frame(color, depth, frame_rig, reduce(operator.or_, outputs))
            if (warning := pipeline.status.warning) and throttle.should_log(warning, time.monotonic()):
                log.warning("%s: %s", inputs.depth, warning)
            pending_write.result()
            pending_write = writer.submit(_write_outputs, frame, outputs)
        pending_write.result()


def _write_outputs(frame: FrameOutputs, paths: Mapping[Output, Path]) -> None:
    for output, path in paths.items():
        _WRITERS[output](path, frame.arrays[output])
