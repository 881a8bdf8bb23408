"""The node's subscriptions, which follow the QoS and the topic names of their publishers."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSPolicyKind, QoSProfile, ReliabilityPolicy
from rclpy.qos_overriding_options import QoSOverridingOptions
from rclpy.subscription import Subscription
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from tf2_msgs.msg import TFMessage

from hcgnet_ros.messages.fields import Message
from hcgnet_ros.messages.images import parse_serialized_image
from hcgnet_ros.messages.synchronizer import RgbdSynchronizer
from hcgnet_ros.messages.topics import (
    CAMERA_INFO_INPUTS,
    COLOR_IMAGE,
    DEPTH_IMAGE,
    TF_STATIC_TOPIC,
    TF_TOPIC,
    append_transport,
    has_depth_name,
    split_transport,
)
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.parameters.presets import list_presets, load_preset
from hcgnet_ros.ros.publishing import TRANSIENT_LOCAL_QOS
from hcgnet_ros.utils.errors import InputError

# In a shorter queue, large images replace each other while their fragments still arrive, and the stream stalls.
_INPUT_QUEUE_DEPTH = 10
_MAX_LISTED_TOPICS = 12
_TF_QOS = QoSProfile(depth=100, reliability=ReliabilityPolicy.BEST_EFFORT)
_QOS_CHOICES = {
    "reliability": {name: ReliabilityPolicy[name.upper()] for name in ("reliable", "best_effort")},
    "durability": {name: DurabilityPolicy[name.upper()] for name in ("volatile", "transient_local", "system_default")},
}


class MatchingSubscription:
    """A subscription to the first candidate topic that has a publisher, with that publisher's reliability.

    No fixed reliability works: a reliable subscriber does not match a best-effort camera, and a best-effort one loses
    most large images from a reliable camera. A CameraInfo subscription also matches the durability.

    Args:
        node: The node that subscribes.
        message_type: CameraInfo, Image or CompressedImage. Images are delivered serialized, as bytes.
        candidate_topics: Resolved topic names, in order of preference.
        callback: Receives each message and its publication sequence number, or None if the middleware has none.
    """

    def __init__(
        self,
        node: Node,
        message_type: type,
        candidate_topics: Sequence[str],
        callback: Callable[[Any, int | None], None],
    ) -> None:
        self.topic = candidate_topics[0]
        self._node = node
        self._message_type = message_type
        self._candidate_topics = candidate_topics
        self._callback: Callable[..., None] = lambda message: callback(message, None)
        if hasattr(Subscription, "CallbackType"):  # Not on Humble.
            self._callback = lambda message, info: callback(message, info.get("publication_sequence_number"))
        # rclpy would fix these overrides at the first subscription's values, so they are declared here.
        self._overrides = {
            (topic, policy): self._declare_override(f"qos_overrides.{topic}.subscription.{policy}", choices)
            for topic in candidate_topics
            for policy, choices in _QOS_CHOICES.items()
        }
        self._policies = self._select_policies(self.topic, [])
        self._subscription: Any = None
        self._subscribe()

    def match_publishers(self) -> None:
        """Subscribe if unsubscribed, or if the publishers' topic or QoS has changed."""
        for topic in self._candidate_topics:
            if profiles := [info.qos_profile for info in self._node.get_publishers_info_by_topic(topic)]:
                policies = self._select_policies(topic, profiles)
                if (topic, policies) != (self.topic, self._policies):
                    self.unsubscribe()
                    self.topic = topic
                    self._policies = policies
                break
        if self._subscription is None:
            self._subscribe()

    def unsubscribe(self) -> None:
        """Stop receiving until the next `match_publishers`."""
        if self._subscription is not None:
            self._node.destroy_subscription(self._subscription)
            self._subscription = None

    def _declare_override(self, name: str, choices: Mapping[str, Any]) -> Any:
        if not self._node.has_parameter(name):
            description = f"{', '.join(choices)}, or match the publisher"
            self._node.declare_parameter(name, "match", ParameterDescriptor(description=description, read_only=True))
        if (value := self._node.get_parameter(name).value) not in ("match", *choices):
            raise InputError(f"{name} must be match or one of {', '.join(choices)}, not {value!r}")
        return choices.get(value)

    def _select_policies(self, topic: str, publisher_profiles: Sequence[QoSProfile]) -> dict[str, Any]:
        is_best_effort = any(profile.reliability == ReliabilityPolicy.BEST_EFFORT for profile in publisher_profiles)
        durabilities = {profile.durability for profile in publisher_profiles}
        is_latched = self._message_type is CameraInfo and durabilities == {DurabilityPolicy.TRANSIENT_LOCAL}
        policies = {
            "reliability": ReliabilityPolicy.BEST_EFFORT if is_best_effort else ReliabilityPolicy.RELIABLE,
            "durability": DurabilityPolicy.TRANSIENT_LOCAL if is_latched else DurabilityPolicy.VOLATILE,
        }
        return policies | {name: value for name in policies if (value := self._overrides[topic, name]) is not None}

    def _subscribe(self) -> None:
        self._subscription = self._node.create_subscription(
            self._message_type,
            self.topic,
            self._callback,
            QoSProfile(depth=_INPUT_QUEUE_DEPTH, **self._policies),
            qos_overriding_options=QoSOverridingOptions((QoSPolicyKind.HISTORY, QoSPolicyKind.DEPTH)),
            raw=self._message_type is not CameraInfo,
        )


class InputSubscriptions:
    """Subscribes to all inputs, and passes each message to `on_message` with the input's name.

    Attributes:
        synchronizer: Knows the resolved topics. `on_message` must feed it.
        is_paused: The images and /tf are unsubscribed.
    """

    def __init__(self, node: Node, settings: Settings, on_message: Callable[[str, Message], None]) -> None:
        self.is_paused = False
        self._node = node
        self._on_message = on_message
        self._tf_subscription: Any = None
        self._image_subscriptions = {
            COLOR_IMAGE: self._subscribe_image(COLOR_IMAGE, settings.other_color_topic, settings.color_transport),
            DEPTH_IMAGE: self._subscribe_image(DEPTH_IMAGE, settings.other_depth_topic, settings.depth_transport),
        }
        info_topics = {name: node.resolve_topic_name(name) for name in CAMERA_INFO_INPUTS}
        self._info_subscriptions = [
            MatchingSubscription(node, CameraInfo, [topic], partial(self._on_camera_info, topic))
            for topic in set(info_topics.values())  # One topic may serve both images.
        ]
        self.synchronizer = RgbdSynchronizer(self._get_image_topics() | info_topics, settings)
        node.create_subscription(TFMessage, TF_STATIC_TOPIC, partial(on_message, TF_STATIC_TOPIC), TRANSIENT_LOCAL_QOS)

    def update_subscriptions(self, pause: bool) -> None:
        """Follow the publishers. With `pause`, keep only CameraInfo and /tf_static."""
        if pause and not self.is_paused:
            self.synchronizer.matcher.clear_queues()
        self.is_paused = pause
        for subscription in self._info_subscriptions:
            subscription.match_publishers()
        for subscription in self._image_subscriptions.values():
            if pause:
                subscription.unsubscribe()
            else:
                subscription.match_publishers()
        self.synchronizer.topics |= self._get_image_topics()
        # A whole robot's /tf is costly to receive in Python.
        needs_tf = self.synchronizer.needs_tf and not pause
        if needs_tf and not self._tf_subscription:
            callback = partial(self._on_message, TF_TOPIC)
            self._tf_subscription = self._node.create_subscription(TFMessage, TF_TOPIC, callback, _TF_QOS)
        elif self._tf_subscription and not needs_tf:
            self._node.destroy_subscription(self._tf_subscription)
            self._tf_subscription = None

    def has_image_publishers(self) -> bool:
        """Return whether both image topics have a publisher."""
        return all(map(self._node.count_publishers, self._get_image_topics().values()))

    def suggest_topics(self) -> str:
        """Return a message with the image topics that have a publisher, and the launch arguments that select them."""
        image_types = {"sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"}
        topics = sorted(
            topic
            for topic, types in self._node.get_topic_names_and_types()
            if image_types.intersection(types) and "/depth_sr/" not in topic and self._node.count_publishers(topic)
        )
        if not topics:
            return "No image topic has a publisher"
        hints = [
            f"camera:={preset} namespace:={namespace}" if namespace else f"camera:={preset}"
            for preset in list_presets()
            for namespace in load_preset(preset).find_namespaces(topics)
        ]
        if not hints:
            for base_topic, transport in map(split_transport, topics[:_MAX_LISTED_TOPICS]):
                stream = "depth" if has_depth_name(base_topic) else "color"
                if transport == "raw":
                    hints.append(f"{stream}_topic:={base_topic}")
                elif base_topic not in topics:
                    hints.append(f"{stream}_topic:={base_topic} {stream}_transport:={transport}")
        return f"Images are on {', '.join(topics[:_MAX_LISTED_TOPICS])}. Try {'; '.join(hints)}"

    def _get_image_topics(self) -> dict[str, str]:
        return {name: subscription.topic for name, subscription in self._image_subscriptions.items()}

    def _subscribe_image(self, name: str, fallback_topic: str, transport: str) -> MatchingSubscription:
        resolved_topics = map(self._node.resolve_topic_name, filter(None, (name, fallback_topic)))
        candidate_topics = [append_transport(topic, transport) for topic in resolved_topics]
        is_compressed = transport != "raw"
        callback = partial(self._on_image, name, is_compressed)
        return MatchingSubscription(self._node, CompressedImage if is_compressed else Image, candidate_topics, callback)

    def _on_image(self, name: str, is_compressed: bool, buffer: bytes, sequence_number: int | None) -> None:
        if sequence_number:
            topic = self.synchronizer.topics[name]
            self.synchronizer.duplicates.record_sequence_number(topic, sequence_number, time.monotonic_ns())
        self._on_message(name, parse_serialized_image(buffer, is_compressed))

    def _on_camera_info(self, topic: str, info: Message, _: int | None) -> None:
        for name in CAMERA_INFO_INPUTS:
            if self.synchronizer.topics[name] == topic:
                self._on_message(name, info)
