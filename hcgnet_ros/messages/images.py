"""Decodes Image and CompressedImage messages, in each supported encoding and transport."""

import importlib
import io
import struct
import zlib
from collections.abc import Collection
from contextlib import suppress
from types import SimpleNamespace
from typing import NamedTuple

import cv2
import numpy as np

from hcgnet_ros.geometry.rectification import CHANNEL_ORDERS, ColorImage
from hcgnet_ros.io.images import decode_image_buffer
from hcgnet_ros.messages.fields import Message
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.memory import check_image_size
from hcgnet_ros.utils.types import Array, DepthImage
from hcgnet_ros.utils.units import convert_to_meters


class _PixelFormat(NamedTuple):
    channel_count: int
    channel_bytes: int
    channel_order: str = "rgb"
    conversion: int | None = None  # The cv2.cvtColor code that gives RGB.


# ROS names a Bayer pattern by its first two rows, and OpenCV by its second row from the second column.
_SINGLE_CHANNEL_CONVERSIONS = {
    "mono": cv2.COLOR_GRAY2RGB,
    "bayer_rggb": cv2.COLOR_BayerBG2RGB,
    "bayer_bggr": cv2.COLOR_BayerRG2RGB,
    "bayer_gbrg": cv2.COLOR_BayerGR2RGB,
    "bayer_grbg": cv2.COLOR_BayerGB2RGB,
}
_INTERLEAVED_FORMATS = {
    **{f"{order}{8 * size}": _PixelFormat(len(order), size, order) for size in (1, 2) for order in CHANNEL_ORDERS},
    **{
        f"{name}{8 * size}": _PixelFormat(1, size, conversion=code)
        for size in (1, 2)
        for name, code in _SINGLE_CHANNEL_CONVERSIONS.items()
    },
    **dict.fromkeys(("yuv422", "uyvy"), _PixelFormat(2, 1, conversion=cv2.COLOR_YUV2RGB_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), _PixelFormat(2, 1, conversion=cv2.COLOR_YUV2RGB_YUY2)),
    # cv_bridge gives these names to an OpenCV matrix, whose channels are BGR by convention.
    "8UC1": _PixelFormat(1, 1, conversion=cv2.COLOR_GRAY2RGB),
    "8UC3": _PixelFormat(3, 1, "bgr"),
    "8UC4": _PixelFormat(4, 1, "bgra"),
}
_YUV420_CONVERSIONS = {"nv12": cv2.COLOR_YUV2RGB_NV12, "nv21": cv2.COLOR_YUV2RGB_NV21}
# Limited-range BT.601, which OpenCV uses for the other YUV formats. The last column is the offset.
_YUV_TO_RGB = np.array([[1.164, 0, 1.596, -222.9], [1.164, -0.392, -0.813, 135.6], [1.164, 2.017, 0, -276.8]])

COLOR_ENCODINGS = (*_INTERLEAVED_FORMATS, *_YUV420_CONVERSIONS, "nv24")
DEPTH_ENCODINGS = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4", "64FC1": "f8"}  # With their NumPy types.

_COMPRESSED_DEPTH_HEADER = struct.Struct("<iff")  # Format, and the A and B of depth = A / (value - B).
_ZSTD_HEADER = struct.Struct("<IIBII")  # Height, width, is_bigendian, step, and the length of the encoding.
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_MAX_BYTES_PER_PIXEL = 16  # Twice the widest encoding, which leaves room for row padding.


def decode_color(message: Message) -> ColorImage:
    """Return the 8-bit color image of an Image or CompressedImage. Raises InputError if it is invalid."""
    message = _unwrap_zstd(message)
    if hasattr(message, "format"):
        return _decode_compressed_color(message)
    if message.encoding not in COLOR_ENCODINGS:
        raise _create_encoding_error("color", message.encoding, COLOR_ENCODINGS, DEPTH_ENCODINGS)
    if message.encoding not in _INTERLEAVED_FORMATS:
        return ColorImage(_decode_semi_planar(message))
    channel_count, channel_bytes, channel_order, conversion = _INTERLEAVED_FORMATS[message.encoding]
    if channel_count == 2:
        _check_even_size(message, message.width)
    rows = _read_rows(message, "color", channel_count * channel_bytes)
    high_byte = 0 if message.is_bigendian else channel_bytes - 1
    pixels = rows[:, high_byte::channel_bytes].reshape(message.height, message.width, channel_count)
    return ColorImage(pixels if conversion is None else cv2.cvtColor(pixels, conversion), channel_order)


def decode_depth(message: Message, unit: float = 0, keep_too_far: bool = False) -> DepthImage:
    """Return float32 (H, W) meters, with NaN for invalid and -inf for too near.

    Args:
        message: An Image or CompressedImage.
        unit: Meters per stored unit. 0 means millimeters for integers and meters for floats.
        keep_too_far: Keep +inf, which means that nothing is in range (REP 117), instead of replacing it by NaN.
    """
    message = _unwrap_zstd(message)
    if hasattr(message, "format"):
        raw_depth = _decode_compressed_depth(message)
    elif message.encoding in DEPTH_ENCODINGS:
        dtype = np.dtype((">" if message.is_bigendian else "<") + DEPTH_ENCODINGS[message.encoding])
        raw_depth = np.ascontiguousarray(_read_rows(message, "depth", dtype.itemsize)).view(dtype)
    else:
        raise _create_encoding_error("depth", message.encoding, DEPTH_ENCODINGS, COLOR_ENCODINGS)
    depth = convert_to_meters(raw_depth, unit)
    if keep_too_far and raw_depth.dtype.kind == "f":
        depth[raw_depth == np.inf] = np.inf
    return depth


def get_encoding(message: Message) -> str:
    """Return the pixel encoding. For a CompressedImage whose format names none, return the codec."""
    message = _unwrap_zstd(message)
    return str(message.format.partition(";")[0].strip() if hasattr(message, "format") else message.encoding)


def parse_serialized_image(buffer: bytes, is_compressed: bool) -> Message:
    """Read an Image or CompressedImage from plain CDR. Its `data` is a view of `buffer`, so no pixel is copied."""
    view = memoryview(buffer)
    byte_order = "<" if buffer[1] & 1 else ">"
    offset = 4  # After the encapsulation header.

    def read_number(code: str) -> int:
        nonlocal offset
        size = struct.calcsize(code)
        offset += -offset % size + size
        return int(struct.unpack_from(byte_order + code, buffer, offset - size)[0])

    def read_sequence() -> memoryview:
        nonlocal offset
        length = read_number("I")
        offset += length
        return view[offset - length : offset]

    def read_string() -> str:
        return bytes(read_sequence()).rstrip(b"\0").decode(errors="replace")

    stamp = SimpleNamespace(sec=read_number("i"), nanosec=read_number("I"))
    header = SimpleNamespace(stamp=stamp, frame_id=read_string())
    if is_compressed:
        return SimpleNamespace(header=header, format=read_string(), data=read_sequence())
    return SimpleNamespace(
        header=header,
        height=read_number("I"),
        width=read_number("I"),
        encoding=read_string(),
        is_bigendian=read_number("B"),
        step=read_number("I"),
        data=read_sequence(),
    )


def _create_encoding_error(
    stream: str, encoding: str, supported: Collection[str], other_stream_encodings: Collection[str]
) -> InputError:
    hint = "; are the color and depth topics swapped?" if encoding in other_stream_encodings else ""
    return InputError(f"the {stream} encoding '{encoding}' is not one of {', '.join(supported)}{hint}")


def _check_even_size(message: Message, *subsampled_dimensions: int) -> None:
    if any(dimension % 2 for dimension in subsampled_dimensions):
        size = f"{message.width}x{message.height}"
        raise InputError(f"a {message.encoding} image cannot be {size}: chroma subsampling needs an even size")


def _read_rows(
    message: Message, stream: str, pixel_bytes: int, plane_count: float = 1, keep_padding: bool = False
) -> Array:
    """Validate the layout, and return uint8 (height * plane_count, bytes per row) without copying."""
    width, height, step = message.width, message.height, message.step
    if not width or not height:
        raise InputError(f"the {stream} image is empty: {width}x{height}")
    check_image_size(f"the {stream} image", width, height)
    data = np.frombuffer(message.data, np.uint8)
    row_count = int(height * plane_count)
    if step >= width * plane_count and step * height == len(data):  # Some drivers include all planes in the step.
        step = int(step / plane_count)
    if step < width * pixel_bytes:
        raise InputError(
            f"the {stream} image's step of {step} bytes is too short for {width} {message.encoding} pixels"
        )
    if len(data) < step * row_count:
        raise InputError(f"the {stream} image's data is too short: {len(data)} bytes for {row_count} rows of {step}")
    return data[: step * row_count].reshape(row_count, step)[:, : step if keep_padding else width * pixel_bytes]


def _decode_semi_planar(message: Message) -> Array:
    """Convert a luma plane followed by an interleaved chroma plane to RGB."""
    height, width = message.height, message.width
    if message.encoding in _YUV420_CONVERSIONS:
        _check_even_size(message, width, height)
        return cv2.cvtColor(_read_rows(message, "color", 1, plane_count=1.5), _YUV420_CONVERSIONS[message.encoding])
    rows = _read_rows(message, "color", 1, plane_count=3, keep_padding=True)
    chroma = rows[height:].reshape(height, -1)[:, : 2 * width].reshape(height, width, 2)
    return cv2.transform(np.dstack([rows[:height, :width], chroma]), _YUV_TO_RGB)


def _decode_compressed_color(message: Message) -> ColorImage:
    """Interpret the format "<encoding>; <codec> compressed <stored encoding>" as compressed_image_transport does."""
    encoding, separator, compression = message.format.partition(";")
    data = np.frombuffer(message.data, np.uint8)
    pixel_format = _INTERLEAVED_FORMATS.get(encoding.strip())
    is_bayer = encoding.startswith("bayer")
    # Depth has no EXIF orientation, so color must not be rotated by its own.
    flags = (cv2.IMREAD_ANYCOLOR if is_bayer else cv2.IMREAD_COLOR) | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = decode_image_buffer("the compressed color", data, flags)
    if pixels.ndim == 2:
        if pixel_format is None or pixel_format.conversion is None:
            raise _create_encoding_error("color", encoding, COLOR_ENCODINGS, ())
        return ColorImage(cv2.cvtColor(pixels, pixel_format.conversion))
    is_stored_as_rgb = separator and encoding.startswith(("rgb", "bgr")) and "compressed bgr" not in compression
    return ColorImage(pixels if is_stored_as_rgb else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


def _decode_compressed_depth(message: Message) -> Array:
    """Return the stored values of the `compressed` and `compressedDepth` transports: uint16, or float32 meters."""
    encoding, _, codec = (part.strip() for part in message.format.partition(";"))
    if encoding not in DEPTH_ENCODINGS and not codec:  # The format is a bare codec, such as "png".
        encoding, codec = "16UC1", encoding
    if encoding not in DEPTH_ENCODINGS or "jp" in codec.lower():
        raise InputError(f"the depth format '{message.format}' is not 16UC1 or 32FC1, as PNG or RVL")
    data = np.frombuffer(message.data, np.uint8)
    is_rvl = "rvl" in codec.lower()
    has_header = is_rvl or not codec or "compressedDepth" in codec
    payload = data[_COMPRESSED_DEPTH_HEADER.size :] if has_header else data
    image = decode_rvl(payload) if is_rvl else decode_image_buffer("the compressed depth", payload)
    is_quantized = has_header and encoding == "32FC1"
    if image.ndim != 2 or image.dtype != (np.uint16 if is_quantized else np.dtype(DEPTH_ENCODINGS[encoding])):
        raise InputError(f"the compressed depth image does not hold one channel of 16 bits, or of {encoding}")
    if not is_quantized:
        return image
    _, numerator, offset = _COMPRESSED_DEPTH_HEADER.unpack_from(data.data)
    with np.errstate(all="ignore"):
        return np.where(image > 0, numerator / (image.astype(np.float32) - offset), np.nan).astype(np.float32)


def _unwrap_zstd(message: Message) -> Message:
    """Return the Image inside a message of the zstd transport, and any other message as it is."""
    if getattr(message, "format", "") != "zstd":
        return message
    data = bytes(message.data)
    if len(data) < _ZSTD_HEADER.size:
        raise InputError(f"the zstd image is truncated or corrupt: it has {len(data)} bytes")
    height, width, is_bigendian, step, encoding_length = _ZSTD_HEADER.unpack_from(data)
    check_image_size("the zstd image", width, height)
    payload_offset = _ZSTD_HEADER.size + encoding_length
    return SimpleNamespace(
        height=height,
        width=width,
        is_bigendian=is_bigendian,
        step=step,
        encoding=data[_ZSTD_HEADER.size : payload_offset][:32].decode(errors="replace"),
        data=_decompress(data[payload_offset:], max_bytes=min(3 * step, _MAX_BYTES_PER_PIXEL * width) * height + 1),
    )


def _decompress(payload: bytes, max_bytes: int) -> bytes:
    """Decompress Zstandard, or the gzip that early versions of the zstd transport send."""
    if not payload.startswith(_ZSTD_MAGIC):
        try:
            return zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(payload, max_bytes)  # 32 detects the header.
        except zlib.error as error:
            raise InputError(f"the zstd image is truncated or corrupt: {error}") from error
    for module_name in ("compression.zstd", "zstandard"):  # The first is in the standard library from Python 3.14.
        with suppress(ImportError):
            zstd = importlib.import_module(module_name)
            try:
                with zstd.open(io.BytesIO(payload), "rb") as stream:
                    return bytes(stream.read(max_bytes))
            except (zstd.ZstdError, EOFError) as error:
                raise InputError(f"the zstd image is truncated or corrupt: {error}") from error
    raise InputError("the zstd transport needs Python 3.14, or the package zstandard (python3-zstandard)")


def decode_rvl(data: Array) -> Array:
    """Decode RVL (Wilson, 2017) to uint16 (H, W). `data` is uint8, and starts with the width and the height."""
    corrupt = InputError("the RVL depth is truncated or corrupt")
    words = np.frombuffer(data[: len(data) // 4 * 4].tobytes(), "<u4")
    if len(words) < 3 or not words[0] or not words[1]:
        raise corrupt
    width, height = map(int, words[:2])
    check_image_size("the RVL depth", width, height)
    values = _decode_varints(words[2:])

    # The values repeat: a count of zeros, a count of nonzero pixels, and one zigzag-coded delta for each of those.
    counts = []
    offset = pixel_count = 0
    while pixel_count < width * height and offset + 1 < len(values):
        zero_count = values.item(offset)
        nonzero_count = values.item(offset + 1)
        counts += [zero_count, nonzero_count]
        offset += 2 + nonzero_count
        pixel_count += zero_count + nonzero_count
    if pixel_count != width * height or offset > len(values):
        raise corrupt
    run_lengths = np.array(counts)
    is_nonzero_run = np.arange(len(counts)) % 2 == 1
    zigzag = values[:offset][np.repeat(is_nonzero_run, np.where(is_nonzero_run, run_lengths, 2))]
    image = np.zeros(pixel_count, np.uint16)
    image[np.repeat(is_nonzero_run, run_lengths)] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1)).astype(np.uint16)
    return image.reshape(height, width)


def _decode_varints(words: Array) -> Array:
    """Decode integers in which each nibble has a continuation bit and three value bits, least significant first."""
    octets = words.astype(">u4").view(np.uint8)
    nibbles = np.stack([octets >> 4, octets & 15], 1).ravel()
    last_nibbles = np.flatnonzero(nibbles < 8)
    values = nibbles[last_nibbles].astype(np.int64)
    lengths = np.diff(last_nibbles, prepend=-1)
    incomplete = np.arange(len(values))
    for distance in range(1, 11):
        incomplete = incomplete[lengths[incomplete] > distance]
        values[incomplete] = values[incomplete] << 3 | nibbles[last_nibbles[incomplete] - distance] & 7
    return values
