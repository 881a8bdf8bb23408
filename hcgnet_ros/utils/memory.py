"""Image size limits, allocator settings and memory statistics. This module must not import OpenCV."""

import ctypes
import os
import platform
import re
from pathlib import Path

from hcgnet_ros.utils.errors import InputError

MAX_PIXEL_COUNT = 5120 * 3840
MAX_IMAGE_DIMENSION = 16384
SIZE_LIMIT_MESSAGE = f"the limit is {MAX_PIXEL_COUNT:,} pixels (5120x3840), and {MAX_IMAGE_DIMENSION} per dimension"

# From glibc's malloc.h
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def check_image_size(name: str, width: int, height: int) -> None:
    """Raise InputError if an image exceeds the limits. Call this before allocating it."""
    if width * height > MAX_PIXEL_COUNT or max(width, height) > MAX_IMAGE_DIMENSION:
        raise InputError(f"{name} is too large at {width}x{height}; {SIZE_LIMIT_MESSAGE}")


def set_opencv_size_limit() -> None:
    """Make OpenCV reject oversized images from their header, since a small PNG can decode to gigabytes.

    OpenCV reads the limit on import and applies it to the whole process, so entry points call this first.
    """
    os.environ["OPENCV_IO_MAX_IMAGE_PIXELS"] = str(MAX_PIXEL_COUNT)


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure_malloc() -> None:
    """Make glibc keep freed memory, which avoids page faults on each frame's buffers.

    This affects the whole process, so only entry points call it.
    """
    if glibc := _load_glibc():
        glibc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        glibc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        glibc.mallopt(_M_ARENA_MAX, 1)  # Secondary arenas ignore both thresholds above 64 MB.


def trim_heap() -> None:
    """Return freed heap memory to the operating system."""
    if glibc := _load_glibc():
        glibc.malloc_trim(0)


def reset_peak_rss() -> None:
    """Reset this process's peak resident set size to the memory in use. Linux only."""
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")


def get_rss_mb(pid: int | str = "self", peak: bool = False) -> float:
    """Return the current or peak resident set size of a process, in units of 10^6 bytes. Linux only."""
    status = Path(f"/proc/{pid}/status").read_text()
    key = "VmHWM" if peak else "VmRSS"
    return int(re.findall(rf"{key}:\s*(\d+)", status)[0]) * 1024 / 1e6
