"""`hcgnet calibrate`."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scenes import add_depth_noise, create_cluttered_scene

from hcgnet_ros.calibration.edges import apply_increment
from hcgnet_ros.cli.main import main
from hcgnet_ros.geometry.camera import Camera, Rig, Transform
from hcgnet_ros.io.calibration import read_rig, write_rig
from hcgnet_ros.io.images import read_color, read_depth, write_color, write_depth
from hcgnet_ros.messages.fields import encode_depth, encode_image
from hcgnet_ros.offline.sample_scene import render_objects

CAMERA = Camera.from_focal_length(320, 240, 260)
RIG = Rig(CAMERA, CAMERA.resize(160, 120), apply_increment(Transform((0.07, -0.05, 0.01)), np.radians([3, -3, 2])))


def write_recording(directory, initial, scenes):
    for index, objects in enumerate(scenes):
        write_color(directory / f"color/{index}.png", render_objects(CAMERA, Transform(), objects)[0])
        write_depth(
            directory / f"depth/{index}.png",
            add_depth_noise(render_objects(RIG.depth, RIG.depth_to_color, objects)[1], index),
        )
    write_rig(directory, replace(RIG, depth_to_color=initial or Transform()))
    if not initial:
        (directory / "depth_to_color.yaml").unlink()
    return ["calibrate", str(directory), "--out", str(directory / "out")]


def create_scenes(count=10, **options):
    rng = np.random.default_rng(0)
    return [create_cluttered_scene(rng, **options) for _ in range(count)]


def measure_error_px(directory, rig=RIG, distances_m=(0.7, 1.5, 3)):
    points = np.hstack([rig.depth.compute_pinhole_rays()[:, ::20, ::20].reshape(3, -1) * item for item in distances_m])
    clouds = (
        item.matrix[:3, :3] @ points + item.matrix[:3, 3:]
        for item in (read_rig(directory).depth_to_color, rig.depth_to_color)
    )
    return rig.color.fx * np.median(np.hypot(*np.subtract(*(item[:2] / item[2] for item in clouds))))


@pytest.mark.parametrize(
    "initial", [None, apply_increment(RIG.depth_to_color, np.array([0.03, 0.03, -0.03, 0.02, -0.02, 0.01]))]
)
def test_calibrate_recovers_the_transform(tmp_path, capsys, initial):
    assert main(write_recording(tmp_path, initial, create_scenes())) == 0
    assert measure_error_px(tmp_path / "out") < 0.75  # Half the size of VGA
    printed = [float(item) for item in re.search(r'depth_to_color:="\[(.*)\]"', capsys.readouterr().out)[1].split(",")]
    written = read_rig(tmp_path / "out").depth_to_color
    np.testing.assert_allclose(printed, (*written.translation, *written.quaternion), atol=1e-5)
    assert read_color(tmp_path / "out/overlay.png").shape == (3 * 240, 2 * 320, 3)


def test_calibrate_keeps_a_correct_transform(tmp_path, capsys):
    assert main(write_recording(tmp_path, RIG.depth_to_color, create_scenes(3))) == 0
    assert read_rig(tmp_path / "out").depth_to_color == RIG.depth_to_color
    assert "the given one is kept" in capsys.readouterr().out


def test_translation_is_not_observable_at_one_distance(tmp_path, caplog):
    initial = apply_increment(RIG.depth_to_color, np.radians([0, 2, 0]))
    assert main(write_recording(tmp_path, initial, create_scenes(4, near=2, far=2))) == 0
    assert re.search("Not observable in this recording: x, y.*several distances", caplog.text)
    assert measure_error_px(tmp_path / "out", distances_m=[2]) < 1


def test_calibrate_rejects_a_flat_wall(tmp_path, capsys):
    assert main(write_recording(tmp_path, None, [item[:1] for item in create_scenes(2)])) == 1
    assert "too few edges" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("fault", "view_count", "expected_message"),
    [
        ("mirrored depth", 4, "held-out"),
        ("mirrored depth", 1, "held-out"),
        ("other views", 4, "held-out"),
        ("black color", 2, "black or uniform"),
    ],
)
def test_calibrate_rejects_a_recording_that_no_transform_explains(
    tmp_path, capsys, fault, view_count, expected_message
):
    arguments = write_recording(tmp_path, RIG.depth_to_color, create_scenes(view_count))
    depths = [read_depth(tmp_path / f"depth/{index}.png") for index in range(view_count)]
    for index, depth in enumerate(depths):
        if fault == "black color":
            write_color(
                tmp_path / f"color/{index}.png", np.random.default_rng(index).integers(0, 3, (240, 320, 3), "B")
            )
        else:
            write_depth(
                tmp_path / f"depth/{index}.png", depths[index - 1] if fault == "other views" else depth[:, ::-1]
            )
    assert main(arguments) == 1
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_calibrate_rejects_a_given_transform_that_aligns_only_the_held_out_views(tmp_path, capsys):
    arguments = write_recording(tmp_path, RIG.depth_to_color, create_scenes(5))
    for index in (0, 2, 3):  # Views 1 and 4 are held out.
        write_depth(tmp_path / f"depth/{index}.png", read_depth(tmp_path / f"depth/{index}.png")[:, ::-1])
    assert main(arguments) == 1
    assert "calibration failed" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("offset_s", [0.021, -0.11])
def test_calibrate_recovers_the_time_offset(tmp_path, capsys, offset_s):
    pytest.importorskip("rosbags")
    from recordings import COLOR_FRAME, DEPTH_FRAME, PERIOD_NS, create_stream, create_tf_stream, write_bag

    objects, times = create_cluttered_scene(np.random.default_rng(1), count=16), np.arange(30) * PERIOD_NS / 1e9

    def compute_pose(time):
        return apply_increment(Transform(), np.array([0.06 * np.sin(9 * time), 0.12 * np.sin(7 * time), 0]))

    colors = [encode_image(render_objects(CAMERA, compute_pose(time), objects)[0], "rgb8") for time in times]
    depths = [
        render_objects(RIG.depth, compute_pose(time + offset_s) @ RIG.depth_to_color, objects)[1] for time in times
    ]
    depth = create_stream("/depth/image_raw", DEPTH_FRAME, [encode_depth(item, "16UC1") for item in depths], RIG.depth)
    initial = apply_increment(RIG.depth_to_color, np.radians([1, 1, 0]))
    bag = write_bag(
        tmp_path / "in",
        create_stream("/rgb/image_raw", COLOR_FRAME, colors, CAMERA),
        depth,
        create_tf_stream(pose=initial),
    )
    assert main(["calibrate", str(bag), "--out", str(tmp_path / "out")]) == 0
    assert float(re.search(r"time_offset:=(\S+)", capsys.readouterr().out)[1]) == pytest.approx(offset_s, abs=0.033 / 4)
    assert measure_error_px(tmp_path / "out") < 1


def test_calibrate_corrects_a_rotation_on_a_real_azure_kinect(tmp_path, data):
    directory = shutil.copytree(data / "cameras/azure_kinect", tmp_path / "azure")
    rig = read_rig(directory)
    write_rig(directory, replace(rig, depth_to_color=apply_increment(rig.depth_to_color, np.radians([2, -2, 0]))))
    assert main(["calibrate", str(directory), "--out", str(tmp_path / "out")]) == 0
    assert measure_error_px(tmp_path / "out", rig) < measure_error_px(directory, rig) / 4
