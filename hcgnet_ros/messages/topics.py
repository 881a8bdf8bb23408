"""Names of the node's inputs and outputs, and ROS naming conventions."""

COLOR_IMAGE = "color/image"
DEPTH_IMAGE = "depth/image"
COLOR_INFO = "color/camera_info"
DEPTH_INFO = "depth/camera_info"
IMAGE_INPUTS = (COLOR_IMAGE, DEPTH_IMAGE)
CAMERA_INFO_INPUTS = (COLOR_INFO, DEPTH_INFO)
TF_TOPIC = "/tf"
TF_STATIC_TOPIC = "/tf_static"
COMPRESSED_TRANSPORTS = ("compressedDepth", "compressed", "zstd")

OBSTACLES_TOPIC = "obstacles"
CLEARING_TOPIC = "clearing"
# Computed from each depth image alone.
DEPTH_CLOUD_TOPICS = (OBSTACLES_TOPIC, CLEARING_TOPIC)
# Each output topic, relative to the node's name, and its type in sensor_msgs.
OUTPUT_MESSAGE_TYPES = {
    "depth/camera_info": "CameraInfo",
    "color/camera_info": "CameraInfo",
    "depth/image_rect": "Image",
    "color/image_rect": "Image",
    "confidence": "Image",
    "mask": "Image",
    "points": "PointCloud2",
    "preview": "Image",
    **dict.fromkeys(DEPTH_CLOUD_TOPICS, "PointCloud2"),
}
# Computed by the pipeline from a synchronized pair.
FRAME_TOPICS = tuple(topic for topic in OUTPUT_MESSAGE_TYPES if topic not in DEPTH_CLOUD_TOPICS)


def append_transport(topic: str, transport: str) -> str:
    """Return the topic on which image_transport publishes `topic` with `transport`."""
    return topic if transport == "raw" else f"{topic}/{transport}"


def split_transport(topic: str) -> tuple[str, str]:
    """Return the base topic and the transport. The inverse of `append_transport`."""
    base_topic, _, suffix = topic.rpartition("/")
    return (base_topic, suffix) if suffix in COMPRESSED_TRANSPORTS else (topic, "raw")


def has_depth_name(topic: str) -> bool:
    """Return whether `topic` is named as drivers name their depth images."""
    return any(word in topic.lower() for word in ("depth", "stereo/image", "distance", "range"))


def normalize_frame_id(frame_id: str) -> str:
    """Remove the leading slash that ROS 1 allowed."""
    return frame_id.lstrip("/")
