"""Color images in a camera's channel order, and their conversion to rectified RGB."""

from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from hcgnet_ros.geometry.camera import Camera
from hcgnet_ros.utils.resize import resize_image
from hcgnet_ros.utils.types import Array, RgbImage

# For each channel order: the indices of red, green and blue, and OpenCV's code for the conversion to RGB
CHANNEL_ORDERS = {
    "rgb": ((0, 1, 2), None),
    "bgr": ((2, 1, 0), cv2.COLOR_BGR2RGB),
    "rgba": ((0, 1, 2), cv2.COLOR_RGBA2RGB),
    "bgra": ((2, 1, 0), cv2.COLOR_BGRA2RGB),
}


class ColorImage(NamedTuple):
    """A uint8 (H, W, C) image in one of CHANNEL_ORDERS. Conversion to RGB is deferred until after downscaling."""

    pixels: Array
    order: str = "rgb"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the RGB image."""
        return (*self.pixels.shape[:2], 3)

    def to_rgb(self) -> RgbImage:
        """Return the image as RGB, without a copy if it already is."""
        conversion = CHANNEL_ORDERS[self.order][1]
        return self.pixels if conversion is None else cv2.cvtColor(self.pixels, conversion)


@lru_cache(maxsize=4)
def get_undistortion_maps(camera: Camera) -> tuple[Array, Array]:
    """Return the cached fixed-point maps with which `cv2.remap` rectifies the images of `camera`."""
    pixels = camera.compute_source_pixels(camera.remove_distortion())
    return cv2.convertMaps(pixels[..., 0], pixels[..., 1], cv2.CV_16SC2)


def create_thumbnail(image: ColorImage, camera: Camera, width: int) -> tuple[RgbImage, Camera]:
    """Return a rectified RGB image of at most `width` columns, and its camera. Large images alias, for speed."""
    pixels = image.pixels
    camera = camera.limit_width(width)
    for factor in (2, 1):
        if pixels.shape[1] > factor * width:
            pixels = resize_image(pixels, (factor * camera.height, factor * width), cv2.INTER_LINEAR)
    if camera.distortion:
        pixels = cv2.remap(pixels, *get_undistortion_maps(camera), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return ColorImage(pixels, image.order).to_rgb(), camera.remove_distortion()


class Rectification:
    """Resizes and undistorts color images, and converts them to RGB."""

    def __init__(self, source: Camera, target: Camera, device: torch.device, allow_opencv: bool = True) -> None:
        """Precompute the undistortion map.

        Args:
            source: The camera of the input images.
            target: `source` without distortion, at the same or a lower resolution.
            device: The device of the images.
            allow_opencv: Whether to use OpenCV on a CPU, where it is several times faster than torch.
        """
        self._shape = target.shape
        self._uses_opencv = allow_opencv and device.type == "cpu"
        self._needs_area_filter = source.width > 2 * target.width  # Bilinear resizing would skip pixels.
        self._map: Tensor | None = None
        if source.distortion:
            size = np.array([target.width, target.height], np.float32)
            pixels = source.resize(target.width, target.height).compute_source_pixels(target)
            coordinates = pixels.transpose(2, 0, 1).copy() if self._uses_opencv else (2 * pixels + 1) / size - 1
            self._map = torch.from_numpy(coordinates).to(device)

    def __call__(self, pixels: Tensor, order: str = "rgb") -> Tensor:
        """Return the target's uint8 (H, W, 3) RGB image for a uint8 (h, w, C) image in one of CHANNEL_ORDERS."""
        if self._uses_opencv:
            return torch.from_numpy(self._rectify_with_opencv(pixels.numpy(), order))
        return self._rectify_with_torch(pixels, order)

    def _rectify_with_opencv(self, image: Array, order: str) -> RgbImage:
        if image.shape[:2] != self._shape:
            image = resize_image(image, self._shape, cv2.INTER_AREA if self._needs_area_filter else cv2.INTER_LINEAR)
        if self._map is not None:
            if image.shape[2] == 3:  # cv2.remap is faster on four channels than on three.
                image = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA)
                order += "a"
            x, y = self._map.numpy()
            image = cv2.remap(image, x, y, cv2.INTER_LINEAR)
        return ColorImage(image, order).to_rgb()

    def _rectify_with_torch(self, pixels: Tensor, order: str) -> Tensor:
        planes = torch.stack([pixels[..., channel] for channel in CHANNEL_ORDERS[order][0]]).float()[None]
        if pixels.shape[:2] != self._shape:
            mode = "area" if self._needs_area_filter else "bilinear"
            planes = nn.functional.interpolate(planes, self._shape, mode=mode)
        if self._map is not None:
            planes = nn.functional.grid_sample(planes, self._map[None], align_corners=False)
        return planes[0].round_().to(torch.uint8).permute(1, 2, 0).contiguous()
