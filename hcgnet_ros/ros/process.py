"""Start-up, logging and shutdown of a ROS process."""

import importlib.metadata
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import rclpy
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from hcgnet_ros.parameters.files import coerce_lists_to_float
from hcgnet_ros.parameters.presets import CONFIG_DIRECTORY
from hcgnet_ros.utils.errors import InputError

_EXIT_TIMEOUT_S = 1.3
_FAST_DDS_2_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"
_FAST_DDS_3_VARIABLE = "FASTDDS_DEFAULT_PROFILES_FILE"
_FIRST_RCLPY_WITH_FAST_DDS_3 = 9  # Kilted.
_DEFAULT_PROFILE_FILES = ("DEFAULT_FASTRTPS_PROFILES.xml", "DEFAULT_FASTDDS_PROFILES.xml")
_SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
_MIN_SHARED_MEMORY_BYTES = 512 << 20


def configure_shared_memory(environment: MutableMapping[str, str]) -> None:
    """Select config/fastdds.xml, unless the user has configured Fast DDS's transports."""
    if environment.keys() & {_FAST_DDS_2_VARIABLE, _FAST_DDS_3_VARIABLE, "FASTDDS_BUILTIN_TRANSPORTS"}:
        return
    if any(Path(name).exists() for name in _DEFAULT_PROFILE_FILES):
        return
    # Docker gives /dev/shm 64 MB, less than the profile's segment.
    directory = _SHARED_MEMORY_DIRECTORY
    if directory.is_dir() and shutil.disk_usage(directory).free > _MIN_SHARED_MEMORY_BYTES:
        # Fast DDS 3 logs parser errors for a path with a symbolic link in it.
        profile = (CONFIG_DIRECTORY / "fastdds.xml").resolve()
        environment.update(dict.fromkeys(_select_profile_variables(), str(profile)))


def _select_profile_variables() -> list[str]:
    """Return the variable that this ROS reads. From Kilted on, setting the old one logs a deprecation warning."""
    try:
        major_version = int(importlib.metadata.version("rclpy").partition(".")[0])
    except importlib.metadata.PackageNotFoundError:
        return [_FAST_DDS_2_VARIABLE, _FAST_DDS_3_VARIABLE]
    return [_FAST_DDS_3_VARIABLE if major_version >= _FIRST_RCLPY_WITH_FAST_DDS_3 else _FAST_DDS_2_VARIABLE]


def _check_log_directory() -> None:
    """Raise InputError if the directory in which rcl creates its log file is not writable."""
    ros_home = os.environ.get("ROS_HOME") or "~/.ros"
    directory = os.path.expanduser(os.environ.get("ROS_LOG_DIR") or f"{ros_home}/log")
    try:
        os.makedirs(directory, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(
            f"ROS cannot write its log to {directory}: {error.strerror}. Set ROS_LOG_DIR to a writable directory"
        ) from error


@contextmanager
def initialize_ros(arguments: Sequence[str] | None = None, with_profile: bool = True) -> Iterator[threading.Event]:
    """Initialize rclpy, and yield an event that SIGINT and SIGTERM set.

    rclpy's own signal handlers would shut ROS down while a frame is still being published.

    Args:
        arguments: The command line. The default is `sys.argv`.
        with_profile: Call `configure_shared_memory` first.
    """
    interrupted = threading.Event()
    # A long import or the loading of weights does not poll the event.
    exit_timer = threading.Timer(_EXIT_TIMEOUT_S, os._exit, (0,))
    exit_timer.daemon = True

    def handle_signal(*_: object) -> None:
        if not interrupted.is_set():
            interrupted.set()
            exit_timer.start()

    previous_handlers = {number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    if with_profile:
        configure_shared_memory(os.environ)
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments = coerce_lists_to_float(sys.argv if arguments is None else arguments, Path(temporary_directory))
        try:
            rclpy.init(args=arguments, signal_handler_options=SignalHandlerOptions.NO)
        except RuntimeError as error:
            _check_log_directory()
            raise InputError(f"ROS rejects the arguments or a parameter file: {error}") from error
    try:
        yield interrupted
    finally:
        rclpy.shutdown()
        if not interrupted.is_set():
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)


class _RosLogHandler(logging.Handler):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self._logger = node.get_logger()

    def emit(self, record: logging.LogRecord) -> None:
        # rclpy allows one severity for each call site.
        if record.levelno >= logging.WARNING:
            self._logger.warning(record.getMessage())
        else:
            self._logger.info(record.getMessage())


def forward_logging(node: Node) -> None:
    """Send the package's Python logging to the node's logger."""
    logger = logging.getLogger("hcgnet_ros")
    logger.handlers = [_RosLogHandler(node)]
    logger.propagate = False
    logger.setLevel(logging.INFO)
