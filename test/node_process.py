"""Runs the real node in a process that is forked from a server, so that torch is imported once and not in each test."""

import _thread
import multiprocessing
import os
import pkgutil
import subprocess
import sys
from contextlib import suppress

from hcgnet_ros.utils.memory import set_opencv_size_limit

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "hcgnet_ros.ros.node", "hcgnet_ros.ros.depth_sr"])


def _exit_with_parent():
    """A node that outlived a killed pytest process would disturb the next one that gets its ROS domain id."""
    multiprocessing.parent_process().join()
    os._exit(1)


def _run_node(arguments, log_path, environment, overrides, setup):
    _thread.start_new_thread(_exit_with_parent, ())  # Not in `threading.active_count()`, which the node reads.
    with open(log_path, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["depth_sr", *arguments]
    for name, value in overrides.items():
        module_name, _, attribute = name.rpartition(".")
        module = pkgutil.resolve_name(module_name)
        assert hasattr(module, attribute), name
        setattr(module, attribute, value)
    if setup:
        setup()
    from hcgnet_ros.ros.node import main

    sys.exit(main())


class ForkedNode:
    """The part of `subprocess.Popen`'s interface that the tests use.

    `overrides` maps dotted names of module attributes, such as timer periods, to their values in the node's process.
    `setup` is a picklable function that runs in that process before the node starts.
    """

    def __init__(self, arguments, log_path, environment, overrides, setup):
        set_opencv_size_limit()  # The server imports OpenCV before the node's `main` can set its limit.
        self._process = _CONTEXT.Process(target=_run_node, args=(arguments, log_path, environment, overrides, setup))
        self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("depth_sr", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
