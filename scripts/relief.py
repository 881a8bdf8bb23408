"""Measures the lowest block that survives on real planes.

    python scripts/relief.py CASES

CASES holds case directories of the kind `planes`. docs/model.md describes the method.
"""

import sys
from pathlib import Path

import cv2
import numpy as np

from hcgnet_ros import Upsampler
from hcgnet_ros.cli.options import print_rows
from hcgnet_ros.evaluation.camera_protocol import EvaluationSample, find_case_files, open_sample_groups
from hcgnet_ros.utils.resize import resize_nearest

HEIGHTS_MM = (1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)
BLOCK_WIDTH_PX = 8  # In the depth image
BLOCK_SPACING_PX = 48
MIN_RETAINED_FRACTION = 0.8


def find_min_height(upsampler: Upsampler, sample: EvaluationSample, is_painted: bool) -> float | None:
    """Return the lowest of HEIGHTS_MM at which a grid of raised blocks keeps 80 % of its height, in the median."""
    on_plane = resize_nearest(np.isfinite(sample.ground_truth).view(np.uint8), sample.depth.shape)
    centers = np.zeros_like(on_plane)
    centers[::BLOCK_SPACING_PX, ::BLOCK_SPACING_PX] = 1
    centers &= cv2.erode(on_plane, np.ones((2 * BLOCK_WIDTH_PX,) * 2, np.uint8))
    blocks = cv2.dilate(centers, np.ones((BLOCK_WIDTH_PX,) * 2, np.uint8))
    color_blocks = resize_nearest(blocks, sample.color.shape)
    color = sample.color.copy()
    if is_painted:
        color[color_blocks > 0] ^= 64
    block_tops = cv2.erode(color_blocks, np.ones((3, 3), np.uint8)) > 0
    baseline = upsampler(sample.color, sample.depth)
    for height_mm in HEIGHTS_MM:
        output = upsampler(color, sample.depth - blocks * np.float32(height_mm / 1000))
        if 1000 * np.nanmedian((baseline - output)[block_tops]) >= MIN_RETAINED_FRACTION * height_mm:
            return height_mm
    return None


def evaluate_case(upsampler: Upsampler, directory: Path) -> dict[str, object]:
    """Return the planes' distance, the blocks' width, and their minimum heights with and without color contrast."""
    [[sample]] = open_sample_groups(directory, None, None).values()
    distance_m = float(np.nanmedian(sample.ground_truth))
    width_px = BLOCK_WIDTH_PX * sample.color.shape[1] / sample.depth.shape[1]
    assert sample.focal_length_px
    return {
        "camera": directory.name,
        "distance_m": distance_m,
        "width_mm": 1000 * distance_m * width_px / sample.focal_length_px,
        "painted_mm": find_min_height(upsampler, sample, is_painted=True),
        "unpainted_mm": find_min_height(upsampler, sample, is_painted=False),
    }


if __name__ == "__main__":
    model = Upsampler()
    print_rows([evaluate_case(model, file.parent) for file in find_case_files(Path(sys.argv[1]))], as_json=False)
