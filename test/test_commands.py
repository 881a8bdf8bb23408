import json
import shutil

import numpy as np
import pytest
from scenes import box_before_wall, reduced

from hcgnet_ros.camera.calibration import Transform
from hcgnet_ros.cli.main import main
from hcgnet_ros.files.calibration import write_camera
from hcgnet_ros.files.images import read_color, read_depth, write_color, write_depth
from hcgnet_ros.offline.sample import render, sample_frame, sample_rig

COLOR, TRUTH = box_before_wall()
FILES = ["upsample", "--color", "color/bôx 1.png", "--depth", "depth/bôx 1.png"]
FOLDERS = ["upsample", "--color", "color", "--depth", "depth"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, factor in (("bôx 1.png", 1), ("b.2.PNG", 2)):
        write_color(tmp_path / "color" / name, COLOR)
        write_depth(tmp_path / "depth" / name, factor * reduced(TRUTH, 4))
    (tmp_path / "color" / "notes.txt").touch()
    return tmp_path


@pytest.mark.compatibility
def test_two_files_with_a_cloud_and_a_preview(folder, upsampler):
    assert (
        main([*FILES, "--out", "o.png", "--cloud", "o.ply", "--preview", "p.jpg", "--focal", "200", "--device", "cpu"])
        == 0
    )
    expected = upsampler(COLOR, reduced(TRUTH, 4))
    np.testing.assert_allclose(read_depth(folder / "o.png"), expected, atol=0.00051)
    assert read_color(folder / "p.jpg").shape == (240, 960, 3)
    header, body = (folder / "o.ply").read_bytes().split(b"end_header\n")
    points = np.frombuffer(body, [("xyz", "<f4", 3), ("rgb", "u1", 3)])
    assert f"element vertex {np.isfinite(expected).sum()}\n".encode() in header
    assert len(points) == np.isfinite(expected).sum()
    np.testing.assert_allclose(points["xyz"][0], (-159.5 / 200 * 3, -119.5 / 200 * 3, 3), rtol=1e-4)
    assert tuple(points["rgb"][0]) == (190, 200, 210)


def test_two_folders(folder):
    assert main([*FOLDERS, "--out", "out"]) == 0
    assert {path.name: read_depth(path)[0, 0] for path in (folder / "out").iterdir()} == {"bôx 1.png": 3, "b.2.png": 6}


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_unregistered_files_with_their_calibration(tmp_path, monkeypatch, upsampler, start):
    monkeypatch.chdir(tmp_path)
    rig = sample_rig()
    color, depth = sample_frame(rig)
    write_color(tmp_path / "c.png", color)
    write_depth(tmp_path / "d.png", depth)
    write_camera(tmp_path / "color.yaml", rig.color)
    write_camera(tmp_path / "depth.yaml", rig.depth)
    text = f"{start}rotation: [1, 0, 0, 0, 1, 0, 0, 0, 1]\r\ntranslation: [-3e-2, 0, 0]\r\n"
    (tmp_path / "depth_to_color.yaml").write_bytes(text.encode())
    assert main(["upsample", "--color", "c.png", "--depth", "d.png", "--out", "o.png", "--calibration", "."]) == 0
    truth = render(rig.color, Transform())[1]
    outputs = read_depth(tmp_path / "o.png"), upsampler(color, depth)
    registered, unregistered = (np.mean(np.abs(output - truth) > 0.02 * truth) for output in outputs)
    assert registered < 0.5 * unregistered


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*FOLDERS, "--out", "depth"], "would overwrite an input"),
        ([*FOLDERS, "--out", "out", "--preview", "out"], "would overwrite an input or another output"),
        ([*FILES, "--out", "o.jpg"], "must end in .png"),
        ([*FILES, "--out", "o.png", "--cloud", "o.ply"], "--cloud needs the lens"),
        ([*FILES, "--out", "o.png", "--scale", "x4"], "scale must be a number"),
        ([*FILES, "--out", "o.png", "--calibration", "color"], "color.yaml cannot be used"),
        ([*FILES[:4], "color/bôx 1.png", "--out", "o.png"], "3 channel(s) of uint8"),
        ([*FILES[:4], "color/notes.txt", "--out", "o.png"], "cannot be read as an image"),
        (["eval", "."], "must have the size of"),
        (["eval", ".", "--protocol", "camera", "--scale", "2"], "--scale belongs to --protocol sensor or paper"),
        ([*FILES, "--out", "o.png", "--fill-reach", "-1"], "fill_reach must be from 0 to 64"),
    ],
)
def test_mistakes_are_named_and_change_nothing(folder, capsys, arguments, cause):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    before = contents()
    assert main(arguments) == 1
    assert cause in capsys.readouterr().err
    assert contents() == before


def test_an_image_without_a_partner_is_named(folder, capsys):
    shutil.copy("color/bôx 1.png", "color/lone.png")
    assert main([*FOLDERS, "--out", "out"]) == 1
    assert "lone.png has no image of the same name" in capsys.readouterr().err


def test_eval_takes_a_cameras_depth_beside_the_truth(tmp_path, capsys):
    rig = sample_rig(320, 240, 1, registered=True)
    color, depth = sample_frame(rig)
    write_color(tmp_path / "color/room.png", color)
    write_depth(tmp_path / "depth/room.png", depth)
    write_depth(tmp_path / "truth/room.png", render(rig.color, Transform())[1])
    assert main(["eval", str(tmp_path), "--protocol", "camera", "--json"]) == 0
    given, filtered, ours = json.loads(capsys.readouterr().out)
    assert [row["method"] for row in (given, filtered, ours)] == ["input", "bilateral", "hcgnet"]
    assert given["noise"] == pytest.approx(2, rel=0.05)  # The sample's 0.2 %
    assert ours["normal_deg"] < filtered["normal_deg"] < given["normal_deg"]
    assert ours["right"] > given["right"]

    shutil.rmtree(tmp_path / "depth")
    (tmp_path / "truth").rename(tmp_path / "depth")
    assert main(["eval", str(tmp_path), "--protocol", "camera", "--json"]) == 0
    rows = {(row["camera"], row["method"]): row for row in json.loads(capsys.readouterr().out)}
    for camera in ("tof", "tof_module", "structured_light", "active_stereo"):
        assert rows[camera, "hcgnet"]["normal_deg"] < rows[camera, "input"]["normal_deg"]


@pytest.mark.compatibility
def test_eval_puts_ours_beside_the_baselines(tmp_path, capsys):
    color, truth = render(sample_rig().color, Transform())
    write_color(tmp_path / "color/room.png", color)
    write_depth(tmp_path / "depth/room.png", truth)
    assert main(["eval", str(tmp_path), "--protocol", "sensor", "--scale", "2.9", "--json"]) == 0
    rows = {row["method"]: row for row in json.loads(capsys.readouterr().out)}
    assert list(rows) == ["nearest", "bilinear", "joint_bilateral", "hcgnet"]
    assert rows["hcgnet"]["wrong"] < rows["joint_bilateral"]["wrong"] < rows["nearest"]["wrong"]
