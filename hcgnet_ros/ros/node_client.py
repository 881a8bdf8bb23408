"""Runs the node in a child process, and acts as its camera and its subscriber, to measure it over DDS."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import rclpy
import sensor_msgs.msg
import yaml
from rclpy.executors import SingleThreadedExecutor
from tf2_msgs.msg import TFMessage

from hcgnet_ros.geometry.camera import Transform
from hcgnet_ros.messages.fields import NS_PER_S, Message, MessageFields, encode_header, encode_transform, get_stamp_ns
from hcgnet_ros.messages.topics import CAMERA_INFO_INPUTS, IMAGE_INPUTS, OUTPUT_MESSAGE_TYPES
from hcgnet_ros.ros.process import initialize_ros
from hcgnet_ros.ros.publishing import TRANSIENT_LOCAL_QOS, fill_message
from hcgnet_ros.utils.errors import InputError

_START_TIMEOUT_S = 120
_OUTPUT_TIMEOUT_S = 60
_QUEUE_DEPTH = 10


class ReceivedMessage(NamedTuple):
    """An output of the node. `arrival_s` is on the monotonic clock."""

    stamp_ns: int
    arrival_s: float
    message: Message


class NodeClient:
    """Publishes frames to the node and receives one output. A frame maps input names to fields without a header.

    Attributes:
        pid: The node's process id.
        stamp_ns: The stamp of the last frame. It advances by 1/30 s for each frame.
    """

    def __init__(self, node: Any, process: subprocess.Popen[bytes], output: str, interrupted: threading.Event) -> None:
        self.pid = process.pid
        self.stamp_ns = time.time_ns()
        self._process = process
        self._interrupted = interrupted
        self._received: list[ReceivedMessage] = []
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(node)
        input_types = dict.fromkeys(IMAGE_INPUTS, sensor_msgs.msg.Image)
        input_types |= dict.fromkeys(CAMERA_INFO_INPUTS, sensor_msgs.msg.CameraInfo)
        self._publishers = {name: node.create_publisher(input_types[name], name, _QUEUE_DEPTH) for name in input_types}
        output_type = getattr(sensor_msgs.msg, OUTPUT_MESSAGE_TYPES[output])
        node.create_subscription(output_type, f"depth_sr/{output}", self._on_output, _QUEUE_DEPTH)

    def _on_output(self, message: Message) -> None:
        self._received.append(ReceivedMessage(get_stamp_ns(message), time.monotonic(), message))

    def publish_frame(self, frame: Mapping[str, MessageFields]) -> int:
        """Publish the messages with the next stamp, and return it."""
        self.stamp_ns += NS_PER_S // 30
        for name, fields in frame.items():
            header = encode_header(self.stamp_ns, name.partition("/")[0])
            publisher = self._publishers[name]
            publisher.publish(fill_message(publisher.msg_type(), {"header": header, **fields}))
        return self.stamp_ns

    def receive_outputs(self, timeout_s: float) -> list[ReceivedMessage]:
        """Return as soon as an output arrives, or return an empty list after `timeout_s`."""
        deadline_s = time.monotonic() + timeout_s
        while not self._received and (remaining_s := deadline_s - time.monotonic()) > 0:
            if self._interrupted.is_set():
                raise KeyboardInterrupt
            if self._process.poll() is not None:
                raise InputError(f"the node exited with status {self._process.returncode}")
            self._executor.spin_once(timeout_sec=min(remaining_s, 0.1))
        received, self._received = self._received, []
        return received

    def wait_for_node(self, frame: Mapping[str, MessageFields]) -> float:
        """Repeat `frame` until the first output, and return its arrival time."""
        deadline_s = time.monotonic() + _START_TIMEOUT_S
        while time.monotonic() < deadline_s:
            self.publish_frame(frame)
            if outputs := self.receive_outputs(0.2):
                return outputs[0].arrival_s
        raise InputError(f"the node published no output in {_START_TIMEOUT_S} s")

    def stream_frames(
        self, frame: Mapping[str, MessageFields], count: int, rate_hz: float
    ) -> tuple[list[float], float]:
        """Publish `frame` `count` times. Return the latency of each output in seconds, and the output rate in Hz."""
        sent_s: dict[int, float] = {}
        arrivals_s: dict[int, float] = {}

        def receive_until(deadline_s: float, last_stamp_ns: int | None = None) -> None:
            while last_stamp_ns not in arrivals_s:
                outputs = self.receive_outputs(max(deadline_s - time.monotonic(), 0.001))
                arrivals_s.update(
                    (output.stamp_ns, output.arrival_s) for output in outputs if output.stamp_ns in sent_s
                )
                if time.monotonic() > deadline_s:
                    return

        start_s = time.monotonic()
        for index in range(count):
            now_s = time.monotonic()
            sent_s[self.publish_frame(frame)] = now_s
            receive_until(start_s + (index + 1) / rate_hz)
        # A busy node always processes the newest frame, but the transport may lose it.
        receive_until(time.monotonic() + _OUTPUT_TIMEOUT_S / (10 if arrivals_s else 1), max(sent_s))
        if not arrivals_s:
            raise InputError(f"the node published no output in {_OUTPUT_TIMEOUT_S} s")
        duration_s = max(max(arrivals_s.values()) - start_s, count / rate_hz)
        return [arrivals_s[stamp_ns] - sent_s[stamp_ns] for stamp_ns in arrivals_s], len(arrivals_s) / duration_s


@contextmanager
def launch_node(output: str, parameters: Mapping[str, object], depth_to_color: Transform) -> Iterator[NodeClient]:
    """Start the node, and yield a client that subscribes to `output`.

    Discovery is restricted to loopback, and all topics are in a private namespace, so that a running robot is
    unaffected. Like a camera driver, the client uses the default DDS configuration.
    """
    os.environ.update(ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST", ROS_STATIC_PEERS="", ROS_DISCOVERY_SERVER="")
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    namespace = f"/hcgnet_bench_{os.getpid()}"
    with tempfile.TemporaryDirectory() as directory, initialize_ros([], False) as interrupted:
        parameter_file = Path(directory, "parameters.yaml")
        parameter_file.write_text(
            yaml.safe_dump({"/**": {"ros__parameters": dict(parameters)}}, allow_unicode=True), "utf-8"
        )
        command = [sys.executable, "-m", "hcgnet_ros.ros.node", "--ros-args", "--params-file", str(parameter_file)]
        for remapping in (f"__ns:={namespace}", "/tf:=tf", "/tf_static:=tf_static", "/diagnostics:=diagnostics"):
            command += ["-r", remapping]
        node = rclpy.create_node("client", namespace=namespace)
        transforms = fill_message(TFMessage(), {"transforms": [encode_transform("color", "depth", depth_to_color)]})
        node.create_publisher(TFMessage, "tf_static", TRANSIENT_LOCAL_QOS).publish(transforms)
        log_path = Path(directory, "node.log")
        with log_path.open("w") as log_file, subprocess.Popen(command, stdout=log_file, stderr=log_file) as process:
            try:
                yield NodeClient(node, process, output, interrupted)
            except InputError as error:
                raise InputError(f"{error}. Its log ends with:\n{log_path.read_text()[-2000:]}") from error
            finally:
                process.terminate()
                node.destroy_node()
