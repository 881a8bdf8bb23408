"""Publishes recorded messages as a camera driver would."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import rclpy
import sensor_msgs.msg
from rclpy.serialization import deserialize_message
from tf2_msgs.msg import TFMessage

from hcgnet_ros.messages.topics import CAMERA_INFO_INPUTS, IMAGE_INPUTS, TF_STATIC_TOPIC
from hcgnet_ros.offline.replay import TimedMessage
from hcgnet_ros.ros.publishing import OUTPUT_QUEUE_DEPTH, TRANSIENT_LOCAL_QOS, fill_message

_DISCOVERY_TIMEOUT_S = 30
_DELIVERY_WAIT_S = 1


def play_messages(
    topic_types: Mapping[str, str],
    generate_messages: Callable[[], Iterable[TimedMessage]],
    loop: bool,
    interrupted: threading.Event,
) -> None:
    """Publish each message at its time.

    Args:
        topic_types: Each topic's type: TFMessage, or a name in sensor_msgs.
        generate_messages: Returns the messages of one pass.
        loop: Repeat until interrupted. A single pass first waits for a subscriber.
        interrupted: Ends playback.
    """
    node = rclpy.create_node("hcgnet_player")
    publishers = {
        topic: node.create_publisher(
            TFMessage if type_name == "TFMessage" else getattr(sensor_msgs.msg, type_name),
            topic,
            TRANSIENT_LOCAL_QOS if topic == TF_STATIC_TOPIC else OUTPUT_QUEUE_DEPTH,
        )
        for topic, type_name in topic_types.items()
    }
    camera_publishers = [publisher for publisher in publishers.values() if publisher.msg_type is not TFMessage]
    if not loop and not _wait_for_subscribers(camera_publishers, interrupted):
        node.get_logger().warning(f"No node subscribes to both images and CameraInfo among {', '.join(topic_types)}")

    while not interrupted.is_set():
        start_s = time.monotonic()
        for time_s, topic, content in generate_messages():
            publisher = publishers[topic]
            if isinstance(content, dict):
                message = fill_message(publisher.msg_type(), content)
            else:
                message = deserialize_message(content, publisher.msg_type)
            if interrupted.wait(start_s + time_s - time.monotonic()):
                break
            publisher.publish(message)
        if not loop:
            interrupted.wait(_DELIVERY_WAIT_S)
            break
    node.destroy_node()


def _wait_for_subscribers(publishers: list[Any], interrupted: threading.Event) -> bool:
    """Wait for discovery, which would outlast a short recording. Return False on a timeout."""
    deadline_s = time.monotonic() + _DISCOVERY_TIMEOUT_S
    required_count = min(len(IMAGE_INPUTS + CAMERA_INFO_INPUTS), len(publishers))
    while sum(bool(publisher.get_subscription_count()) for publisher in publishers) < required_count:
        if interrupted.wait(0.05):
            break
        if time.monotonic() > deadline_s:
            return False
    return True
