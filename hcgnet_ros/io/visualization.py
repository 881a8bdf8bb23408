"""Preview images, error maps and video output."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from hcgnet_ros.geometry.camera import Camera
from hcgnet_ros.io.filesystem import write_atomically
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.resize import resize_image, resize_nearest
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

_MAX_ERROR_FRACTION = 0.1  # Of the ground truth's range
_PANEL_WIDTH = 400
_INVALID_DEPTH_M = 1e6
_VIDEO_CODECS = {".mp4": "mp4v", ".mkv": "mp4v", ".avi": "MJPG"}


def render_preview(
    color: RgbImage, input_depth: DepthImage, output_depth: DepthImage, roi: tuple[slice, slice], camera: Camera
) -> RgbImage:
    """Render three panels in a row: the input's depth edges on the color, the shaded input and the shaded output.

    Args:
        color: (H, W, 3) rectified image.
        input_depth: Registered depth of any size that covers `roi`.
        output_depth: (H, W) upsampled depth.
        roi: Rows and columns within (H, W).
        camera: The intrinsics of `color` and `output_depth`.
    """
    panel_camera = camera.limit_width(_PANEL_WIDTH)
    panel_shape = panel_camera.shape
    rows, columns = (
        slice(span.start * new_size // size, -(-span.stop * new_size // size))
        for span, new_size, size in zip(roi, panel_shape, camera.shape)
    )
    input_depth = np.where((input_depth > 0) & (input_depth < np.inf), input_depth, np.float32("nan"))
    bilinear_input = np.full(panel_shape, np.nan, np.float32)
    nearest_input = bilinear_input.copy()
    roi_shape = bilinear_input[rows, columns].shape
    bilinear_input[rows, columns] = resize_image(input_depth, roi_shape, cv2.INTER_LINEAR)
    nearest_input[rows, columns] = resize_nearest(input_depth, roi_shape)
    valid_depths = bilinear_input[bilinear_input > 0][::7]
    near, far = np.quantile(valid_depths, (0.005, 0.995)) if valid_depths.size else (1, 2)
    panels = {
        "edges": _draw_depth_edges(resize_image(color, panel_shape, cv2.INTER_LINEAR), nearest_input),
        "input": _shade_depth(bilinear_input, near, far, panel_camera.fx),
        "output": _shade_depth(resize_image(output_depth, panel_shape, cv2.INTER_LINEAR), near, far, panel_camera.fx),
    }
    return np.hstack([draw_label(panel, label) for label, panel in panels.items()])


def _draw_depth_edges(color: RgbImage, depth: DepthImage) -> RgbImage:
    """Return a copy with the near side of each depth edge in green, also across a narrow band of invalid pixels."""
    filled = np.nan_to_num(depth, nan=_INVALID_DEPTH_M)
    adjacent_max = cv2.dilate(filled, np.ones((3, 3), np.uint8))
    nearby_valid_max = cv2.dilate(np.nan_to_num(depth), np.ones((9, 9), np.uint8))
    min_depth_ratio = np.where(adjacent_max < _INVALID_DEPTH_M, 1.06, 1.2)
    image = color.copy()
    image[np.minimum(adjacent_max, nearby_valid_max) > min_depth_ratio * filled] = 0, 255, 0
    return image


def _shade_depth(depth: DepthImage, near: float, far: float, focal_length_px: float) -> RgbImage:
    """Color by log depth, red at `near`, blue at `far` and black where invalid, and light from the upper left."""
    slope_x, slope_y = (
        np.nan_to_num(cv2.Sobel(np.log(depth), -1, *orders, ksize=1)) * (focal_length_px / 2)
        for orders in ((1, 0), (0, 1))
    )
    lighting = (0.7 - 0.35 * slope_x - 0.35 * slope_y) / np.sqrt(1 + slope_x * slope_x + slope_y * slope_y)
    is_valid = np.isfinite(depth) & (depth > 0)
    normalized = np.log(far / np.where(is_valid, depth, far)) / max(np.log(far / near), 0.01)
    colors = _apply_colormap(0.08 + 0.88 * normalized.clip(0, 1), cv2.COLORMAP_TURBO) * is_valid[..., None]
    return np.asarray(colors * (0.4 + 0.75 * lighting.clip(0, 0.8))[..., None].astype(np.float32), np.uint8)


def render_error_maps(color: RgbImage, ground_truth: Array, outputs: Mapping[str, Array]) -> RgbImage:
    """Render the ground truth and each named output above the color and each output's absolute error.

    An error is white at a tenth of the ground truth's range. `color` and `ground_truth` are cropped to the outputs.
    """
    height, width = next(iter(outputs.values())).shape
    ground_truth = ground_truth[:height, :width]
    minimum = np.nanmin(ground_truth)
    depth_range = max(np.nanmax(ground_truth) - minimum, 1e-6)
    top_row = [
        draw_label(_apply_colormap((image - minimum) / depth_range, cv2.COLORMAP_TURBO), name)
        for name, image in {"truth": ground_truth, **outputs}.items()
    ]
    bottom_row = [draw_label(color[:height, :width].copy(), "color")]
    for output in outputs.values():
        error = np.abs(output - ground_truth) / (_MAX_ERROR_FRACTION * depth_range)
        bottom_row.append(draw_label(_apply_colormap(error, cv2.COLORMAP_HOT), "error"))
    return np.vstack([np.hstack(top_row), np.hstack(bottom_row)])


def draw_label(image: RgbImage, label: str) -> RgbImage:
    """Draw `label` in the upper left corner of `image`, in place, and return the image."""
    font_scale = max(0.4, image.shape[0] / 700)
    image[: round(42 * font_scale), : round(135 * font_scale)] //= 3
    origin = (round(10 * font_scale), round(30 * font_scale))
    cv2.putText(image, label, origin, cv2.FONT_HERSHEY_SIMPLEX, font_scale, (255, 255, 255), 1, cv2.LINE_AA)
    return image


def _apply_colormap(values: Array, colormap: int) -> RgbImage:
    """Map values from 0 to 1 to colors. NaN counts as 0."""
    levels = (255 * np.nan_to_num(values).clip(0, 1)).astype(np.uint8)
    return cv2.cvtColor(cv2.applyColorMap(levels, colormap), cv2.COLOR_BGR2RGB)


@contextmanager
def open_video_writer(path: Path, rate: float) -> Iterator[Callable[[RgbImage], None]]:
    """Yield a function that appends a frame to a video of `rate` Hz. The file appears when the context exits.

    All frames are resized to the size of the first, rounded up to even numbers.
    """
    if not (codec := _VIDEO_CODECS.get(path.suffix.lower())):
        raise InputError(f"{path} must end in {' or '.join(_VIDEO_CODECS)}")
    writer = cv2.VideoWriter()
    size = (0, 0)
    frame_count = 0

    def write_frame(image: RgbImage) -> None:
        nonlocal size, frame_count
        if not frame_count:
            height, width = image.shape[:2]
            size = width + width % 2, height + height % 2
            if not writer.open(str(temporary_path), cv2.VideoWriter_fourcc(*codec), round(rate, 1) or 10, size):  # type: ignore[attr-defined]
                raise OSError(f"OpenCV cannot write {path}; try .avi")
        writer.write(cv2.cvtColor(cv2.resize(image, size), cv2.COLOR_RGB2BGR))
        frame_count += 1

    with write_atomically(path) as temporary_path:
        try:
            yield write_frame
        finally:
            writer.release()
        if (stored_count := _count_video_frames(temporary_path)) < frame_count:  # OpenCV ignores failed writes.
            raise OSError(f"only {stored_count} of {frame_count} frames could be written to {path}; is the disk full?")


def _count_video_frames(path: Path) -> int:
    capture = cv2.VideoCapture(str(path))
    frame_count = 0
    while capture.grab():
        frame_count += 1
    capture.release()
    return frame_count
