"""The entry point of the `depth_sr` executable."""

import os
import sys
import threading

from rclpy.exceptions import ParameterException
from rclpy.executors import SingleThreadedExecutor
from rclpy.logging import get_logger

from hcgnet_ros.ros.process import initialize_ros
from hcgnet_ros.utils.errors import InputError, format_import_error
from hcgnet_ros.utils.memory import configure_malloc, set_opencv_size_limit

_WORKER_STOP_TIMEOUT_S = 0.5


def main() -> int:
    """Run the node until a signal or a fatal error, and return the exit status."""
    set_opencv_size_limit()
    try:
        with initialize_ros() as interrupted:
            exit_status = _spin_node(interrupted)
    except (InputError, ParameterException, ModuleNotFoundError) as error:
        error_message = format_import_error(error) if isinstance(error, ModuleNotFoundError) else error
        get_logger("depth_sr").fatal(f"Cannot start: {error_message}")
        return 1
    if threading.active_count() > 1:  # A thread may be inside torch, where interpreter shutdown would abort.
        os._exit(exit_status)
    return exit_status


def _spin_node(interrupted: threading.Event) -> int:
    # Imported late, so that a missing torch gets its own message and a signal during the import is handled.
    from hcgnet_ros.ros.depth_sr import DepthSuperResolution
    from hcgnet_ros.utils.devices import reserve_cpu_core

    configure_malloc()
    reserve_cpu_core()  # For DDS and the rest of the robot.
    node = DepthSuperResolution()
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    while not interrupted.is_set() and node.worker.is_alive:
        executor.spin_once(timeout_sec=0.1)
    if not interrupted.is_set():
        node.report_worker_failure()
    node.worker.stop(_WORKER_STOP_TIMEOUT_S)
    node.destroy_node()
    return 0 if interrupted.is_set() else 1


if __name__ == "__main__":
    sys.exit(main())
