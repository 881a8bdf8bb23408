"""`hcgnet export`."""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch

from hcgnet_ros.cli.options import add_parameter_options, parse_settings, parse_size
from hcgnet_ros.io.filesystem import write_atomically
from hcgnet_ros.models.export import export_onnx
from hcgnet_ros.models.weights import load_weights, select_weights
from hcgnet_ros.offline.sample_scene import create_sample_rig, render_sample_frame
from hcgnet_ros.pipeline.frame_geometry import create_registered_rig
from hcgnet_ros.utils.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("--out", type=Path, required=True, help="The .onnx file to write. It must not exist.")
    parser.add_argument(
        "--size",
        type=parse_size,
        default=(640, 480),
        help="The size of the color image and the output. Default: 640x480.",
    )
    parser.add_argument(
        "--depth-size",
        type=parse_size,
        help="The size of the registered depth. Default: --size divided by --scale, or by 4.",
    )
    parser.add_argument(
        "--float16",
        action="store_true",
        help="Export the trunk in float16, for TensorRT. The inputs, the head and the outputs stay float32.",
    )
    add_parameter_options(parser, ("weights", "scale"))


def run(arguments: argparse.Namespace) -> None:
    """Export the weights that suit the requested sizes."""
    if arguments.out.exists():
        raise InputError(f"{arguments.out} exists; name a new file")
    settings = parse_settings(arguments)
    if arguments.depth_size and settings.scale:
        raise InputError("give --depth-size or --scale, not both")
    width, height = arguments.size
    rig = create_sample_rig(width, height, settings.scale or 4, registered=True)
    if arguments.depth_size:
        rig = create_registered_rig(rig.color.shape, arguments.depth_size[::-1], rig.color.fx)
    weights_by_path = load_weights(settings.weights)
    descriptor = weights_by_path[select_weights(width / rig.depth.width, weights_by_path)].descriptor
    color, depth = (torch.from_numpy(image)[None] for image in render_sample_frame(rig))
    spec = descriptor.create_export_spec(color, depth)
    precision = torch.float16 if arguments.float16 else torch.float32
    with write_atomically(arguments.out) as temporary_path:
        agreement = export_onnx(spec, temporary_path, precision, partial(print, file=sys.stderr, flush=True))
    print(f"Wrote {arguments.out}. ONNX Runtime agrees with torch on {agreement:.3%} of a sample frame's pixels")
