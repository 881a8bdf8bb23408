"""Draws the README's picture: the first frame of a recording, before and after, as depth and as surface normals.

    python scripts/picture.py RECORDING docs/before_after.jpg

RECORDING is a directory with color/, depth/ and the calibration files. All parameters have the node's defaults.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

from hcgnet_ros.evaluation.baselines import upsample_nearest
from hcgnet_ros.evaluation.metrics import compute_normals
from hcgnet_ros.io.calibration import read_rig
from hcgnet_ros.io.images import read_color, read_depth, write_color
from hcgnet_ros.io.pairing import list_dataset
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.outputs import FrameOutputs, Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

PANEL_WIDTH_PX = 520


def process_first_frame(directory: Path, weights: str) -> FrameOutputs:
    """Return the rectified color, the registered input depth and the output depth."""
    files = list_dataset(directory)[0]
    color = read_color(files.color)
    depth = read_depth(files.depth)
    rig = read_rig(directory).rescale_to_image(color, depth)
    outputs = Output.COLOR | Output.REGISTERED_DEPTH | Output.DEPTH
    return Pipeline(Settings(weights=weights)).process_frame(color, depth, rig, outputs)


def colorize_depth(depth: DepthImage, near_m: float, far_m: float) -> RgbImage:
    """Map log depth from red (near) to blue (far). Invalid pixels are black."""
    levels = np.nan_to_num(np.interp(np.log(depth), np.log([near_m, far_m]), [240, 25])).astype(np.uint8)
    return np.asarray(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO)[..., ::-1] * np.isfinite(depth)[..., None])


def colorize_normals(depth: DepthImage, rays: Array) -> RgbImage:
    """Map the normals to RGB, as in a normal map. Pixels without a normal are black."""
    normals = compute_normals(depth, rays).transpose(1, 2, 0) * (-1, 1, 1)
    return np.asarray(np.nan_to_num(127.5 * (normals + 1)).astype(np.uint8))


def create_panel(image: RgbImage, width: int, label: str) -> RgbImage:
    """Resize `image` to `width`, and add a label and a white border."""
    height = round(image.shape[0] * width / image.shape[1])
    panel = cv2.resize(np.ascontiguousarray(image), (width, height), interpolation=cv2.INTER_AREA)
    (text_width, _), _ = cv2.getTextSize(label, cv2.FONT_HERSHEY_SIMPLEX, 0.7, 1)
    panel[:34, : text_width + 20] = 0
    cv2.putText(panel, label, (10, 25), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255, 255, 255), 1, cv2.LINE_AA)
    cv2.rectangle(panel, (0, 0), (width - 1, height - 1), (255, 255, 255), 2)
    return panel


def main() -> None:
    """Write the color image, and beside it a 2x2 grid of input and output as depth and as normals."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recording", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--weights", default="sensor")
    parser.add_argument("--crop", type=int, nargs=4, metavar=("X", "Y", "WIDTH", "HEIGHT"), help="Default: valid depth")
    arguments = parser.parse_args()

    frame = process_first_frame(arguments.recording, arguments.weights)
    x, y, width, height = arguments.crop or cv2.boundingRect(np.isfinite(frame.depth).view(np.uint8))
    crop = np.s_[y : y + height, x : x + width]
    rays = frame.camera.compute_pinhole_rays()
    depths = {"Input": upsample_nearest(frame.color, frame.registered_depth), "Output": frame.depth}
    near_m, far_m = np.nanpercentile(depths["Input"][crop], (1, 99))
    columns = []
    for name, depth in depths.items():
        depth_panel = create_panel(colorize_depth(depth, near_m, far_m)[crop], PANEL_WIDTH_PX, f"{name} depth")
        normal_panel = create_panel(colorize_normals(depth, rays)[crop], PANEL_WIDTH_PX, f"{name} normals")
        columns.append(np.vstack([depth_panel, normal_panel]))
    color_panel = create_panel(frame.color[crop], 2 * PANEL_WIDTH_PX, "Color")
    color_panel = cv2.resize(color_panel, (color_panel.shape[1], len(columns[0])))
    write_color(arguments.output, np.hstack([color_panel, *columns]))


if __name__ == "__main__":
    main()
