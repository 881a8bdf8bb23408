"""The `depth_sr` node: subscriptions, publishers and timers around the pipeline.

The executor's thread receives and synchronizes messages, and computes the clouds that need only depth. A worker
thread decodes, processes and publishes the latest frame.
"""

import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

import cv2
import sensor_msgs.msg
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rcl_interfaces.msg import SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.parameter import Parameter

from hcgnet_ros.messages.fields import NS_PER_S, Message, MessageFields
from hcgnet_ros.messages.frames import RgbdMessages
from hcgnet_ros.messages.throttle import LogThrottle
from hcgnet_ros.messages.topics import (
    CAMERA_INFO_INPUTS,
    COLOR_IMAGE,
    DEPTH_CLOUD_TOPICS,
    DEPTH_IMAGE,
    DEPTH_INFO,
    FRAME_TOPICS,
    OUTPUT_MESSAGE_TYPES,
)
from hcgnet_ros.pipeline.pipeline import MODEL_PARAMETERS, Pipeline
from hcgnet_ros.pipeline.upsampling import UpsamplingModel
from hcgnet_ros.ros.diagnostics import IMAGE_EVENTS, RATE_WINDOW_S, Diagnosis, Event, HealthMonitor, State
from hcgnet_ros.ros.parameters import add_background_hook, declare_settings, extract_setting_values
from hcgnet_ros.ros.process import forward_logging
from hcgnet_ros.ros.publishing import create_output_publisher, fill_message
from hcgnet_ros.ros.subscriptions import InputSubscriptions
from hcgnet_ros.ros.worker import LatestJobWorker
from hcgnet_ros.utils.errors import ErrorCategory, InputError, classify_error, format_exception
from hcgnet_ros.utils.memory import trim_heap

_LOG_PERIOD_S = 10
_SUBSCRIPTION_PERIOD_S = 0.25
_DIAGNOSTICS_PERIOD_S = 1.0
_PAUSE_DELAY_S = RATE_WINDOW_S  # Without subscribers, before the images are unsubscribed.
_CAMERA_INFO_TIMEOUT_S = 1.0
_MAX_CONSECUTIVE_FAILURES = 30
# Torch raises a plain RuntimeError for some allocation and CUDA errors, so one may be transient.
_RECOVERABLE_ERRORS = (RuntimeError, MemoryError, cv2.error)
_LOGGED_STATES = (State.NO_IMAGES, State.NO_FRAMES, State.STALLED, State.BAD_OUTPUT)


class DepthSuperResolution(Node):
    """The node. docs/node.md describes its topics and parameters."""

    def __init__(self) -> None:
        super().__init__("depth_sr")
        forward_logging(self)
        # rclpy has no public way to read the overrides before they are declared.
        settings = declare_settings(self, self._parameter_overrides.values())
        self._pipeline = Pipeline(settings)
        self._preloaded_models: dict[tuple[str, str], UpsamplingModel] = {}

        self._inputs = InputSubscriptions(self, settings, self._on_message)
        self._synchronizer = self._inputs.synchronizer
        self._health = HealthMonitor(self._synchronizer, time.monotonic())
        self._consecutive_failures: Counter[tuple[str, ...]] = Counter()  # Of FRAME_TOPICS and DEPTH_CLOUD_TOPICS.
        self._last_active_s = time.monotonic()
        self._info_arrivals_s = dict.fromkeys(CAMERA_INFO_INPUTS, 0.0)
        self._log_throttle = LogThrottle(_LOG_PERIOD_S)
        self._diagnosis_throttle = LogThrottle(_LOG_PERIOD_S)
        self._output_publishers = {
            topic: create_output_publisher(self, getattr(sensor_msgs.msg, type_name), f"~/{topic}")
            for topic, type_name in OUTPUT_MESSAGE_TYPES.items()
        }
        self._diagnostics_publisher = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self.worker = LatestJobWorker(self._process_frame)

        add_background_hook(self, self._preload_model)
        self.add_on_set_parameters_callback(self._on_set_parameters)
        # Simulated time stops while a bag is paused or absent, which is when these timers matter most.
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        self.create_timer(_SUBSCRIPTION_PERIOD_S, self._update_subscriptions, clock=steady_clock)
        self.create_timer(_DIAGNOSTICS_PERIOD_S, self._update_diagnostics, clock=steady_clock)
        topics = self._synchronizer.topics
        self.get_logger().info(f"Waiting for {topics[COLOR_IMAGE]} and {topics[DEPTH_IMAGE]}")

    def report_worker_failure(self) -> None:
        """Log and publish that the node exits because the worker thread raised."""
        self.get_logger().fatal("The worker thread failed with the error above")
        self._publish_diagnostics(Diagnosis(State.FAILING, "Exiting: the worker thread failed; see the log"), {})

    def _on_message(self, name: str, message: Message) -> None:
        now_ns = time.monotonic_ns()
        now_s = now_ns / NS_PER_S
        if name in IMAGE_EVENTS:
            self._health.record_event(IMAGE_EVENTS[name], now_s)
        elif name in CAMERA_INFO_INPUTS:
            self._info_arrivals_s[name] = now_s
            if self._inputs.is_paused:  # Each CameraInfo stands for the image that it is published with.
                self._health.record_event(Event.DEPTH_RECEIVED if name == DEPTH_INFO else Event.COLOR_RECEIVED, now_s)
                self._health.record_event(Event.SYNCHRONIZED, now_s)
        for frame in self._synchronizer.add_message(name, message, now_ns):
            self._health.record_event(Event.SYNCHRONIZED, now_s)
            if self.worker.submit_job(frame):
                self._health.record_event(Event.DROPPED, now_s)
        if name == DEPTH_IMAGE and (depth := self._synchronizer.get_depth_messages(message, now_ns)):
            settings = self._pipeline.settings
            self._publish_outputs(DEPTH_CLOUD_TOPICS, lambda topics: depth.compute_clouds(topics, settings))

    def _process_frame(self, frame: RgbdMessages) -> None:
        """Run on the worker thread."""
        if self._publish_outputs(FRAME_TOPICS, lambda topics: frame.compute_messages(self._pipeline, topics)):
            self._health.record_output(frame.arrival_ns / NS_PER_S, time.monotonic())

    def _get_subscribed_topics(self, topics: Iterable[str]) -> list[str]:
        return [topic for topic in topics if self._output_publishers[topic].get_subscription_count()]

    def _publish_outputs(
        self, topic_group: tuple[str, ...], compute_messages: Callable[[list[str]], dict[str, MessageFields]]
    ) -> bool:
        """Compute and publish the subscribed topics of `topic_group`. Return whether any was published."""
        if not (topics := self._get_subscribed_topics(topic_group)):
            return False
        try:
            for topic, fields in compute_messages(topics).items():
                publisher = self._output_publishers[topic]
                message = fill_message(publisher.msg_type(), fields)
                if not self.worker.is_stopping:
                    publisher.publish(message)
        except InputError as error:
            self._health.record_event(Event.SKIPPED, time.monotonic(), str(error))
            if self._log_throttle.should_log(str(error), time.monotonic()):
                self.get_logger().warning(f"Skipped a frame: {error}")
            return False
        except _RECOVERABLE_ERRORS as error:
            self._consecutive_failures[topic_group] += 1
            if self._consecutive_failures[topic_group] == _MAX_CONSECUTIVE_FAILURES:
                raise  # After some CUDA errors, only a new process works.
            self._report_failure(error)
            return False
        self._consecutive_failures[topic_group] = 0
        return True

    def _report_failure(self, error: Exception) -> None:
        category = classify_error(error)
        error_message = f"{category.value}: {format_exception(error)}"
        self._health.record_event(Event.FAILED, time.monotonic(), error_message)
        if self._log_throttle.should_log(error_message, time.monotonic()):
            stack = "".join(traceback.format_tb(error.__traceback__)) if category is ErrorCategory.INTERNAL else ""
            self.get_logger().error(f"A frame failed: {error_message}\n{stack}".rstrip())

    def _preload_model(self, parameters: list[Parameter]) -> None:
        """Run on a background thread. An error here recurs, and is reported, in `_on_set_parameters`."""
        self._preloaded_models = {}
        values = extract_setting_values(parameters)
        if values.keys() & MODEL_PARAMETERS:
            with suppress(InputError, *_RECOVERABLE_ERRORS):
                settings = self._pipeline.settings.replace_values(values)
                model = UpsamplingModel.load(settings.weights, settings.device)
                self._preloaded_models = {(settings.weights, settings.device): model}

    def _load_model(self, weights: str, device: str) -> UpsamplingModel:
        return self._preloaded_models.pop((weights, device), None) or UpsamplingModel.load(weights, device)

    def _on_set_parameters(self, parameters: list[Parameter]) -> SetParametersResult:
        if values := extract_setting_values(parameters):
            try:
                # The worker finishes its frame on the old pipeline, which stays unless both steps succeed.
                pipeline = self._pipeline.reconfigure(values, self._load_model)
                self._synchronizer.apply_settings(pipeline.settings, reload_calibration="calibration" in values)
            except (InputError, *_RECOVERABLE_ERRORS) as error:
                reason = str(error) if isinstance(error, InputError) else format_exception(error)
                self.get_logger().warning(f"Rejected a parameter: {reason}")
                return SetParametersResult(successful=False, reason=reason)
            self._pipeline = pipeline
            trim_heap()  # Buffers of the old image size would accumulate.
        return SetParametersResult(successful=True)

    def _diagnose(self, now_s: float) -> Diagnosis:
        has_subscribers = bool(self._get_subscribed_topics(OUTPUT_MESSAGE_TYPES))
        return self._health.diagnose(self._pipeline.status, has_subscribers, self.worker.busy_duration_s, now_s)

    def _update_subscriptions(self) -> None:
        """Pause the images while the node is idle and healthy, and CameraInfo shows that the camera still runs."""
        now_s = time.monotonic()
        is_idle = (
            self._diagnose(now_s).state is State.IDLE
            and now_s - min(self._info_arrivals_s.values()) < _CAMERA_INFO_TIMEOUT_S
            and self._inputs.has_image_publishers()
        )
        if not is_idle:
            self._last_active_s = now_s
        self._inputs.update_subscriptions(pause=now_s - self._last_active_s > _PAUSE_DELAY_S)

    def _update_diagnostics(self) -> None:
        now_s = time.monotonic()
        diagnosis = self._diagnose(now_s)
        if diagnosis.state is State.NO_IMAGES:
            diagnosis = diagnosis._replace(message=f"{diagnosis.message}. {self._inputs.suggest_topics()}")
        if diagnosis.state in _LOGGED_STATES and self._diagnosis_throttle.should_log(diagnosis.message, now_s):
            self.get_logger().warning(diagnosis.message)
        self._publish_diagnostics(diagnosis, self._health.format_values(self._pipeline.status, now_s))

    def _publish_diagnostics(self, diagnosis: Diagnosis, values: dict[str, str]) -> None:
        device = str(self._pipeline.model.device)
        values = {**values, "device": device, "weights": self._pipeline.settings.weights}
        status = DiagnosticStatus(
            level=getattr(DiagnosticStatus, diagnosis.state.level),
            name=self.get_fully_qualified_name(),
            message=diagnosis.message,
            hardware_id=device,
            values=[KeyValue(key=key, value=value) for key, value in values.items()],
        )
        message = DiagnosticArray(status=[status])
        message.header.stamp = self.get_clock().now().to_msg()
        self._diagnostics_publisher.publish(message)
