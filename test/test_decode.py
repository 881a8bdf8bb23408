"""Decoding of images and CameraInfo."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from message_builders import compress_zstd
from scenes import AZURE_DEPTH, compress_image, create_message, create_texture

from hcgnet_ros.geometry.camera import Camera, Rig, Transform
from hcgnet_ros.messages.camera_info import decode_camera
from hcgnet_ros.messages.fields import (
    encode_camera_info,
    encode_cloud,
    encode_depth,
    encode_header,
    encode_image,
    get_stamp_ns,
)
from hcgnet_ros.messages.images import decode_color, decode_depth, get_encoding, parse_serialized_image
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.outputs import Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.utils.errors import InputError

pytestmark = pytest.mark.compatibility
RGB = create_texture(30, 41)
ALPHA = np.full((30, 41, 1), 9, np.uint8)
MILLIMETERS = np.array([[0, 500, 1234], [65535, 65534, 1]], np.uint16)
METERS = np.array([[np.nan, 0.5, 1.234], [np.nan, 65.534, 0.001]], np.float32)
CAMERA = Camera(640, 480, 500, 510, 320, 240)


def create_padded_message(image, encoding, padding):
    rows = np.pad(image.reshape(len(image), -1).view(np.uint8), ((0, 0), (0, padding)), constant_values=7)
    return create_message(encode_image(image, encoding), data=rows.tobytes(), step=rows.shape[1])


@pytest.mark.parametrize("padding", [0, 1, 5])
@pytest.mark.parametrize(
    ("encoding", "image", "expected"),
    [
        ("rgb8", RGB, RGB),
        ("bgr8", RGB[..., ::-1].copy(), RGB),
        ("rgba8", np.dstack([RGB, ALPHA]), RGB),
        ("bgra8", np.dstack([RGB[..., ::-1], ALPHA]), RGB),
        ("8UC3", RGB[..., ::-1].copy(), RGB),
        ("8UC4", np.dstack([RGB[..., ::-1], ALPHA]), RGB),
        ("8UC1", RGB[..., 0].copy(), RGB[..., [0, 0, 0]]),
        ("mono8", RGB[..., 0].copy(), RGB[..., [0, 0, 0]]),
    ],
)
def test_decode_color_with_row_padding(encoding, image, expected, padding):
    np.testing.assert_array_equal(decode_color(create_padded_message(image, encoding, padding)).to_rgb(), expected)


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("order", ["<", ">"])
@pytest.mark.parametrize(
    ("encoding", "image"),
    [("16UC1", MILLIMETERS), ("mono16", MILLIMETERS), ("32FC1", METERS), ("64FC1", METERS.astype(float))],
)
def test_decode_depth_with_padding_and_byte_order(encoding, image, order, padding):
    message = create_padded_message(image.astype(image.dtype.newbyteorder(order)), encoding, padding)
    message.is_bigendian = order == ">"
    assert decode_depth(message).dtype == np.float32
    np.testing.assert_allclose(decode_depth(message), METERS, rtol=1e-6)


def test_encode_depth_invalidates_uint16_overflow():
    data = encode_depth(np.array([[70.0, np.inf, np.nan, -1, 1.0004]], np.float32), "16UC1")["data"]
    assert data.view(np.uint16).tolist() == [0, 0, 0, 0, 1000]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"data": b"short"}, "too short: 5 bytes"),
        ({"width": 0}, "empty"),
        ({"step": 2}, "step of 2 bytes"),
        ({"encoding": "8UC1"}, "'8UC1' is not one of"),
        ({"encoding": "bgr8"}, "swapped"),
    ],
)
def test_decode_depth_rejects_malformed_images(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        decode_depth(create_message(encode_image(MILLIMETERS, "16UC1"), **overrides))


@pytest.mark.parametrize(
    "image_format", ["16UC1; compressedDepth png", "16UC1; compressedDepth", "mono16;compressedDepth png", "16UC1"]
)
def test_decode_compressed_millimeters(image_format):
    np.testing.assert_allclose(
        decode_depth(create_message({"format": image_format, "data": bytes(12) + compress_image(MILLIMETERS)})),
        METERS,
        rtol=1e-6,
    )


def test_decode_compressed_inverse_depth():
    data = struct.pack("<iff", 0, 10100, -1009) + compress_image(np.array([[0, 9091, 4041]], np.uint16))
    np.testing.assert_allclose(
        decode_depth(create_message({"format": "32FC1; compressedDepth png", "data": data})), [[np.nan, 1, 2]]
    )


@pytest.mark.parametrize(
    ("image_format", "data", "expected_message"),
    [
        ("16UC1; compressedDepth rvl", bytes(40), "RVL"),
        ("mono16;compressedDepth rvl", bytes(40), "RVL"),
        ("16UC1; compressedDepth png", bytes(12) + compress_image(MILLIMETERS)[:-25], "truncated"),
        ("16UC1; compressedDepth png", bytes(5), "truncated"),
        ("16UC1; compressedDepth png", bytes(12) + compress_image(RGB), "one channel of 16 bits"),
        ("rgb8; jpeg compressed bgr8", compress_image(RGB, ".jpg"), "is not 16UC1 or 32FC1"),
    ],
    ids=range(6),
)
def test_decode_rejects_corrupt_compressed_depth(image_format, data, expected_message):
    with pytest.raises(InputError, match=expected_message):
        decode_depth(create_message({"format": image_format, "data": data}))


def test_decode_jpeg_and_reject_truncated():
    data = compress_image(np.full((64, 64, 3), (10, 120, 250), np.uint8), ".jpg")
    np.testing.assert_allclose(
        decode_color(create_message({"format": "jpeg", "data": data})).to_rgb()[5, 5], (250, 120, 10), atol=3
    )
    noisy = compress_image(create_texture(200, 200), ".jpg")
    with pytest.raises(InputError, match="truncated"):
        decode_color(create_message({"format": "jpeg", "data": noisy[: len(noisy) // 2]}))


@pytest.mark.parametrize(
    ("overrides", "shape", "expected"),
    [
        ({}, (480, 640), CAMERA),
        ({}, (240, 320), Camera(320, 240, 250, 255, 159.75, 119.75)),
        ({"binning_x": 2, "binning_y": 1}, (480, 320), Camera(320, 480, 250, 510, 159.75, 240)),
        (
            {"roi": {"x_offset": 100, "y_offset": 40, "width": 201, "height": 300}, "binning_x": 2, "binning_y": 2},
            (150, 100),
            Camera(100, 150, 250, 255, 109.75, 99.75),
        ),
    ],
)
def test_decode_camera_applies_roi_binning_and_resizing(overrides, shape, expected):
    assert decode_camera(create_message(encode_camera_info(CAMERA), **overrides), shape, is_rectified=False) == expected


def test_coefficient_count_selects_distortion_model():
    info = create_message(encode_camera_info(AZURE_DEPTH), distortion_model="plumb_bob")
    assert decode_camera(info, AZURE_DEPTH.shape, is_rectified=False) == AZURE_DEPTH


def test_decode_camera_uses_p_for_rectified_image():
    info = create_message(encode_camera_info(AZURE_DEPTH), p=[400, 0, 300, 0, 0, 410, 290, 0, 0, 0, 1, 0])
    assert decode_camera(info, AZURE_DEPTH.shape, is_rectified=True) == Camera(640, 576, 400, 410, 300, 290)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"k": [0.0] * 9, "p": [0.0] * 12}, "uncalibrated"),
        ({"d": [np.nan] * 5}, "finite"),
        ({"d": [0.1] * 5, "distortion_model": "ftheta"}, "'ftheta' with 5 coefficients"),
        ({"height": 360}, "for 640x360, but the image is 640x480"),
    ],
)
def test_decode_camera_rejects_invalid_camera_info(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        decode_camera(create_message(encode_camera_info(CAMERA), **overrides), (480, 640), is_rectified=False)


def test_fill_message_bypasses_data_setter(ros, monkeypatch):
    """With field checks on, which Humble cannot turn off, it looks at each byte in Python."""
    from sensor_msgs.msg import PointCloud2

    from hcgnet_ros.ros.publishing import fill_message

    cloud = PointCloud2()
    points = np.ones((1080, 1920, 4), np.float32)
    monkeypatch.setattr(PointCloud2, "data", property(PointCloud2.data.fget))
    assert len(fill_message(cloud, encode_cloud(points, dense=False)).data) == points.nbytes


RED, GREEN, BLUE = ORANGE = (220, 120, 30)
Y = 136
U = 74
V = 178
WIDTH = 8
HEIGHT = 6


def tile_pattern(pattern, rows=HEIGHT, size=WIDTH):
    return np.tile(np.array(pattern, np.uint8), (rows, size))[:rows, :size]


def create_bayer_mosaic(pattern):
    return tile_pattern(np.reshape([ORANGE["rgb".index(channel)] for channel in pattern], (2, 2)))


def create_yuv_planes(*chroma, rows=HEIGHT // 2):
    return np.vstack([tile_pattern([[Y]]), tile_pattern([chroma], rows)])


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize(
    ("encoding", "rows"),
    [
        *((name, tile_pattern([[U, Y, V, Y]], size=2 * WIDTH)) for name in ("yuv422", "uyvy")),
        *((name, tile_pattern([[Y, U, Y, V]], size=2 * WIDTH)) for name in ("yuv422_yuy2", "yuyv")),
        ("nv12", create_yuv_planes(U, V)),
        ("nv21", create_yuv_planes(V, U)),
        *((f"bayer_{pattern}8", create_bayer_mosaic(pattern)) for pattern in ("rggb", "bggr", "gbrg", "grbg")),
        ("bayer_grbg16", (create_bayer_mosaic("grbg").astype("<u2") * 256 + 7).view(np.uint8)),
        ("bgr16", tile_pattern([[7, BLUE, 7, GREEN, 7, RED]], size=6 * WIDTH)),
        ("rgba16", tile_pattern([[7, RED, 7, GREEN, 7, BLUE, 0, 0]], size=8 * WIDTH)),
    ],
)
def test_decode_color_yuv_bayer_and_16_bit(encoding, rows, padding):
    rows = np.pad(rows, ((0, 0), (0, padding)))
    color = decode_color(create_message(encode_image(rows, encoding), width=WIDTH, height=HEIGHT))
    np.testing.assert_allclose(color.to_rgb(), np.full((HEIGHT, WIDTH, 3), ORANGE), atol=3)


def test_decode_color_nv24_and_big_endian_mono():
    message = create_message(encode_image(create_yuv_planes(U, V, rows=2 * HEIGHT), "nv24"), height=HEIGHT)
    np.testing.assert_allclose(decode_color(message).to_rgb()[3, 5], ORANGE, atol=3)
    gray = create_message(encode_image(np.full((2, 2), 0x4007, ">u2"), "mono16"), is_bigendian=1)
    assert decode_color(gray).to_rgb().tolist() == [[[64] * 3] * 2] * 2


def encode_rvl(image):
    """Written from the paper, one pixel at a time."""
    numbers = []
    last = 0
    flat = image.ravel().tolist()
    offset = 0
    while offset < len(flat):
        holes = next((n for n, value in enumerate(flat[offset:]) if value), len(flat) - offset)
        count = next((n for n, value in enumerate(flat[offset + holes :]) if not value), len(flat) - offset - holes)
        numbers += [holes, count]
        for value in flat[offset + holes : (offset := offset + holes + count)]:
            numbers.append(2 * (value - last) if value >= last else 2 * (last - value) - 1)
            last = value
    digits = "".join(f"{int(d) + 8 * (n < len(f'{x:o}') - 1):x}" for x in numbers for n, d in enumerate(f"{x:o}"[::-1]))
    words = (int(digits[start : start + 8].ljust(8, "0"), 16) for start in range(0, len(digits), 8))
    return struct.pack("<II", *image.shape[::-1]) + b"".join(struct.pack("<I", word) for word in words)


@pytest.mark.parametrize("image_format", ["16UC1; compressedDepth rvl", "mono16;compressedDepth rvl"])
@pytest.mark.parametrize("holes", [0, 0.4, 1])
def test_decode_rvl(image_format, holes):
    rng = np.random.default_rng(0)
    image = (rng.choice([1, 900, 903, 65534], (9, 13)) * (rng.random((9, 13)) >= holes)).astype(np.uint16)
    actual = decode_depth(create_message({"format": image_format, "data": bytes(12) + encode_rvl(image)}))
    np.testing.assert_allclose(np.nan_to_num(actual), image / 1000, rtol=1e-6)
    with pytest.raises(InputError, match="truncated or corrupt"):
        decode_depth(create_message({"format": image_format, "data": bytes(12) + encode_rvl(image)[:-4]}))


@pytest.mark.parametrize(
    ("k", "expected_message"),
    [([500, 0, 0, 0, 500, 0, 320, 240, 1], "column-major"), ([1000, 0, 640, 0, 1000, 480, 0, 0, 1], "near 1281x961")],
)
def test_decode_camera_rejects_impossible_k(k, expected_message):
    with pytest.raises(InputError, match=expected_message):
        decode_camera(
            create_message(encode_camera_info(Camera.from_focal_length(640, 480, 500)), k=np.array(k, float)),
            (480, 640),
            False,
        )


def test_decode_camera_warns_off_center_and_reads_padded_fisheye():
    warnings = []
    decode_camera(
        create_message(encode_camera_info(Camera(640, 480, 277, 277, 160, 120))), (480, 640), False, warnings.append
    )
    assert "for another size, near 321x241" in warnings[0]
    intrinsics = Camera.from_ros(64, 48, [50, 0, 32, 0, 50, 24, 0, 0, 1], [0.1, 0, 0, 0, 0, 0, 0, 0], "equidistant")
    assert (intrinsics.fisheye, intrinsics.distortion) == (True, (0.1, 0, 0, 0))


@pytest.mark.parametrize("baseline", [0, 0.03])
@pytest.mark.parametrize("size_px", [1, 3, 12])
def test_too_near_pixels_are_not_filled(size_px, baseline):
    intrinsics = Camera.from_focal_length(160, 120, 150)
    color = np.full((120, 160, 3), 99, np.uint8)
    depth = np.full((60, 80), 3, "f4")
    depth[20 : 20 + size_px, 40 : 40 + size_px] = -np.inf
    depth[45, 10] = np.nan
    rig = Rig(intrinsics, intrinsics.resize(80, 60), Transform((baseline, 0.0, 0.0)))
    output = Pipeline(Settings(fill_reach=16)).process_frame(color, depth, rig, Output.DEPTH).depth
    holes = cv2.connectedComponentsWithStats(np.isnan(output[10:-10, 10:-10]).view(np.uint8))[2][1:, 4]
    assert len(holes) == 1  # The dropout is filled.
    assert holes[0] >= 4 * size_px**2


def test_largest_float_is_invalid_depth(upsampler):
    depth = np.full((30, 40), np.finfo(np.float32).max)
    depth[:2] = 1
    output = upsampler(np.zeros((60, 80, 3), np.uint8), depth)
    assert np.nanmax(output) == pytest.approx(1)
    assert np.isnan(output[12:]).all()


@pytest.mark.parametrize(
    ("image_format", "stored"),
    [
        ("png", RGB[..., ::-1]),
        ("rgb8; png compressed bgr8", RGB[..., ::-1]),
        ("bgra8; png compressed bgr8", RGB[..., ::-1]),
        ("yuv422; png compressed ", RGB[..., ::-1]),
        ("rgb8; png compressed rgb8", RGB),
        ("bgr8; png compressed rgb8", RGB),
        ("rgb16; png compressed bgr16", RGB[..., ::-1].astype(np.uint16) * 257),
    ],
)
def test_compressed_format_selects_channel_order(image_format, stored):
    message = create_message({"format": image_format, "data": compress_image(stored)})
    np.testing.assert_array_equal(decode_color(message).to_rgb(), RGB)


@pytest.mark.parametrize(("bits", "dtype", "gain"), [(8, np.uint8, 1), (16, np.uint16, 257)])
@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_compressed_bayer_is_demosaiced(pattern, bits, dtype, gain):
    data = compress_image(create_bayer_mosaic(pattern).astype(dtype) * gain)
    message = create_message({"format": f"bayer_{pattern}{bits}; png compressed ", "data": data})
    np.testing.assert_allclose(decode_color(message).to_rgb(), np.full((HEIGHT, WIDTH, 3), ORANGE), atol=1)


@pytest.mark.parametrize("codec", ["gzip", "compression.zstd", "zstandard"])
def test_decode_zstd_transport(codec):
    compress = pytest.importorskip(codec).compress
    color = create_message(compress_zstd(encode_image(RGB, "rgb8"), compress))
    depth = create_message(compress_zstd(encode_image(MILLIMETERS, "16UC1"), compress))
    np.testing.assert_array_equal(decode_color(color).to_rgb(), RGB)
    np.testing.assert_allclose(decode_depth(depth), METERS, rtol=1e-6)
    assert (get_encoding(color), get_encoding(depth)) == ("rgb8", "16UC1")
    for length in (3, 19, 30, len(color.data) // 2):
        with pytest.raises(InputError):
            decode_color(create_message({"format": "zstd", "data": color.data[:length]}))


def test_decode_zstd_rejects_oversized_header():
    fields = encode_image(RGB, "rgb8") | {"width": 50000, "height": 50000}
    with pytest.raises(InputError, match="too large"):
        decode_color(create_message(compress_zstd(fields, zlib.compress)))


def test_decode_depth_keeps_too_far_on_request():
    message = create_message(encode_image(np.array([[np.inf, -np.inf, 3e38, 1]], np.float32), "32FC1"))
    np.testing.assert_array_equal(decode_depth(message), [[np.nan, -np.inf, np.nan, 1]])
    np.testing.assert_array_equal(decode_depth(message, keep_too_far=True), [[np.inf, -np.inf, np.nan, 1]])


@pytest.mark.parametrize("k", [np.zeros(9), np.eye(3).ravel()])
def test_decode_camera_uses_p_for_placeholder_k(k):
    assert decode_camera(create_message(encode_camera_info(CAMERA), k=k), CAMERA.shape, is_rectified=False) == CAMERA


@pytest.mark.parametrize("frame_id", ["", "a", "ab", "abc", "optical_é"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_parse_serialized_image_matches_rclpy(ros, frame_id, is_compressed):
    from rclpy.serialization import serialize_message
    from sensor_msgs.msg import CompressedImage, Image

    from hcgnet_ros.ros.publishing import fill_message

    fields = {"format": "png", "data": b"12345"} if is_compressed else encode_image(RGB, "rgb8") | {"is_bigendian": 1}
    expected = fill_message(CompressedImage() if is_compressed else Image(), fields)
    fill_message(expected, {"header": encode_header(-5 * 10**9 + 7, frame_id)})
    buffer = serialize_message(expected)
    actual = parse_serialized_image(buffer, is_compressed)
    assert (get_stamp_ns(actual), actual.header.frame_id) == (-5 * 10**9 + 7, frame_id)
    assert all(getattr(actual, name) == getattr(expected, name) for name in fields)
    assert actual.data.obj is buffer


def test_parse_serialized_image_reads_big_endian():
    buffer = bytes(4) + struct.pack(">iII2s2xI4sI2s", 1, 2, 2, b"f", 4, b"png", 2, b"xy")
    actual = parse_serialized_image(buffer, is_compressed=True)
    assert (get_stamp_ns(actual), actual.header.frame_id, actual.format, actual.data) == (10**9 + 2, "f", "png", b"xy")
