"""Decoding, reading and writing of color and depth images."""

import io
import logging
from pathlib import Path

import cv2
import numpy as np

from hcgnet_ros.io.filesystem import write_atomically
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.memory import SIZE_LIMIT_MESSAGE, check_image_size
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage
from hcgnet_ros.utils.units import convert_raw_depth, convert_to_millimeters, count_uint16_overflows

log = logging.getLogger(__name__)

_OPENCV_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".tif", ".tiff", ".bmp", ".dib", ".webp", ".jp2", ".avif", ".jxl", ".gif"),
    *(".pgm", ".ppm", ".pnm", ".pbm", ".pam", ".sr", ".ras", ".hdr"),
)
# Which codecs exist depends on how OpenCV was built.
IMAGE_SUFFIXES = tuple(suffix for suffix in _OPENCV_SUFFIXES if cv2.haveImageWriter(suffix))
ARRAY_SUFFIXES = (".pfm", ".npy")
DEPTH_SUFFIXES = (".png", ".tiff", ".tif", ".npy")  # Those that `write_depth` accepts
SUPPORTED_FORMATS_MESSAGE = f"supported are {' '.join(IMAGE_SUFFIXES)}, and for depth also {' '.join(ARRAY_SUFFIXES)}"
_JPEG_START_OF_IMAGE = b"\xff\xd8"
_JPEG_START_OF_SCAN = b"\xff\xda"
_JPEG_END_OF_IMAGE = b"\xff\xd9"
_COLOR_FLAGS = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION  # An EXIF rotation would misalign color and depth.


class ImageDecodeError(InputError):
    """Bytes that are truncated, corrupt or of an unsupported format."""


def decode_image_buffer(name: str, data: Array, flags: int = cv2.IMREAD_UNCHANGED) -> Array:
    """Decode a compressed image.

    Args:
        name: Identifies the image in error messages.
        data: (N,) uint8 content of a file or message.
        flags: `cv2.IMREAD_*` flags.

    Returns:
        (H, W) or (H, W, C) pixels in OpenCV's channel order.

    Raises:
        InputError: The image cannot be decoded or exceeds the size limits.
    """
    try:
        image = cv2.imdecode(data, flags)
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise
        if error.func == "validateInputImageSize":
            raise InputError(f"{name} is too large; {SIZE_LIMIT_MESSAGE}") from error
        image = None
    if image is None or _is_truncated_jpeg(data):
        raise ImageDecodeError(f"{name} cannot be read as an image: its {len(data)} bytes are truncated or corrupt")
    check_image_size(name, image.shape[1], image.shape[0])
    return image


def _is_truncated_jpeg(data: Array) -> bool:
    """Detect a JPEG without its end marker, which OpenCV 4 would pad with invented pixels."""
    if not cv2.__version__.startswith("4") or data[:2].tobytes() != _JPEG_START_OF_IMAGE:
        return False
    content = data.tobytes()
    return content.rfind(_JPEG_END_OF_IMAGE) < content.rfind(_JPEG_START_OF_SCAN)


def _read_image(path: Path, flags: int) -> Array:
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    try:
        return decode_image_buffer(str(path), np.fromfile(path, np.uint8), flags)
    except ImageDecodeError as error:
        if path.suffix.lower() in (*IMAGE_SUFFIXES, ".pfm", ""):
            raise
        format_name = path.suffix[1:].upper()
        raise InputError(
            f"{path} cannot be read as an image of format {format_name}; {SUPPORTED_FORMATS_MESSAGE}"
        ) from error


def read_color(path: Path) -> RgbImage:
    """Read an image of any channel count and bit depth as 8-bit RGB."""
    return cv2.cvtColor(_read_image(path, _COLOR_FLAGS), cv2.COLOR_BGR2RGB)


def read_raw_depth(path: Path) -> Array:
    """Read the stored values of an image, PFM or .npy file, without converting their type or unit."""
    if path.suffix.lower() == ".npy":
        return _read_npy(path)
    image = _read_image(path, cv2.IMREAD_UNCHANGED)
    if path.suffix.lower() != ".pfm":
        return image
    with path.open("rb") as file:
        header_scale = abs(float(file.read(100).split()[3]))
    return image * np.float32(header_scale)  # OpenCV divides by it, but in Middlebury's files it is only informative.


def _read_npy(path: Path) -> Array:
    try:
        array: Array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read as an array of numbers: {error}") from error
    if array.ndim != 2:
        array = array.squeeze()
    if array.ndim != 2:
        raise InputError(f"{path} has shape {array.shape}; depth must be (height, width)")
    check_image_size(str(path), array.shape[1], array.shape[0])
    return np.array(array)


def read_depth(path: Path, unit: float | None = None, too_near: float = np.nan) -> DepthImage:
    """Read a depth file as (H, W) float32 meters with NaN for invalid pixels.

    Args:
        path: An image, PFM or .npy file.
        unit: Meters per stored unit. By default, integers are millimeters and floats are meters.
        too_near: The value that replaces -Inf.
    """
    image = read_raw_depth(path)
    try:
        depth = convert_raw_depth(image, unit)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    depth[depth == -np.inf] = too_near
    return depth


def read_gray_levels(path: Path) -> Array:
    """Read 8-bit depth or disparity, the format of the paper's test sets, as (H, W) float32 from 0 to 255."""
    image = np.atleast_3d(read_raw_depth(path))
    if image.dtype != np.uint8 or np.ptp(image[..., :3], axis=2).any():
        raise InputError(f"{path} is not 8-bit grayscale, which this protocol requires")
    return image[..., 0].astype(np.float32)


def _write_image(path: Path, image: Array) -> None:
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        raise InputError(f"{path} cannot be written as an image; use a suffix such as .png or .jpg")
    try:
        is_encoded, content = cv2.imencode(path.suffix, image)
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise
        is_encoded = False
    if not is_encoded:
        raise InputError(f"{path} cannot be written: {path.suffix} cannot hold an image of shape {image.shape}")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.data)


def write_color(path: Path, color: RgbImage) -> None:
    """Write an RGB image atomically, in the format of the path's suffix."""
    _write_image(path, cv2.cvtColor(color, cv2.COLOR_RGB2BGR))


def write_depth(path: Path, depth: DepthImage) -> None:
    """Write depth atomically: PNG as 16-bit millimeters with 0 for invalid, TIFF and .npy as float meters with NaN."""
    suffix = path.suffix.lower()
    if suffix not in DEPTH_SUFFIXES:
        raise InputError(f"{path} must end in .png for 16-bit millimeters, or in .tiff or .npy for meters")
    if suffix == ".npy":
        buffer = io.BytesIO()  # On a real file, NumPy drops the error code of a failed write.
        np.save(buffer, depth)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())
    elif suffix == ".png":
        if count := count_uint16_overflows(depth):
            log.warning(
                "%s: %d pixels lie beyond 65.5 m and became invalid; .tiff or .npy would hold them", path, count
            )
        _write_image(path, convert_to_millimeters(depth))
    else:
        _write_image(path, depth)
