"""Builds small bags as drivers and recorders write them, and runs `hcgnet bag` on them."""

import numpy as np
from rosbags.highlevel import AnyReader
from rosbags.rosbag1 import Writer as Ros1Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from hcgnet_ros.cli.main import main
from hcgnet_ros.geometry.camera import Camera, Rig, Transform
from hcgnet_ros.io.bag_writer import TYPESTORE, open_bag_writer, serialize_message
from hcgnet_ros.messages.fields import encode_camera_info, encode_depth, encode_header, encode_image, encode_transform
from hcgnet_ros.messages.images import decode_depth
from hcgnet_ros.offline.sample_scene import Box, render_objects

START_NS = 1_700_000_000 * 10**9
PERIOD_NS = 33_000_000
COLOR_FRAME = "color_optical_frame"
DEPTH_FRAME = "depth_optical_frame"
COLOR_CAMERA = Camera.from_focal_length(160, 120, 150)
RIG = Rig(COLOR_CAMERA, COLOR_CAMERA.resize(80, 60), Transform((0.05, 0.0, 0.0)))
OBJECTS = [Box((-9, -9, 2), (9, 9, 3), (120, 130, 140)), Box((-0.2, -0.2, 0.6), (0.1, 0.1, 0.61), (210, 40, 40))]
COLOR, GROUND_TRUTH = render_objects(RIG.color, Transform(), OBJECTS)
DEPTH = render_objects(RIG.depth, RIG.depth_to_color, OBJECTS)[1]
EXTRINSICS_OPTION = "--depth-to-color=0.05 0 0 0 0 0 1"
_TYPES_BY_FIELD = {
    "transforms": "tf2_msgs/msg/TFMessage",
    "k": "sensor_msgs/msg/CameraInfo",
    "format": "sensor_msgs/msg/CompressedImage",
    "encoding": "sensor_msgs/msg/Image",
}


def create_stream(topic, frame_id, images, camera, info_topic=None, delay_ns=0, stamp_offset_ns=0, period_ns=PERIOD_NS):
    """Return (receive time, topic, fields) for each message. An empty `info_topic` omits CameraInfo."""
    info_topic = topic.rpartition("/")[0] + "/camera_info" if info_topic is None else info_topic
    messages = []
    for index, image in enumerate(images):
        time_ns = START_NS + index * period_ns
        header = {"header": encode_header(time_ns + stamp_offset_ns, frame_id)}
        if info_topic:
            info = camera if isinstance(camera, dict) else encode_camera_info(camera)
            messages.append((time_ns + delay_ns, info_topic, header | info))
        messages.append((time_ns + delay_ns, topic, header | image))
    return messages


def create_color_stream(topic="/rgb/image_raw", frame_id=COLOR_FRAME, count=3, camera=RIG.color, **options):
    return create_stream(topic, frame_id, [encode_image(COLOR, "rgb8")] * count, camera, **options)


def create_depth_stream(
    topic="/depth/image_raw", frame_id=DEPTH_FRAME, count=3, image=None, camera=RIG.depth, **options
):
    return create_stream(topic, frame_id, [image or encode_depth(DEPTH, "16UC1")] * count, camera, **options)


def create_tf_stream(topic="/tf_static", pose=RIG.depth_to_color, time_ns=START_NS):
    return [(time_ns, topic, {"transforms": [encode_transform(COLOR_FRAME, DEPTH_FRAME, pose)]})]


def write_bag(path, *streams, storage="mcap"):
    """`storage` is "mcap", "sqlite3" or "ros1". Return the bag's path."""
    if storage == "ros1":
        return _convert_to_ros1(write_bag(path.with_name("ros2"), *streams), path.with_suffix(".bag"))
    with open_bag_writer(path, storage) as writer:
        connections = {}
        messages = [message for stream in streams for message in stream]
        for time_ns, topic, fields in sorted(messages, key=lambda message: message[0]):
            [message_type] = (_TYPES_BY_FIELD[name] for name in _TYPES_BY_FIELD.keys() & fields.keys())
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message_type, typestore=TYPESTORE)
            writer.write(connections[topic], time_ns, serialize_message(message_type, fields))
    return path


def _convert_to_ros1(source, path):
    typestore = get_typestore(Stores.ROS1_NOETIC)
    typestore.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
    with AnyReader([source]) as reader, Ros1Writer(path) as writer:
        targets = {
            connection.id: writer.add_connection(connection.topic, connection.msgtype, typestore=typestore)
            for connection in reader.connections
        }
        for connection, time_ns, data in reader.messages():
            writer.write(targets[connection.id], time_ns, TYPESTORE.cdr_to_ros1(data, connection.msgtype))
    return path


def read_bag(path, prefix="/"):
    """Return the messages of each topic that starts with `prefix`."""
    messages = {}
    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            if connection.topic.startswith(prefix):
                messages.setdefault(connection.topic, []).append(reader.deserialize(data, connection.msgtype))
    return messages


def read_output(path, output):
    return read_bag(path, f"/depth_sr/{output}")[f"/depth_sr/{output}"]


def upsample_bag(bag, *options, expected_status=0):
    """Run `hcgnet bag` into the sibling directory `out`, and return the output depth images."""
    output = bag.with_name("out")
    assert main(["bag", str(bag), str(output), *options, "--topics", "depth/image_rect"]) == expected_status
    return [decode_depth(message) for message in read_output(output, "depth/image_rect")]


def assert_depth_matches(depths, count=3, ground_truth=GROUND_TRUTH):
    assert len(depths) == count
    relative_error = np.abs(depths[-1] / ground_truth - 1)
    assert np.mean(relative_error < 0.02) > 0.85
    assert np.mean(relative_error > 0.05) < 0.005
