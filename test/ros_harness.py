"""Real nodes in their own processes, and a fake camera and subscribers that reach them over DDS."""

import inspect
import os
import posixpath
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from itertools import count
from signal import SIGTERM

import numpy as np
import rclpy
import sensor_msgs.msg
import yaml
from diagnostic_msgs.msg import DiagnosticArray
from fault_injection_node import install_fault_injection
from node_process import ForkedNode
from rcl_interfaces.srv import SetParameters
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter
from tf2_msgs.msg import TFMessage

from hcgnet_ros.messages.fields import encode_camera_info, encode_depth, encode_header, encode_image, get_stamp_ns
from hcgnet_ros.messages.topics import FRAME_TOPICS, OUTPUT_MESSAGE_TYPES
from hcgnet_ros.parameters.launch_config import KINECT_ARGUMENTS, build_node_specs
from hcgnet_ros.ros.publishing import TRANSIENT_LOCAL_QOS, fill_message

TIMEOUT_S = 60
FRAME_PERIOD_S = 0.1
NODE_COMMAND = [sys.executable, "-m", "hcgnet_ros.ros.node"]
EXIT_WITH_PARENT = ["setpriv", "--pdeathsig", "TERM"] if shutil.which("setpriv") else []
SHORT_TIMERS = {"hcgnet_ros.ros.diagnostics._STARTUP_DURATION_S": 1.0}
_stamps_ns = count(1_700_000_000 * 10**9, round(FRAME_PERIOD_S * 10**9))


class ManagedProcess:
    """A child process and its log."""

    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path

    @property
    def log(self):
        return self._log_path.read_text()

    def stop(self, signal=SIGTERM):
        self.process.send_signal(signal)
        try:
            return self.process.wait(TIMEOUT_S)
        finally:
            self.process.kill()


class RosHarness(ExitStack):
    """A test's own ROS node, and the processes that it starts. `received` holds the messages of each output."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.processes = []
        self.received = defaultdict(list)
        self.node = rclpy.create_node("harness")
        self.callback(self.node.destroy_node)
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self.node)
        self.callback(self._executor.shutdown)
        self._publishers = {}
        self._fault_path = directory / "fault"

    def _create_log(self):
        log_path = self.directory / f"{len(self.processes)}.log"
        log_path.write_text("")
        return log_path

    def _register_process(self, process, log_path, signal=SIGTERM):
        self.processes.append(ManagedProcess(process, log_path))
        self.callback(self.processes[-1].stop, signal)
        return self.processes[-1]

    def start_process(self, command, signal=SIGTERM, **options):
        """Start `command`, and send it `signal` when the test ends."""
        log_path = self._create_log()
        with log_path.open("w") as log:
            process = subprocess.Popen([*EXIT_WITH_PARENT, *command], stdout=log, stderr=log, **options)
        return self._register_process(process, log_path, signal)

    def fork_node(self, ros_arguments, environment=None, overrides=None, setup=None):
        """See `ForkedNode`. Tests of the interpreter's start-up and exit use `start_process(NODE_COMMAND)` instead."""
        log_path = self._create_log()
        environment = os.environ | (environment or {})
        overrides = SHORT_TIMERS | (overrides or {})
        process = ForkedNode(["--ros-args", *ros_arguments], log_path, environment, overrides, setup)
        return self._register_process(process, log_path)

    def start_node(self, *parameters, **options):
        """Start the node with parameters of the form "name:=value"."""
        return self.fork_node([argument for parameter in parameters for argument in ("-p", parameter)], **options)

    def start_faulty_node(self, overrides=None, new_interpreter=False):
        """Start a node that obeys `inject_fault`."""
        self._fault_path.touch()
        environment = {"FAULT_FILE": str(self._fault_path)}
        if new_interpreter:
            command = [sys.executable, inspect.getfile(install_fault_injection)]
            return self.start_process(command, env=os.environ | environment)
        return self.start_node(environment=environment, overrides=overrides, setup=install_fault_injection)

    @contextmanager
    def inject_fault(self, fault):
        self._fault_path.write_text(fault)
        yield
        self._fault_path.write_text("")

    def launch_node(self, declared=KINECT_ARGUMENTS, **arguments):
        """Start the node as a launch file would, without the package `launch`."""
        spec = build_node_specs({name: argument.default for name, argument in declared.items()} | arguments)[0]
        path = self.directory / f"{len(self.processes)}.yaml"
        path.write_text(yaml.safe_dump({"/**": {"ros__parameters": spec.parameters}}))
        remappings = {"__ns": posixpath.join("/", spec.namespace), **spec.remappings}
        remap_arguments = [argument for rule in remappings.items() for argument in ("-r", ":=".join(rule))]
        return self.fork_node(["--params-file", str(path), *remap_arguments])

    def publish(self, topic, message_type, fields, qos=2):
        if topic not in self._publishers:
            self._publishers[topic] = self.node.create_publisher(message_type, topic, qos)
        self._publishers[topic].publish(fill_message(message_type(), fields))

    def destroy_publishers(self):
        while self._publishers:
            self.node.destroy_publisher(self._publishers.popitem()[1])

    def publish_transforms(self, *transforms):
        """Publish (parent, child, translation, quaternion) tuples on /tf_static, without validating them."""
        stamped = [
            {
                "header": encode_header(0, parent),
                "child_frame_id": child,
                "transform": {"translation": dict(zip("xyz", translation)), "rotation": dict(zip("xyzw", quaternion))},
            }
            for parent, child, translation, quaternion in transforms
        ]
        self.publish("/tf_static", TFMessage, {"transforms": stamped}, TRANSIENT_LOCAL_QOS)

    def subscribe_outputs(self, *outputs, namespace="", qos=5):
        for output in outputs or FRAME_TOPICS:
            message_type = getattr(sensor_msgs.msg, OUTPUT_MESSAGE_TYPES[output])
            callback = self.received[namespace + output].append
            self.node.create_subscription(message_type, f"/{namespace}depth_sr/{output}", callback, qos)

    def subscribe_diagnostics(self):
        """Return a list that receives each DiagnosticStatus."""
        statuses = []
        self.node.create_subscription(DiagnosticArray, "/diagnostics", lambda array: statuses.extend(array.status), 5)
        return statuses

    def wait_until(self, condition, *cameras, timeout_s=TIMEOUT_S):
        """Publish frames from `cameras` until `condition()` is truthy, and return its value."""
        deadline_s = time.monotonic() + timeout_s
        while not (result := condition()):
            assert time.monotonic() < deadline_s, "\n".join(process.log for process in self.processes)
            for camera in cameras:
                camera.publish_frame(self)
            next_frame_s = time.monotonic() + FRAME_PERIOD_S
            while (remaining_s := next_frame_s - time.monotonic()) > 0:
                self._executor.spin_once(timeout_sec=remaining_s)
        return result

    def wait_for_outputs(self, *cameras):
        """Return one message of each subscribed output, all from one frame that is published after this call."""
        start_ns = next(_stamps_ns)

        def find_complete_frame():
            by_stamp = {topic: {get_stamp_ns(m): m for m in messages} for topic, messages in self.received.items()}
            stamp_ns = max(set.intersection(*map(set, by_stamp.values())), default=0)
            return stamp_ns > start_ns and {topic: messages[stamp_ns] for topic, messages in by_stamp.items()}

        return self.wait_until(find_complete_frame, *cameras)

    def call_service(self, service_type, name, request, *cameras):
        client = self.node.create_client(service_type, posixpath.join("/depth_sr", name))
        self.wait_until(client.service_is_ready)
        future = client.call_async(request)
        self.wait_until(future.done, *cameras)
        return future.result()

    def set_parameter(self, name, value, *cameras):
        request = SetParameters.Request(parameters=[Parameter(name, value=value).to_parameter_msg()])
        return self.call_service(SetParameters, "set_parameters", request, *cameras).results[0]


class FakeCamera:
    """A driver. Tests change the message fields in `color`, `depth`, `color_info` and `depth_info`.

    `omitted` names those of the four that are not published.
    """

    def __init__(self, color, depth, rig, topics=("/color/image", "/depth/image"), frames=("optical",) * 2, qos=2):
        self.topics = topics
        self.frames = frames
        self.qos = qos
        self.color = encode_image(color, "rgb8")
        self.depth = encode_depth(depth, "16UC1")
        self.color_info = encode_camera_info(rig.color)
        self.depth_info = encode_camera_info(rig.depth)
        self.depth_offset_ns = 0
        self.color_has_header = True
        self.infos_last = False
        self.omitted = set()
        self.sent_stamps = []

    def publish_frame(self, harness, stamp_ns=None):
        stamp_ns = stamp_ns or next(_stamps_ns)
        self.sent_stamps.append(stamp_ns)
        messages = {}
        for name, topic, frame_id in zip(("color", "depth"), self.topics, self.frames):
            header = info_header = encode_header(stamp_ns + (self.depth_offset_ns if name == "depth" else 0), frame_id)
            if name == "color" and not self.color_has_header:
                header = encode_header(0, "")
                info_header = encode_header(0, frame_id)
            info = {"header": info_header, **getattr(self, f"{name}_info")}
            messages[f"{name}_info"] = posixpath.dirname(topic) + "/camera_info", sensor_msgs.msg.CameraInfo, info
            image = {"header": header, **getattr(self, name)}
            if "format" in image:
                transport = "compressed" if name == "color" else "compressedDepth"
                transport = "zstd" if image["format"] == "zstd" else transport
                messages[name] = f"{topic}/{transport}", sensor_msgs.msg.CompressedImage, image
            else:
                messages[name] = topic, sensor_msgs.msg.Image, image
        for name in sorted(messages, key=lambda name: self.infos_last and "info" in name):
            if name not in self.omitted:
                harness.publish(*messages[name], self.qos)


def get_diagnostic_values(statuses):
    """Return the keys and values of the latest status."""
    return {entry.key: entry.value for entry in statuses[-1].values} if statuses else {}


def get_pixels(image):
    dtype = {"32FC1": "<f4", "16UC1": "<u2"}.get(image.encoding, "u1")
    return np.frombuffer(image.data, dtype).reshape(image.height, image.width, -1).squeeze()


def get_points(cloud):
    return np.frombuffer(cloud.data, "<f4").reshape(cloud.height, cloud.width, 4)
