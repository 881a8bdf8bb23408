"""Runs the node's synchronizer and pipeline on every frame of a bag, in constant memory."""

import logging
import posixpath
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cv2
from tqdm import tqdm

from hcgnet_ros.io.bag_reader import BagReader, get_topic
from hcgnet_ros.io.bag_writer import BagCopy, open_bag_writer
from hcgnet_ros.io.calibration import write_camera, write_scale_factor
from hcgnet_ros.io.filesystem import check_disk_space, write_atomically
from hcgnet_ros.io.images import write_color, write_depth
from hcgnet_ros.io.visualization import open_video_writer
from hcgnet_ros.messages.fields import Message, MessageFields
from hcgnet_ros.messages.frames import CameraMessages, RgbdMessages
from hcgnet_ros.messages.synchronizer import RgbdSynchronizer
from hcgnet_ros.messages.throttle import LogThrottle
from hcgnet_ros.messages.topics import (
    COLOR_INFO,
    DEPTH_CLOUD_TOPICS,
    DEPTH_IMAGE,
    DEPTH_INFO,
    FRAME_TOPICS,
    OUTPUT_MESSAGE_TYPES,
    TF_STATIC_TOPIC,
    TF_TOPIC,
)
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.frame_geometry import compute_scale_factor
from hcgnet_ros.pipeline.outputs import Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.utils.errors import InputError

log = logging.getLogger(__name__)
_PRIMING_MESSAGE_COUNTS = {COLOR_INFO: 1, DEPTH_INFO: 1, TF_TOPIC: 300, TF_STATIC_TOPIC: 100}


def create_primed_synchronizer(bag: BagReader, topics: Mapping[str, str], settings: Settings) -> RgbdSynchronizer:
    """Return a synchronizer that has the first CameraInfo and TF messages, which may be recorded after images."""
    synchronizer = RgbdSynchronizer(topics, settings)
    for name, limit in _PRIMING_MESSAGE_COUNTS.items():
        for _, time_ns, message in bag.read_messages([topics.get(name, name)], limit):
            synchronizer.add_message(name, message, time_ns)
    return synchronizer


class BagProcessor:
    """Processes a bag once, with `write_bag` or `export_dataset`. A frame with invalid input is logged and skipped.

    Args:
        bag: The input.
        topics: The absolute topic for each of the node's inputs.
        pipeline: Its settings also configure the synchronizer.

    Attributes:
        frame_count: Frames that were written.
        corrected_count: Those with a rotation correction.
        warning_count: Those for which the pipeline gave a warning, such as for misalignment.
    """

    def __init__(self, bag: BagReader, topics: Mapping[str, str], pipeline: Pipeline) -> None:
        self._bag = bag
        self._pipeline = pipeline
        self._synchronizer = create_primed_synchronizer(bag, topics, pipeline.settings)
        self._throttle = LogThrottle(10)
        self._last_error = ""
        self._depth_cloud_count = 0
        self.frame_count = 0
        self.corrected_count = 0
        self.warning_count = 0

    @property
    def skipped_count(self) -> int:
        """Synchronized pairs that were not written."""
        return self._synchronizer.pair_count - self.frame_count

    @property
    def unpaired_count(self) -> int:
        """Images of the slower stream that had no matching image."""
        return self._synchronizer.unpaired_count

    def write_bag(
        self, path: Path, outputs: Collection[str], storage: str, namespace: str = "", video_path: Path | None = None
    ) -> None:
        """Write a copy of the bag with `outputs`, keys of OUTPUT_MESSAGE_TYPES, under `namespace`/depth_sr."""
        topics = {output: posixpath.join("/", namespace, "depth_sr", output) for output in outputs}
        if existing := [topic for topic in topics.values() if topic in self._bag.topic_types]:
            raise InputError(f"the bag already has {existing[0]}; process the original recording")
        check_disk_space(path, sum(file.stat().st_size for file in self._bag.files))
        frame_outputs = [output for output in FRAME_TOPICS if output in topics or (video_path and output == "preview")]
        cloud_outputs = [output for output in DEPTH_CLOUD_TOPICS if output in topics]
        topic_types = {topic: f"sensor_msgs/msg/{OUTPUT_MESSAGE_TYPES[output]}" for output, topic in topics.items()}
        with ExitStack() as stack:
            if video_path:
                rate_hz = self._bag.estimate_rate_hz(self._synchronizer.topics[DEPTH_IMAGE])
                write_video_frame = stack.enter_context(open_video_writer(video_path, rate_hz))
            temporary_path = stack.enter_context(write_atomically(path))
            copy = BagCopy(self._bag.reader, stack.enter_context(open_bag_writer(temporary_path, storage)), topic_types)

            def write_messages(messages: Mapping[str, MessageFields], time_ns: int) -> None:
                for output, fields in messages.items():
                    if output in topics:
                        copy.add_message(topics[output], time_ns, fields)

            def write_frame(frame: RgbdMessages, time_ns: int) -> None:
                messages = frame.compute_messages(self._pipeline, frame_outputs)
                write_messages(messages, time_ns)
                if video_path:
                    write_video_frame(messages["preview"]["data"].reshape(messages["preview"]["height"], -1, 3))

            def write_depth_clouds(depth: CameraMessages, time_ns: int) -> None:
                write_messages(depth.compute_clouds(cloud_outputs, self._pipeline.settings), time_ns)
                self._depth_cloud_count += 1

            self._process_messages(write_frame, write_depth_clouds if cloud_outputs else None, copy)
            self._check_output(self.frame_count if frame_outputs else self._depth_cloud_count)

    def export_dataset(self, directory: Path) -> None:
        """Write training data: the registered measured depth as ground truth, and the color at its resolution."""
        cameras = set()
        scale_factors = set()
        with write_atomically(directory) as temporary_directory:

            def write_frame(frame: RgbdMessages, _: int) -> None:
                inputs = frame.decode_images(self._pipeline.settings.depth_unit)
                outputs = self._pipeline.process_frame(*inputs, Output.COLOR | Output.REGISTERED_DEPTH, frame.stamp_ns)
                height, width = outputs.registered_depth.shape
                cameras.add(outputs.camera.resize(width, height))
                scale_factors.add(compute_scale_factor(outputs.color.shape, (height, width)))
                name = f"{self.frame_count:06d}.png"
                color = cv2.resize(outputs.color, (width, height), interpolation=cv2.INTER_AREA)
                write_color(temporary_directory / "color" / name, color)
                write_depth(temporary_directory / "depth" / name, outputs.registered_depth)

            self._process_messages(write_frame)
            self._check_output(self.frame_count)
            if len(cameras) == 1:
                write_camera(temporary_directory / "color.yaml", cameras.pop())
            write_scale_factor(temporary_directory, min(scale_factors))

    def _process_messages(
        self,
        on_frame: Callable[[RgbdMessages, int], None],
        on_depth: Callable[[CameraMessages, int], None] | None = None,
        copy: BagCopy | None = None,
    ) -> None:
        """Call `on_frame` for each synchronized pair and `on_depth` for each depth image, with the current bag time."""
        synchronizer = self._synchronizer
        time_ns = 0
        for name, message, time_ns in self._read_inputs(copy):
            self._process_frames(on_frame, synchronizer.add_message(name, message, time_ns), time_ns)
            if on_depth and name == DEPTH_IMAGE and (depth := synchronizer.get_depth_messages(message, time_ns)):
                with self._skip_invalid_frame():
                    on_depth(depth, time_ns)
        self._process_frames(on_frame, synchronizer.flush(), time_ns)

    def _read_inputs(self, copy: BagCopy | None) -> Iterator[tuple[str, Message, int]]:
        """Yield the input name, content and time of each message that the node needs, and copy all messages."""
        bag = self._bag
        topics = {**self._synchronizer.topics, TF_STATIC_TOPIC: TF_STATIC_TOPIC, TF_TOPIC: TF_TOPIC}
        for connection, time_ns, data in tqdm(bag.read_serialized(), total=bag.count_messages(), unit="message"):
            names = [name for name, topic in topics.items() if topic == get_topic(connection)]
            if names == [TF_TOPIC] and self._synchronizer.pair_count and not self._synchronizer.needs_tf:
                names = []
            message = bag.deserialize(connection, time_ns, data) if names else None
            if names and message is None:
                continue
            try:
                if copy:
                    copy.copy_message(connection, time_ns, bag.strip_trailer(connection, data))
            except InputError:
                bag.record_corrupt_message(connection, time_ns)
            yield from ((name, message, time_ns) for name in names)

    def _process_frames(
        self, on_frame: Callable[[RgbdMessages, int], None], frames: list[RgbdMessages], time_ns: int
    ) -> None:
        for frame in frames:
            with self._skip_invalid_frame():
                on_frame(frame, time_ns)
                self.frame_count += 1
                self.corrected_count += self._pipeline.status.alignment_corrected
                if warning := self._pipeline.status.warning:
                    self.warning_count += 1
                    self._log_warning("Bad output", warning)
        if duplicate_error := self._synchronizer.duplicates.get_error(time_ns):
            self._log_warning("Skipped frames", duplicate_error)

    def _check_output(self, output_count: int) -> None:
        if output_count:
            return
        self._bag.raise_for_loss()
        error_message = self._last_error or self._synchronizer.last_error or self._synchronizer.describe_match_failure()
        raise InputError(f"no frame could be processed: {error_message}")

    @contextmanager
    def _skip_invalid_frame(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._last_error = str(error)
            self._log_warning("Skipped a frame", self._last_error)

    def _log_warning(self, title: str, error_message: str) -> None:
        if self._throttle.should_log(error_message, time.monotonic()):
            log.warning("%s: %s", title, error_message)
