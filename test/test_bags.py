"""`hcgnet bag` and `hcgnet play` on each storage format, and on damaged bags."""

import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
import yaml

pytest.importorskip("rosbags")

from recordings import (
    COLOR_FRAME,
    DEPTH_FRAME,
    EXTRINSICS_OPTION,
    PERIOD_NS,
    START_NS,
    assert_depth_matches,
    create_color_stream,
    create_depth_stream,
    create_stream,
    create_tf_stream,
    read_bag,
    read_output,
    upsample_bag,
    write_bag,
)
from rosbags.highlevel import AnyReader

from hcgnet_ros.cli.main import main
from hcgnet_ros.geometry.camera import Transform
from hcgnet_ros.io.bag_reader import open_bag, zstd
from hcgnet_ros.io.bag_writer import BagCopy
from hcgnet_ros.io.calibration import read_rig
from hcgnet_ros.io.datasets import open_dataset
from hcgnet_ros.messages.fields import encode_depth, encode_image, get_stamp_ns
from hcgnet_ros.messages.images import decode_depth
from hcgnet_ros.messages.topics import OUTPUT_MESSAGE_TYPES
from hcgnet_ros.offline.sample_scene import create_sample_rig, render_room, render_sample_frame
from hcgnet_ros.pipeline.outputs import MaskValue

pytestmark = pytest.mark.compatibility

RIG = create_sample_rig(320, 240)
FRAME_COUNT = 4
FRAMES = [render_sample_frame(RIG, index / FRAME_COUNT) for index in range(FRAME_COUNT)]
STORAGES = ["mcap", "sqlite3", "ros1"]


def write_room_bag(path, storage="mcap", invalid_frame_index=None, period_ns=PERIOD_NS):
    """The static transform is recorded last, as can happen with a real recorder."""
    colors = [encode_image(color, "rgb8") for color, _ in FRAMES]
    if invalid_frame_index is not None:
        colors[invalid_frame_index]["encoding"] = "unknown"
    depths = [encode_depth(depth, "16UC1") for _, depth in FRAMES]
    return write_bag(
        path,
        create_stream("/rgb/image_raw", COLOR_FRAME, colors, RIG.color, period_ns=period_ns),
        create_stream("/depth/image_raw", DEPTH_FRAME, depths, RIG.depth, period_ns=period_ns),
        create_tf_stream(pose=RIG.depth_to_color, time_ns=START_NS + FRAME_COUNT * period_ns),
        storage=storage,
    )


def write_long_bag(path, storage="mcap"):
    """40 frames in 160 messages, which span three chunks."""
    return write_bag(path, create_color_stream(count=40), create_depth_stream(count=40), storage=storage)


def process_camera_info(bag):
    return main(["bag", str(bag), str(bag.with_name("out")), EXTRINSICS_OPTION, "--topics", "depth/camera_info"])


def get_storage_file(bag):
    return bag if bag.is_file() else next(bag.glob("in.*"))


def assert_matches_room(depth, phase):
    expected = render_room(RIG.color, Transform(), phase)[1]
    assert np.mean(np.abs(depth - expected) < 0.02 * expected) > 0.96


@pytest.mark.parametrize("storage", STORAGES)
def test_bag_writes_every_output_and_keeps_original_topics(tmp_path, storage):
    bag = write_room_bag(tmp_path / "in", storage)
    assert main(["bag", str(bag), str(tmp_path / "out"), "--camera", "azure_kinect"]) == 0
    inputs = read_bag(bag)
    outputs = read_bag(tmp_path / "out")
    assert set(outputs) == set(inputs) | {f"/depth_sr/{name}" for name in OUTPUT_MESSAGE_TYPES}
    assert [image.data.tobytes() for image in outputs["/rgb/image_raw"]] == [color.tobytes() for color, _ in FRAMES]
    np.testing.assert_array_equal(outputs["/depth/camera_info"][0].k, RIG.depth.matrix.ravel())
    expected_stamps = list(map(get_stamp_ns, inputs["/rgb/image_raw"]))
    for name in OUTPUT_MESSAGE_TYPES:
        assert list(map(get_stamp_ns, outputs[f"/depth_sr/{name}"])) == expected_stamps
    for index, (image, mask) in enumerate(zip(outputs["/depth_sr/depth/image_rect"], outputs["/depth_sr/mask"])):
        depth = decode_depth(image)
        assert_matches_room(depth, index / FRAME_COUNT)
        assert (mask.encoding, set(mask.data)) == ("mono8", set(MaskValue))
        np.testing.assert_array_equal(mask.data.reshape(depth.shape) == MaskValue.INVALID, np.isnan(depth))
    suffixes = [file.suffix for file in (tmp_path / "out").glob("out*")]
    assert suffixes == [".mcap" if storage == "mcap" else ".db3"]


def test_play_publishes_ros1_bag_to_running_node(harness, tmp_path):
    bag = write_room_bag(tmp_path / "in", "ros1", period_ns=500_000_000)
    harness.launch_node()
    harness.subscribe_outputs("depth/image_rect")
    harness.start_process([sys.executable, "-m", "hcgnet_ros.cli", "play", str(bag), "--loop"])
    images = harness.received["depth/image_rect"]
    # A busy node drops frames, so each frame may take several loops to arrive.
    harness.wait_until(lambda: len(images) > 2 * FRAME_COUNT and len(set(map(get_stamp_ns, images))) == FRAME_COUNT)
    assert_matches_room(decode_depth(min(images, key=get_stamp_ns)), 0)


def test_playback_messages_are_equal_for_all_storages(tmp_path):
    def read_messages(storage):
        with open_bag(write_room_bag(tmp_path / f"in_{storage}", storage)) as bag:
            return sorted(bag.read_cdr(bag.topic_types))

    mcap, sqlite, ros1 = map(read_messages, STORAGES)
    assert len(mcap) == 4 * FRAME_COUNT + 1
    assert mcap == sqlite == ros1


def test_bag_copies_message_type_without_definition(tmp_path):
    bag = write_room_bag(tmp_path / "in", "sqlite3")
    with closing(sqlite3.connect(bag / "in.db3")) as database, database:  # Convert it to Humble's schema.
        database.execute("DELETE FROM message_definitions")
        database.execute("UPDATE schema SET schema_version = 3")
        database.execute("INSERT INTO topics VALUES (99, '/battery', 'robot/msg/Battery', 'cdr', '', '')")
        database.execute("INSERT INTO messages (topic_id, timestamp, data) VALUES (99, ?, x'00010000beef')", [START_NS])
    assert main(["bag", str(bag / "in.db3"), str(tmp_path / "out"), "--topics", "points"]) == 0
    with open_bag(tmp_path / "out") as output:
        assert [bytes(data) for _, _, data in output.read_serialized(["/battery"])] == [b"\0\1\0\0\xbe\xef"]
    assert len(read_output(tmp_path / "out", "points")) == FRAME_COUNT


@pytest.mark.parametrize("as_directory", [True, False])
@pytest.mark.parametrize(("storage", "suffix"), [("mcap", ".mcap"), ("sqlite3", ".db3")])
def test_bag_reads_zstd_compressed_file_and_keeps_storage(tmp_path, storage, suffix, as_directory):
    bag = write_bag(tmp_path / "in", create_color_stream(), create_depth_stream(), storage=storage)
    file = get_storage_file(bag)
    compressed_file = file.with_name(f"{file.name}.zstd")
    compressed_file.write_bytes(zstd.compress(file.read_bytes()))
    file.unlink()
    metadata = yaml.safe_load((bag / "metadata.yaml").read_text())
    changes = {"compression_mode": "FILE", "compression_format": "zstd", "relative_file_paths": [compressed_file.name]}
    metadata["rosbag2_bagfile_information"] |= changes
    (bag / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    source = bag if as_directory else compressed_file
    assert_depth_matches(upsample_bag(source, EXTRINSICS_OPTION))
    assert [file.suffix for file in source.with_name("out").glob("out*")] == [suffix]


def test_bag_is_read_in_one_pass(tmp_path, monkeypatch):
    bag = write_long_bag(tmp_path / "in")
    read_messages = AnyReader.messages
    messages = []

    def record_messages(*arguments):
        for message in read_messages(*arguments):
            messages.append(message)
            yield message

    monkeypatch.setattr(AnyReader, "messages", record_messages)
    assert process_camera_info(bag) == 0
    assert len(messages) == 160 + 2  # The first CameraInfo of each stream is read ahead.


def test_bag_skips_and_counts_invalid_frame(tmp_path, capsys, caplog):
    bag = write_room_bag(tmp_path / "in", invalid_frame_index=1)
    assert main(["bag", str(bag), str(tmp_path / "out"), "--topics", "points"]) == 0
    assert f"Wrote 3 frames to {tmp_path / 'out'}; 1 skipped, 0 unpaired" in capsys.readouterr().out
    assert "'unknown' is not one of" in caplog.text
    assert list(read_bag(tmp_path / "out", "/depth_sr")) == ["/depth_sr/points"]


def test_bag_exports_registered_depth_for_training(tmp_path):
    assert main(["bag", str(write_room_bag(tmp_path / "in")), str(tmp_path / "pairs"), "--pairs"]) == 0
    readers = list(open_dataset(tmp_path / "pairs", True).values())
    assert len(readers) == FRAME_COUNT
    assert read_rig(tmp_path / "pairs").color == RIG.depth
    expected = render_room(RIG.depth, Transform())[1]
    assert np.nanmedian(np.abs(readers[0]()[1] / expected - 1)) < 0.002


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["in", "out", "--camera", "femto"], "Its image topics are: /depth/image_raw, /rgb/image_raw"),
        (["in", "in"], "in exists"),
        (["in", "out", "--preview", "out/video.mp4"], "must be outside the output bag"),
        (["in", "out", "--time-offset", "3"], "beyond sync_tolerance"),
        (["in/metadata.yaml", "out"], "cannot be read as a bag"),
    ],
)
def test_bag_reports_error_and_leaves_no_output(tmp_path, monkeypatch, capsys, arguments, expected_message):
    monkeypatch.chdir(write_room_bag(tmp_path / "in").parent)
    assert main(["bag", *arguments]) == 1
    assert expected_message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_bag_output_is_hidden_until_complete(tmp_path, monkeypatch):
    visible_paths = set()
    monkeypatch.setattr(BagCopy, "add_message", lambda *_: visible_paths.update(tmp_path.glob("[!.]*")))
    assert process_camera_info(write_room_bag(tmp_path / "in")) == 0
    assert visible_paths == {tmp_path / "in"}


def test_bag_checks_disk_space_before_processing(tmp_path, monkeypatch, capsys):
    bag = write_long_bag(tmp_path / "in")
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 10**6}))
    assert process_camera_info(bag) == 1
    assert "needs at least 3 MB, and its disk has 1 MB free" in capsys.readouterr().err


@pytest.mark.parametrize("storage", ["mcap", "ros1"])
def test_bag_processes_messages_around_corrupt_region(tmp_path, capsys, storage):
    bag = write_long_bag(tmp_path / "in", storage)
    content = bytearray(get_storage_file(bag).read_bytes())
    start = len(content) * 55 // 100
    content[start : start + 150_000] = bytes(150_000)
    get_storage_file(bag).write_bytes(content)
    assert process_camera_info(bag) == 1
    messages = read_bag(tmp_path / "out")
    outputs = messages.pop("/depth_sr/depth/camera_info")
    assert f"{160 - sum(map(len, messages.values()))} of 160 messages were lost" in capsys.readouterr().err
    assert 24 <= len(outputs) <= 39
    assert get_stamp_ns(outputs[-1]) == START_NS + 39 * PERIOD_NS


def test_bag_omits_and_counts_corrupt_messages(tmp_path, capsys):
    bag = write_long_bag(tmp_path / "in", "sqlite3")
    with closing(sqlite3.connect(bag / "in.db3")) as database, database:
        database.execute("UPDATE messages SET data = x'00010000beef' WHERE id IN (1, 50)")  # A CameraInfo and an image
    assert process_camera_info(bag) == 1
    assert "2 of 160 messages were lost" in capsys.readouterr().err
    assert len(read_bag(tmp_path / "out")["/rgb/image_raw"]) == 39


@pytest.mark.parametrize(
    ("storage", "repair_tool"), [("mcap", "mcap recover"), ("sqlite3", ".recover"), ("ros1", "rosbag reindex")]
)
def test_bag_names_repair_tool_for_truncated_file(tmp_path, capsys, storage, repair_tool):
    bag = write_long_bag(tmp_path / "in", storage)
    content = get_storage_file(bag).read_bytes()
    get_storage_file(bag).write_bytes(content[: len(content) * 6 // 10])
    assert process_camera_info(bag) == 1
    assert repair_tool in capsys.readouterr().err
    assert not list(tmp_path.glob("out")) + list(tmp_path.glob(".unfinished*"))


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_bag_processes_readable_files_without_metadata(tmp_path, capsys, storage):
    bag = write_long_bag(tmp_path / "in", storage)
    file = get_storage_file(bag)
    file.with_stem("in_1").write_bytes(file.read_bytes()[:5000])  # The split during which the recorder was killed
    (bag / "metadata.yaml").unlink()
    assert process_camera_info(bag) == 1
    error = capsys.readouterr().err
    assert "1 of 2 storage files are readable" in error
    assert "ros2 bag reindex" in error
    assert len(read_output(tmp_path / "out", "depth/camera_info")) == 40


def test_bag_counts_messages_of_missing_split_file(tmp_path, capsys):
    bag = write_long_bag(tmp_path / "in")
    metadata = yaml.safe_load((bag / "metadata.yaml").read_text())
    metadata["rosbag2_bagfile_information"] |= {"message_count": 200, "relative_file_paths": ["in.mcap", "in_1.mcap"]}
    (bag / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    assert process_camera_info(bag) == 1
    assert "40 of 200 messages were lost" in capsys.readouterr().err
