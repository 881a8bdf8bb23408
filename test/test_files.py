"""Image and calibration files as users have them, file pairing, and storage errors."""

import errno
import resource
import struct
import subprocess
import sys
import zlib
from contextlib import contextmanager

import cv2
import numpy as np
import pytest
import torch
from scenes import AZURE_COLOR, AZURE_DEPTH, compress_image, create_texture

from hcgnet_ros.cli.main import main
from hcgnet_ros.geometry.camera import Rig, Transform
from hcgnet_ros.io.calibration import read_rig, write_rig
from hcgnet_ros.io.images import read_color, read_depth, write_color, write_depth
from hcgnet_ros.io.pairing import list_dataset, list_pairs
from hcgnet_ros.io.visualization import open_video_writer
from hcgnet_ros.offline.sample_scene import create_sample_rig, render_sample_frame
from hcgnet_ros.utils.errors import ErrorCategory, InputError, classify_error
from hcgnet_ros.utils.memory import get_rss_mb
from hcgnet_ros.utils.units import convert_to_millimeters

pytestmark = pytest.mark.compatibility

RIG = create_sample_rig(160, 120, registered=True)
SAMPLE_COLOR, SAMPLE_DEPTH = render_sample_frame(RIG)
GRAY = SAMPLE_COLOR[..., 1].copy()
COLOR = np.dstack([GRAY] * 3)
MILLIMETERS = convert_to_millimeters(SAMPLE_DEPTH)
METERS = np.where(MILLIMETERS > 0, MILLIMETERS / 1000, np.nan)
GRAY_LEVELS = cv2.normalize(MILLIMETERS, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)


def save_image(path, image):
    path.parent.mkdir(exist_ok=True)
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, image)
    else:
        path.write_bytes(compress_image(image, path.suffix))


def save_dataset(directory, color_suffix=".png", color=COLOR, depth_suffix=".png", depth=MILLIMETERS):
    """Write one pair among files that must be ignored, and return the pair as `list_dataset` finds it."""
    for stream, suffix, image in (("color", color_suffix, color), ("depth", depth_suffix, depth)):
        save_image(directory / stream / f"é 1{suffix}", image)
        for name in ("Thumbs.db", ".DS_Store", "._é 1.png", "poses.npy", "notes.txt"):
            (directory / stream / name).write_text("unrelated")
    [pair] = list_dataset(directory)
    return pair


def run_upsample(directory, *options):
    return main(["upsample", *(f"--{name}={directory / name}" for name in ("color", "depth", "out")), *options])


@pytest.mark.parametrize(
    ("suffix", "image"),
    [
        (".PNG", GRAY),
        (".png", np.dstack([COLOR, np.full_like(GRAY, 255)])),
        (".png", COLOR * np.uint16(257)),
        (".TiFF", COLOR * np.uint16(257)),
        (".bmp", COLOR),
        (".ppm", COLOR),
        (".pgm", GRAY),
    ],
)
def test_read_color_converts_each_format_to_rgb8(tmp_path, suffix, image):
    np.testing.assert_array_equal(read_color(save_dataset(tmp_path, suffix, image).color), COLOR)


def test_read_color_reads_a_jpeg_and_rejects_a_truncated_one(tmp_path):
    path = save_dataset(tmp_path, ".JPG").color
    assert np.abs(read_color(path).astype(int) - COLOR).mean() < 2
    path.write_bytes(path.read_bytes()[:-1500])
    with pytest.raises(InputError, match="truncated or corrupt"):
        read_color(path)


@pytest.mark.parametrize(
    ("suffix", "image", "unit"),
    [
        (".png", MILLIMETERS, None),
        (".pgm", MILLIMETERS, None),
        (".TIF", MILLIMETERS, None),
        (".tiff", METERS.astype(np.float32), None),
        (".tiff", METERS, None),
        (".PFM", np.nan_to_num(METERS, nan=np.inf).astype(np.float32), None),
        (".npy", METERS, None),
        (".NPY", MILLIMETERS.astype(">u2")[..., None], None),
        (".npy", np.asfortranarray(MILLIMETERS.astype(np.int64)), None),
        (".npy", MILLIMETERS.astype(np.float32), 0.001),
        (".png", MILLIMETERS * 5, 1 / 5000),
    ],
)
def test_read_depth_converts_each_format_to_meters(tmp_path, suffix, image, unit):
    path = save_dataset(tmp_path, depth_suffix=suffix, depth=image).depth
    np.testing.assert_array_equal(read_depth(path, unit), METERS.astype(np.float32))


def test_upsample_gives_the_same_output_for_other_formats_and_units(tmp_path):
    outputs = []
    for name, formats, options in (
        ("plain", (), ()),
        ("other", (".TiFF", COLOR * np.uint16(257), ".png", MILLIMETERS * 5), ("--depth-unit", "1/5000")),
    ):
        (tmp_path / name).mkdir()
        save_dataset(tmp_path / name, *formats)
        assert run_upsample(tmp_path / name, *options) == 0
        outputs.append(read_depth(tmp_path / name / "out/é 1.png"))
    assert np.isfinite(outputs[0]).mean() > 0.9
    np.testing.assert_array_equal(*outputs)


@pytest.mark.parametrize(
    ("suffix", "image", "expected_message"),
    [
        (".png", GRAY_LEVELS, "like a visualization"),
        (".png", cv2.applyColorMap(GRAY_LEVELS, cv2.COLORMAP_JET), "like a visualization"),
        (".png", GRAY_LEVELS.astype(np.uint16), "gray levels"),
        (".png", GRAY_LEVELS * np.uint16(257), "gray levels"),
        (".npy", GRAY_LEVELS / 255, "gray levels"),
        (".npy", MILLIMETERS / MILLIMETERS.max(), "gray levels"),
        (".npy", MILLIMETERS.astype(np.float32), "is it millimeters"),
        (".npy", np.stack([METERS] * 2), "has shape"),
        (".npy", np.array([[{}, {}], [{}, {}]]), "cannot be read as an array"),
    ],
)
def test_read_depth_rejects_images_that_are_not_depth(tmp_path, suffix, image, expected_message):
    path = save_dataset(tmp_path, depth_suffix=suffix, depth=image).depth
    with pytest.raises(InputError, match=expected_message):
        read_depth(path)


def test_read_depth_accepts_values_below_256_with_an_explicit_unit(tmp_path):
    save_image(tmp_path / "near.png", MILLIMETERS // 20)
    assert np.nanmax(read_depth(tmp_path / "near.png", 0.001)) == pytest.approx(MILLIMETERS.max() // 20 / 1000)


def test_an_unsupported_format_is_named_with_the_supported_ones(tmp_path):
    save_image(tmp_path / "color/0.jpg", COLOR)
    for directory in ("depth", "color"):
        (tmp_path / directory).mkdir(exist_ok=True)
        (tmp_path / directory / "0.exr").write_bytes(b"v/1\x01" + bytes(100))
    with pytest.raises(InputError, match=r"format EXR; supported are \.png .* \.npy"):
        read_depth(tmp_path / "depth/0.exr")
    for directory in ("depth", "color"):
        with pytest.raises(InputError, match=r"\.exr files are unsupported; supported are \.png"):
            list_pairs(tmp_path / "color", tmp_path / directory)


def list_paired_names(directory, color_names, depth_names, is_shared):
    color_directory = directory / "color"
    depth_directory = color_directory if is_shared else directory / "depth"
    for name in color_names:
        save_image(color_directory / name, COLOR[:8, :8])
    for name in depth_names:
        save_image(depth_directory / name, MILLIMETERS[:4, :4])
    return [(pair.color.name, pair.depth.name) for pair in list_pairs(color_directory, depth_directory)]


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    ("color_pattern", "depth_pattern"),
    [
        ("frame{:06}.jpg", "depth{:06}.png"),
        ("frame-{:06}.color.png", "frame-{:06}.depth.png"),
        ("{}.jpg", "{}.png"),
        ("rgb8_{}.png", "z16_{:04}.npy"),
        ("rgb_13050312{:02}.025.png", "d_13050312{:02}.031.png"),
    ],
)
def test_list_pairs_matches_and_sorts_by_number(tmp_path, color_pattern, depth_pattern, is_shared):
    expected = [(color_pattern.format(number), depth_pattern.format(number)) for number in (0, 2, 10)]
    assert list_paired_names(tmp_path, *zip(*expected), is_shared) == expected


@pytest.mark.parametrize(
    ("color_names", "depth_names", "is_shared", "expected_message"),
    [
        (["frame0.jpg", "frame1.jpg"], ["depth1.png", "depth2.png"], False, "frame0.jpg has no image of the same"),
        (["left1.png", "right2.png"], ["depth1.png", "depth2.png"], False, "left1.png has no image of the same"),
        (["f1.png", "f01.png"], ["d1.png"], False, "f01.png has no image of the same"),
        (["a.png", "a.jpg"], ["a.png"], False, "have the same name"),
        ([], ["depth1.png"], True, "color is missing and depth is depthN.png"),
        (["rgb1.png"], ["depth1.png", "ir1.png"], True, "depth is depthN.png, irN.png"),
    ],
)
def test_list_pairs_rejects_ambiguous_or_unmatched_files(
    tmp_path, color_names, depth_names, is_shared, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        list_paired_names(tmp_path, color_names, depth_names, is_shared)


@pytest.mark.parametrize("output_format", ["png", "tiff", "npy"])
def test_upsample_pairs_by_stamp_and_invalidates_depth_beyond_16_bits(tmp_path, caplog, output_format):
    for time_s, depth_m in ((0.031, 2), (0.064, 80), (0.3, 5)):
        write_depth(tmp_path / f"depth/{1305031230 + time_s:.6f}.tiff", np.full((6, 8), depth_m, np.float32))
    for time_s in (0.025, 0.058):
        write_color(tmp_path / f"color/{1305031230 + time_s:.6f}.png", np.zeros((12, 16, 3), np.uint8))
    assert run_upsample(tmp_path, "--format", output_format) == 0
    actual = [read_depth(path)[6, 8] for path in sorted((tmp_path / "out").iterdir())]
    np.testing.assert_allclose(actual, [2, np.nan if output_format == "png" else 80], rtol=1e-4)
    assert "1 files have no match" in caplog.text
    assert ("192 pixels lie beyond 65.5 m" in caplog.text) == (output_format == "png")


def test_upsampler_rejects_an_oversized_image(upsampler):
    with pytest.raises(InputError, match="too large at 8000x6000"):
        upsampler(np.broadcast_to(np.uint8(0), (6000, 8000, 3)), METERS)


def create_oversized_file(suffix, size=30000):
    """Return the content of a small file whose header declares `size` x `size` pixels."""
    if suffix == ".pfm":
        return f"Pf\n{size} {size}\n-1\n".encode() + bytes(100)
    if suffix == ".npy":
        header = repr({"descr": "<f4", "fortran_order": False, "shape": (size, size)}).encode()
        return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header
    data = bytearray(compress_image(COLOR, suffix))
    if suffix == ".jpg":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, size, size)
    else:
        struct.pack_into(">II", data, 16, size, size)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return bytes(data)


MEMORY_LIMITED_SCRIPT = """
import re, resource, sys
from hcgnet_ros.cli.main import main
command = ["upsample", "--device=cpu", "--color=c.png", "--depth=d.png", "--out=o.png"]
assert main(command) == 0
used_bytes = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (300 << 20),) * 2)
sys.exit(any(main([*command, option]) != 1 for option in sys.argv[1:]))
"""


def test_upsample_rejects_oversized_headers_under_a_memory_limit(tmp_path):
    save_image(tmp_path / "c.png", COLOR)
    save_image(tmp_path / "d.png", MILLIMETERS)
    for suffix in (".png", ".jpg", ".pfm", ".npy"):
        (tmp_path / f"huge{suffix}").write_bytes(create_oversized_file(suffix))
    options = ["--color=huge.png", "--color=huge.jpg", "--depth=huge.png", "--depth=huge.pfm", "--depth=huge.npy"]
    command = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("is too large; the limit is 19,660,800 pixels") == 4
    assert "huge.npy cannot be read" in result.stderr


def test_node_rejects_an_oversized_compressed_image(harness):
    from ros_harness import NODE_COMMAND, FakeCamera

    # A new interpreter, because the node must set the size limit before it imports OpenCV.
    node = harness.start_process(
        [*NODE_COMMAND, "--ros-args", "-p", "color_transport:=compressed", "-p", "device:=cpu"]
    )
    camera = FakeCamera(COLOR, METERS, RIG)
    harness.subscribe_outputs("depth/image_rect")
    camera.color = valid_color = {"format": "png", "data": compress_image(COLOR)}
    harness.wait_for_outputs(camera)
    peak_before_mb = get_rss_mb(node.process.pid, peak=True)
    resource.prlimit(node.process.pid, resource.RLIMIT_DATA, (2 << 30,) * 2)
    camera.color = {"format": "jpeg", "data": create_oversized_file(".jpg")}
    harness.wait_until(lambda: "is too large; the limit" in node.log, camera)
    camera.color = valid_color
    harness.wait_for_outputs(camera)
    assert get_rss_mb(node.process.pid, peak=True) < peak_before_mb + 100


@pytest.mark.parametrize("tag", ["", " !!opencv-matrix"])
def test_read_rig_accepts_opencv_yaml_and_rejects_duplicate_files(tmp_path, caplog, tag):
    rig = Rig(AZURE_COLOR, AZURE_DEPTH, Transform((0.03, 0.0, 0.0)))
    write_rig(tmp_path, rig)
    text = (tmp_path / "depth.yaml").read_text().replace("matrix:", f"matrix:{tag}")
    (tmp_path / "depth.yaml").rename(tmp_path / "ir.yaml")
    (tmp_path / "depth.yml").write_text(f"%YAML:1.0\n---\n{text}")
    assert read_rig(tmp_path) == rig
    assert "ir.yaml is ignored" in caplog.text
    (tmp_path / "ir.yaml").rename(tmp_path / "depth.yaml")
    with pytest.raises(InputError, match="both exist"):
        read_rig(tmp_path)


@contextmanager
def limit_file_size(byte_count):
    """Make longer writes fail part way, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", ["out.npy", "out.png", "out.tiff"])
def test_write_depth_names_a_storage_error_and_keeps_the_old_file(tmp_path, name):
    path = tmp_path / name
    path.write_text("old")
    with pytest.raises(OSError) as raised, limit_file_size(16384):
        write_depth(path, np.random.default_rng(0).uniform(1, 5, (240, 320)).astype(np.float32))
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(path))
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


@pytest.mark.parametrize("name", ["out.avi", "out.mp4", "out.mkv"])
def test_video_writer_reports_lost_frames(tmp_path, name):
    def write_video():
        with open_video_writer(tmp_path / name, 10) as write_frame:
            for seed in range(8):
                write_frame(create_texture(120, 160, seed))

    write_video()
    byte_count = (tmp_path / name).stat().st_size
    (tmp_path / name).unlink()
    with pytest.raises(OSError, match="of 8 frames could be written"), limit_file_size(byte_count // 2):
        write_video()
    assert not list(tmp_path.iterdir())


def raise_error(error, cause=None):
    raise error from cause


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda: raise_error(InputError("out of memory.png is not a file")), ErrorCategory.INPUT),
        (lambda: np.empty(2**60, np.uint8), ErrorCategory.OUT_OF_MEMORY),
        (lambda: cv2.resize(np.zeros((2, 2), np.float64), (2**27, 2**27)), ErrorCategory.OUT_OF_MEMORY),
        (lambda: raise_error(torch.cuda.OutOfMemoryError()), ErrorCategory.OUT_OF_MEMORY),
        (lambda: raise_error(OSError(errno.ENOMEM, "")), ErrorCategory.OUT_OF_MEMORY),
        (lambda: raise_error(RuntimeError(), MemoryError()), ErrorCategory.OUT_OF_MEMORY),
        (lambda: raise_error(torch.cuda.CudaError.__new__(torch.cuda.CudaError)), ErrorCategory.DEVICE),
        (lambda: torch.zeros(2) + torch.zeros(3), ErrorCategory.INTERNAL),
        (lambda: cv2.cvtColor(np.zeros((2, 2, 2), np.uint8), cv2.COLOR_BGR2RGB), ErrorCategory.INTERNAL),
        (lambda: raise_error(RuntimeError("CUDA error: out of memory")), ErrorCategory.INTERNAL),
    ],
)
def test_classify_error_uses_the_type_and_not_the_message(operation, expected):
    with pytest.raises(Exception) as raised:
        operation()
    assert classify_error(raised.value) is expected


def test_cli_reports_out_of_memory_without_a_traceback(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("hcgnet_ros.cli.upsample.upsample_files", lambda *_: np.empty(2**60, np.uint8))
    save_dataset(tmp_path)
    assert run_upsample(tmp_path) == 1
    assert "hcgnet: out of memory" in capsys.readouterr().err
