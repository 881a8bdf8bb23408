"""Publishers, and rclpy messages built from `MessageFields`."""

from typing import Any

import numpy as np
from geometry_msgs.msg import TransformStamped
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSPolicyKind, QoSProfile
from rclpy.qos_overriding_options import QoSOverridingOptions
from sensor_msgs.msg import PointField

from hcgnet_ros.messages.fields import Message, MessageFields

OUTPUT_QUEUE_DEPTH = 2
TRANSIENT_LOCAL_QOS = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
_SEQUENCE_ITEM_TYPES = {"fields": PointField, "transforms": TransformStamped}


def create_output_publisher(node: Node, message_type: type, topic: str) -> Any:
    """Create a reliable publisher, which best-effort subscribers match too. A stalled subscriber does not block it."""
    policies = QoSPolicyKind.HISTORY, QoSPolicyKind.DEPTH, QoSPolicyKind.DURABILITY, QoSPolicyKind.RELIABILITY
    return node.create_publisher(
        message_type, topic, QoSProfile(depth=OUTPUT_QUEUE_DEPTH), qos_overriding_options=QoSOverridingOptions(policies)
    )


def fill_message(message: Message, fields: MessageFields) -> Message:
    """Set the fields of a new `message`, and return it."""
    for name, value in fields.items():
        if name == "data":
            message.data.frombytes(value)  # Assignment checks each byte in Python: a second for a large cloud.
        elif isinstance(value, dict):
            fill_message(getattr(message, name), value)
        elif isinstance(value, list):
            setattr(message, name, [fill_message(_SEQUENCE_ITEM_TYPES[name](), item) for item in value])
        else:
            setattr(message, name, value.tolist() if isinstance(value, np.ndarray) else value)
    return message
