"""Reads ROS 1 and ROS 2 bags through `rosbags`, and counts the messages that cannot be read."""

import logging
import posixpath
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from rosbags.highlevel import AnyReader
from rosbags.interfaces import Connection
from tqdm import tqdm

from hcgnet_ros.io.bag_writer import TYPESTORE
from hcgnet_ros.utils.errors import InputError, format_exception

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd  # A dependency of rosbags before Python 3.14

log = logging.getLogger(__name__)
IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_MIN_SKIP_NS = 1_000_000
_REPAIR_HINTS = {
    ".mcap": "Repair each file with `mcap recover FILE -o NEW_FILE`, then run `ros2 bag reindex DIRECTORY`",
    ".db3": "Repair each file with `sqlite3 FILE .recover | sqlite3 NEW_FILE`, then run `ros2 bag reindex DIRECTORY`",
    ".bag": "Repair a copy of it with `rosbag reindex FILE`",
}


class BagReader:
    """An open bag. Topic names are absolute, and times are receive times in nanoseconds.

    Reading skips unreadable messages. Call `raise_for_loss` afterwards to report them.

    Attributes:
        reader: The underlying `rosbags` reader.
        files: The storage files.
        storage: The storage plugin for a copy of this bag, "mcap" or "sqlite3".
        topic_types: The message type of each topic that has messages.
    """

    def __init__(self, path: Path, reader: AnyReader, files: list[Path], open_error: str = "") -> None:
        self.reader = reader
        self.files = files
        self._path = path
        self._format = _get_format(files[0]) if files else ".db3"
        self.storage = "mcap" if self._format == ".mcap" else "sqlite3"  # Humble has no MCAP plugin by default.
        self.topic_types = {get_topic(each): each.msgtype for each in reader.connections if each.msgcount}
        self._error = open_error
        self._missing_counts: dict[str, int] = {}
        self._corrupt_messages: set[tuple[str, int]] = set()

    def count_messages(self, topics: Collection[str] | None = None) -> int:
        """Return the number of messages that the index lists for `topics`, or for all topics."""
        return sum(connection.msgcount for connection in self._select_connections(topics))

    def read_serialized(self, topics: Collection[str] | None = None) -> Iterator[tuple[Connection, int, bytes]]:
        """Yield the connection, time and bytes of each readable message on `topics`, or on all topics."""
        connections = self._select_connections(topics)
        missing_counts = dict.fromkeys(map(get_topic, connections), 0)
        for connection in connections:
            missing_counts[get_topic(connection)] += connection.msgcount
        start_ns = None
        last_ns = self.reader.start_time
        skip_ns = _MIN_SKIP_NS
        while connections and (start_ns is None or start_ns < self.reader.end_time):
            try:
                for connection, last_ns, data in self.reader.messages(connections, start_ns):
                    missing_counts[get_topic(connection)] -= 1
                    skip_ns = _MIN_SKIP_NS
                    yield connection, last_ns, data
                break
            except MemoryError:
                raise
            except Exception as error:  # Each storage plugin and decompressor has its own exception types.
                self._error = self._error or format_exception(error)
                start_ns = max(last_ns, start_ns or 0) + skip_ns  # Seek past the corrupt chunk.
                skip_ns += skip_ns // 4
        self._missing_counts |= missing_counts

    def read_messages(self, topics: Collection[str], limit: int | None = None) -> Iterator[tuple[str, int, Any]]:
        """Yield the topic, time and deserialized content of the valid messages among the first `limit`."""
        total = self.count_messages(topics)
        messages = self.read_serialized(topics)
        if limit is not None:
            total = min(total, limit)  # Asking for one message too many would scan the rest of the bag.
            messages = islice(messages, total)
        for connection, time_ns, data in tqdm(messages, " ".join(topics), total, leave=False, unit="message", delay=2):
            if (message := self.deserialize(connection, time_ns, data)) is not None:
                yield get_topic(connection), time_ns, message

    def read_cdr(self, topics: Collection[str]) -> Iterator[tuple[str, int, bytes]]:
        """Yield the topic, time and ROS 2 serialization of each valid message. The types must be standard ones."""
        for connection, time_ns, data in self.read_serialized(topics):
            if self.deserialize(connection, time_ns, data) is None:
                continue
            if not self.reader.is2:
                data = bytes(TYPESTORE.ros1_to_cdr(self.strip_trailer(connection, data), connection.msgtype))
            yield get_topic(connection), time_ns, bytes(data)

    def read_first_message(self, topic: str) -> Any:
        """Return the first valid message on `topic`, or None."""
        return next((message for _, _, message in self.read_messages([topic])), None)

    def deserialize(self, connection: Connection, time_ns: int, data: bytes) -> Any:
        """Return the message, or None after recording it as corrupt."""
        try:
            return self.reader.deserialize(self.strip_trailer(connection, data), connection.msgtype)
        except Exception:  # Corrupt bytes can raise any exception type.
            self.record_corrupt_message(connection, time_ns)
            return None

    def strip_trailer(self, connection: Connection, data: bytes) -> bytes:
        """Remove the depth unit that RealSense Viewer appends to a serialized ROS 1 image."""
        if self.reader.is2 or connection.msgtype != IMAGE_TYPES[0]:
            return data
        offset = 12  # seq and stamp
        for fixed_size in (8, 5, 0):  # The fixed-size fields after frame_id, encoding and data
            offset += 4 + int.from_bytes(data[offset : offset + 4], "little") + fixed_size
        return data[:offset]

    def read_trailer_depth_unit(self, topic: str) -> float:
        """Return the depth unit in meters that RealSense Viewer appended to the first image on `topic`, or 0."""
        for connection, _, data in islice(self.read_serialized([topic]), 1):
            trailer = data[len(self.strip_trailer(connection, data)) :]
            if len(trailer) == 4:
                return float(struct.unpack("<f", trailer)[0])
        return 0

    def estimate_rate_hz(self, topic: str) -> float:
        """Return the rate of the first 30 messages on `topic`, or 0 if they span no time."""
        times_ns = [time_ns for _, time_ns, _ in islice(self.read_serialized([topic]), 30)]
        duration_ns = times_ns[-1] - times_ns[0] if times_ns else 0
        return 1e9 * (len(times_ns) - 1) / duration_ns if duration_ns > 0 else 0

    def record_corrupt_message(self, connection: Connection, time_ns: int) -> None:
        """Count a message as lost, once however often it is read."""
        self._corrupt_messages.add((get_topic(connection), time_ns))

    def raise_for_loss(self) -> None:
        """Raise `InputError` if the bag is incomplete, or if any message read so far was lost."""
        total = max(_read_metadata_count(self._path), self.reader.message_count)
        lost_count = total - self.reader.message_count + len(self._corrupt_messages)
        lost_count += sum(max(count, 0) for count in self._missing_counts.values())
        if not (lost_count or self._error):
            return
        cause = f" ({self._error})" if self._error else ""
        loss = (
            f"{lost_count} of {total} messages were lost" if lost_count else "an unknown number of messages were lost"
        )
        raise InputError(f"{self._path} is corrupt or incomplete{cause}: {loss}. {_REPAIR_HINTS[self._format]}")

    def _select_connections(self, topics: Collection[str] | None) -> list[Connection]:
        return [each for each in self.reader.connections if topics is None or get_topic(each) in topics]


def get_topic(connection: Connection) -> str:
    """Return the absolute topic name. ROS 1 bags may omit the leading slash."""
    return posixpath.join("/", connection.topic)


@contextmanager
def open_bag(path: Path) -> Iterator[BagReader]:
    """Open a ROS 2 bag directory, a storage file (optionally .zstd), or a ROS 1 .bag.

    If a directory cannot be opened as a whole, its readable storage files are opened individually.

    Raises:
        InputError: Nothing can be read. The message names the repair tool.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist")
    log.info("Opening %s", path)
    candidates = sorted(path.iterdir(), key=_get_split_index) if path.is_dir() else [path]
    files = [file for file in candidates if _get_format(file) in _REPAIR_HINTS]
    with ExitStack() as stack:
        open_error = ""
        try:
            reader = stack.enter_context(_create_reader([_decompress_file(path, stack)]))
        except MemoryError:
            raise
        except Exception as error:  # Each storage plugin and decompressor has its own exception types.
            open_error = format_exception(error)
            readable_files = []
            for file in files if path.is_dir() else ():
                with suppress(Exception), _create_reader([decompressed := _decompress_file(file, stack)]):
                    readable_files.append(decompressed)
            if not readable_files:
                hint = f". {_REPAIR_HINTS[_get_format(files[0])]}" if files else ""
                raise InputError(f"{path} cannot be read as a bag ({open_error}){hint}") from error
            open_error += f"; {len(readable_files)} of {len(files)} storage files are readable"
            reader = stack.enter_context(_create_reader(readable_files))
        yield BagReader(path, reader, files, open_error)


def _create_reader(paths: list[Path]) -> AnyReader:
    return AnyReader(paths, default_typestore=TYPESTORE)  # Bags from Humble and earlier have no message definitions.


def _decompress_file(path: Path, stack: ExitStack) -> Path:
    """Return `path`, or for a .zstd file a decompressed copy that exists until `stack` closes."""
    if path.suffix != ".zstd" or path.is_dir():
        return path
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / path.stem
    with zstd.open(path, "rb") as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    return copy


def _get_format(file: Path) -> str:
    return Path(file.name.removesuffix(".zstd")).suffix


def _get_split_index(file: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", file.stem)]


def _read_metadata_count(path: Path) -> int:
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError, ValueError):
        metadata = yaml.safe_load((path / "metadata.yaml").read_bytes())
        return int(metadata["rosbag2_bagfile_information"]["message_count"])
    return 0
