"""What drivers, simulators and recorders really produce, through `hcgnet bag`."""

import struct
from dataclasses import replace

import cv2
import numpy as np
import pytest

pytest.importorskip("rosbags")

from recordings import (
    COLOR,
    DEPTH,
    GIVEN,
    LENS,
    PERIOD,
    RIG,
    START,
    TRUTH,
    assert_right,
    color_stream,
    depth_stream,
    messages_of,
    record,
    transform,
    upsampled,
)
from rosbags.rosbag1 import Writer as Ros1Writer
from rosbags.typesys import Stores, get_typestore
from scenes import packed
from test_bags import as_ros1

from hcgnet_ros.camera.calibration import Transform
from hcgnet_ros.cli.main import main
from hcgnet_ros.files.bags import TYPES, serialised
from hcgnet_ros.files.calibration import write_rig
from hcgnet_ros.stream.encode import depth_fields, image_fields, info_fields

MILLIMETRES = np.rint(DEPTH * 1000).astype(np.uint16)


def test_one_info_serves_both_images(tmp_path):
    depth = depth_stream("/rgbd_camera/depth_image", "eye", image=depth_fields(TRUTH, "32FC1"), info_topic="")
    assert_right(upsampled(record(tmp_path / "in", color_stream("/rgbd_camera/image"), depth), "--camera=gazebo"))


def test_streams_that_no_preset_has_are_found_beside_infrared(tmp_path):
    infrared = depth_stream("tof/ir/image", image=image_fields(MILLIMETRES // 9, "mono16"))
    streams = color_stream("usb/picture"), depth_stream("tof/z/image"), infrared, transform()
    assert_right(upsampled(record(tmp_path / "in", *streams)))


def test_two_choices_are_listed(tmp_path, capsys):
    bag = record(tmp_path / "in", color_stream("/a/image"), color_stream("/b/image"), depth_stream("/c/depth"))
    assert main(["bag", str(bag), str(tmp_path / "out")]) == 1
    assert "/a/image, /b/image, /c/depth" in capsys.readouterr().err


def test_depth_as_png_on_compressed(tmp_path):
    image = {"format": "16UC1; png compressed ", "data": np.frombuffer(packed(MILLIMETRES), np.uint8)}
    depth = depth_stream("/depth/image_raw/compressed", image=image, info_topic="/depth/camera_info")
    assert_right(upsampled(record(tmp_path / "in", color_stream(), depth, transform()), "--depth-transport=compressed"))


def test_the_rig_on_tf(tmp_path):
    assert_right(upsampled(record(tmp_path / "in", color_stream(), depth_stream(), transform("/tf"))))


def test_infos_that_are_no_siblings(tmp_path):
    bag = record(tmp_path / "in", color_stream(info_topic="/a"), depth_stream(info_topic="/b"), transform())
    assert_right(upsampled(bag, "--color-info-topic=/a", "--depth-info-topic=b"))


@pytest.mark.parametrize("info_topic", ["", None])
def test_a_calibration_wins_over_absent_and_wrong_infos_and_tf(tmp_path, caplog, info_topic):
    write_rig(tmp_path, RIG)
    depth = depth_stream(camera=replace(RIG.depth, fx=40), info_topic=info_topic)
    bag = record(tmp_path / "in", color_stream(info_topic=info_topic), depth, transform(pose=Transform()))
    assert_right(upsampled(bag, f"--calibration={tmp_path}"))
    assert ("the lens on /depth/camera_info is ignored" in caplog.text) == (info_topic is None)


@pytest.mark.parametrize(
    ("image", "option"),
    [
        (image_fields(10 * MILLIMETRES, "16UC1"), "--depth-unit=0.0001"),
        (image_fields(1000 * DEPTH, "32FC1"), "--depth-unit=mm"),
        (depth_fields(DEPTH * np.linalg.norm(RIG.depth.rays(), axis=0), "16UC1"), "--depth-measures=ray"),
    ],
)
def test_other_units_and_distance_along_the_ray(tmp_path, image, option):
    assert_right(upsampled(record(tmp_path / "in", color_stream(), depth_stream(image=image)), GIVEN, option))


def test_a_given_transform_wins_over_one_frame_id(tmp_path, caplog):
    assert_right(upsampled(record(tmp_path / "in", color_stream(), depth_stream(frame="eye")), GIVEN))
    assert "Both images have the frame 'eye'. That is ignored" in caplog.text


@pytest.mark.parametrize("names", [("image_rect_raw", "image_raw"), ("image_raw", "image_rect")])
def test_registered_images_stay_together_whatever_their_names(tmp_path, names):
    lens = replace(LENS, distortion=(0.6, 0.0, 0.0, 0.0, 0.0))
    depth = depth_stream(f"/depth/{names[1]}", "eye", image=depth_fields(TRUTH, "16UC1"), camera=lens)
    bag = record(tmp_path / "in", color_stream(f"/color/{names[0]}", camera=lens), depth)
    assert main(["bag", str(bag), str(tmp_path / "out")]) == 0
    color, depth = (messages_of(tmp_path / "out", f"{name}/image_rect")[0].data for name in ("color", "depth"))
    red, near = color.reshape(-1, 3)[:, 0] > 2 * color.reshape(-1, 3)[:, 1].astype(int), depth.view(np.float32) < 1
    assert (red & near).sum() / (red | near).sum() > 0.97


def test_late_colour_is_paired_by_its_stamps(tmp_path, capsys):
    bag = record(tmp_path / "in", color_stream(count=70, late=2 * 10**9), depth_stream(count=70), transform())
    assert main(["bag", str(bag), str(tmp_path / "out"), "--topics", "depth/camera_info"]) == 0
    assert "Wrote 70 frames" in capsys.readouterr().out


def test_two_cameras_on_one_topic_are_never_mixed(tmp_path, caplog):
    other = depth_stream(frame="other", image=depth_fields(DEPTH / 2, "16UC1"), count=6, late=10**6, lead=10**6)
    streams = color_stream(count=6), depth_stream(count=6), color_stream(frame="other", count=6, late=10**6, lead=10**6)
    depths = upsampled(record(tmp_path / "in", *streams, other), GIVEN)
    assert len(depths) == 1  # From before the second camera came
    assert "two cameras publish on /rgb/image_raw: 'eye' and 'other'" in caplog.text


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_the_output_has_the_inputs_storage(tmp_path, storage):
    upsampled(record(tmp_path / "in", color_stream(), depth_stream(), storage=storage), GIVEN)
    assert [each.suffix for each in (tmp_path / "out").glob("out*")] == [{"mcap": ".mcap", "sqlite3": ".db3"}[storage]]


@pytest.mark.parametrize("harm", ["cut off", "zeros", "no metadata"])
@pytest.mark.parametrize("storage", ["mcap", "sqlite3", "ros1"])
def test_what_is_left_of_a_damaged_bag_is_processed(tmp_path, capsys, storage, harm):
    if (storage, harm) == ("ros1", "no metadata"):
        pytest.skip("ROS 1 has none")
    bag = record(
        tmp_path / "in", color_stream(count=40), depth_stream(count=40), storage=storage.replace("ros1", "mcap")
    )
    bag = as_ros1(bag, tmp_path / "in.bag") if storage == "ros1" else bag
    file = bag if bag.is_file() else next(bag.glob("in.*"))
    content = bytearray(file.read_bytes())
    middle = len(content) * 6 // 10
    content[middle:] = {"cut off": b"", "zeros": bytes(150_000) + content[middle + 150_000 :]}.get(
        harm, content[middle:]
    )
    file.write_bytes(content)
    if harm == "no metadata":
        (bag / "metadata.yaml").unlink()
    assert main(["bag", str(bag), str(tmp_path / "out"), GIVEN, "--topics", "depth/camera_info"]) == 1
    assert "lost" in capsys.readouterr().err
    least, most = {"cut off": (20, 24), "zeros": (24, 39), "no metadata": (40, 40)}[harm]
    assert least <= len(messages_of(tmp_path / "out", "depth/camera_info")) <= most
    assert not list(tmp_path.glob(".unfinished*"))


def test_a_bag_of_realsense_viewer(tmp_path):
    ros1, base = get_typestore(Stores.ROS1_NOETIC), "/device_0/sensor_{}/{}_0"
    streams = {
        base.format(1, "Color"): (color_stream(frame="1", info_topic=""), RIG.color, 0.05),
        base.format(0, "Depth"): (
            depth_stream(frame="1", image=image_fields(4 * MILLIMETRES, "mono16"), info_topic=""),
            RIG.depth,
            0.0,
        ),
    }
    with Ros1Writer(tmp_path / "viewer.bag") as writer:

        def write(topic, kind, timed, tail=b""):
            connection = writer.add_connection(topic, kind, typestore=ros1)
            for time, fields in timed:
                writer.write(connection, time, bytes(TYPES.cdr_to_ros1(serialised(kind, fields), kind)) + tail)

        for name, (images, lens, x) in streams.items():
            info = info_fields(replace(lens, distortion=(0.001,) + (0.0,) * 4))
            info |= {"header": images[0][2]["header"], "distortion_model": "Inverse Brown Conrady"}
            pose = transform(pose=Transform((x, 0.0, 0.0)))[0][2]["transforms"][0]["transform"]
            write(f"{name}/info/camera_info", "sensor_msgs/msg/CameraInfo", [(1, info)])
            write(f"{name}/tf/0", "geometry_msgs/msg/Transform", [(1, pose)])
            timed = [(time - START + PERIOD, fields) for time, _, fields in images]
            write(f"{name}/image/data", "sensor_msgs/msg/Image", timed, struct.pack("<f", 0.00025))
    assert_right(upsampled(tmp_path / "viewer.bag"))


def test_the_real_viewers_bag(tmp_path, data):
    (bag := tmp_path / "viewer.bag").symlink_to(data / "cameras/realsense_viewer.bag")
    [depth] = upsampled(bag)
    assert depth.shape == (480, 640)
    assert np.isfinite(depth).mean() > 0.5


@pytest.mark.compatibility
def test_the_preview_becomes_a_video(tmp_path):
    upsampled(record(tmp_path / "in", color_stream(), depth_stream()), GIVEN, "--preview")
    video = cv2.VideoCapture(str(tmp_path / "out.mp4"))
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) == 3
    assert np.median(np.abs(video.read()[1][:, :160, ::-1].astype(int) - COLOR)) < 6


def test_obstacles_come_for_every_depth_image_also_when_colour_stops(tmp_path):
    bag = record(tmp_path / "in", color_stream(count=1), depth_stream(count=5, lead=10**6), transform())
    assert main(["bag", str(bag), str(tmp_path / "out"), "--topics", "obstacles"]) == 0
    clouds = messages_of(tmp_path / "out", "obstacles")
    assert [(each.header.frame_id, each.point_step, each.is_dense) for each in clouds] == [("tof", 12, True)] * 5
    assert set(clouds[0].data.view(np.float32)[2::3].round(1).tolist()) == {np.float32(0.6), 2}


def test_too_little_room_is_found_out_first(tmp_path, monkeypatch, capsys):
    bag = record(tmp_path / "in", color_stream(count=40), depth_stream(count=40))
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 10**6}))
    assert main(["bag", str(bag), str(tmp_path / "out"), GIVEN]) == 1
    assert "needs at least 3 MB, and its disk has 1 MB free" in capsys.readouterr().err
