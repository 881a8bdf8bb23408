"""The second half of scripts/demo: starts the built node and player, subscribes to the output, and scores it.

The scene is Motorcycle from Middlebury 2014 (Scharstein et al.), as shipped by scikit-image. It is not training data.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import rclpy
from sensor_msgs.msg import Image, PointCloud2
from skimage.data import stereo_motorcycle

from hcgnet_ros.cli.options import print_rows
from hcgnet_ros.evaluation.baselines import upsample_nearest
from hcgnet_ros.evaluation.sensor_protocol import compute_sensor_metrics, simulate_protocol_sensor
from hcgnet_ros.geometry.camera import Camera
from hcgnet_ros.io.calibration import write_camera
from hcgnet_ros.io.images import write_color, write_depth
from hcgnet_ros.io.ply import write_ply
from hcgnet_ros.io.visualization import render_preview
from hcgnet_ros.messages.images import decode_depth
from hcgnet_ros.parameters.presets import load_preset
from hcgnet_ros.ros.process import initialize_ros
from hcgnet_ros.utils.types import DepthImage, RgbImage

SCALE_FACTOR = 4
RATE_HZ = 30
DURATION_S = 5
TIMEOUT_S = 60
CROP = np.s_[10:490, 50:690]
# The scene's calibration, from scikit-image's documentation
CAMERA = Camera(640, 480, 994.978, 994.978, 311.193 - CROP[1].start, 254.877 - CROP[0].start)
DISPARITY_OFFSET_PX = 31.086
BASELINE_M = 0.193001


def load_scene() -> tuple[RgbImage, DepthImage]:
    """Return the color and the ground-truth depth in meters."""
    color, _, disparity = (image[CROP] for image in stereo_motorcycle())
    depth = np.where(np.isfinite(disparity), CAMERA.fx * BASELINE_M / (disparity + DISPARITY_OFFSET_PX), np.nan)
    return np.ascontiguousarray(color), depth.astype(np.float32)


def receive_outputs(processes: list[subprocess.Popen[bytes]]) -> tuple[Any, Any, float]:
    """Subscribe for DURATION_S. Return the last depth message, the last cloud message and the cloud rate in Hz."""
    last_messages = {}
    arrivals_s = []

    def on_message(message: Any) -> None:
        last_messages[type(message)] = message
        if isinstance(message, PointCloud2) and Image in last_messages:
            arrivals_s.append(time.monotonic())

    with initialize_ros([]) as interrupted:
        node = rclpy.create_node("demo")
        node.create_subscription(Image, "/depth_sr/depth/image_rect", on_message, 2)
        node.create_subscription(PointCloud2, "/depth_sr/points", on_message, 2)
        deadline_s = time.monotonic() + TIMEOUT_S
        while not arrivals_s or arrivals_s[-1] < arrivals_s[0] + DURATION_S:
            has_exited = any(process.poll() is not None for process in processes)
            if interrupted.is_set() or has_exited or time.monotonic() > deadline_s:
                sys.exit("The demo stopped before it received the node's output; see the log above.")
            rclpy.spin_once(node, timeout_sec=0.1)
    return last_messages[Image], last_messages[PointCloud2], (len(arrivals_s) - 1) / (arrivals_s[-1] - arrivals_s[0])


def main(program_directory: Path, output_directory: Path) -> None:
    """Run the demo with the executables in `program_directory`."""
    color, ground_truth = load_scene()
    simulated = simulate_protocol_sensor(np.random.default_rng(0), ground_truth, SCALE_FACTOR)
    node_command = [str(program_directory / "depth_sr"), "--ros-args"]
    for name, topic in load_preset("azure_kinect").topics.items():
        node_command += ["-r", f"{name}:={topic}"]
    with ExitStack() as stack:
        recording = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_color(recording / "color" / "motorcycle.bmp", color)
        write_depth(recording / "depth" / "motorcycle.png", simulated.depth)
        write_camera(recording / "color.yaml", CAMERA)
        player_command = [str(program_directory / "hcgnet"), "play", str(recording), "--loop", f"--rate={RATE_HZ}"]
        processes = []
        for command in (node_command, player_command):
            processes.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(processes[-1].terminate)
        depth_message, cloud_message, rate_hz = receive_outputs(processes)

    output = decode_depth(depth_message)
    preview = render_preview(color, simulated.depth, output, np.s_[0:480, 0:640], CAMERA)
    write_color(output_directory / "side_by_side.png", preview)
    write_ply(output_directory / "cloud.ply", np.frombuffer(cloud_message.data, np.float32).reshape(1, -1, 4))
    print(f"\n160x120 to 640x480 with a point cloud: {rate_hz:.1f} Hz output for {RATE_HZ} Hz input")
    print("A longer run compiles the network, which raises the rate; see docs/speed.md.\n")
    rows = [
        {"method": method, **compute_sensor_metrics(depth, ground_truth, simulated)}
        for method, depth in (("nearest", upsample_nearest(color, simulated.depth)), ("hcgnet", output))
    ]
    print_rows(rows, as_json=False)
    print("\nThe first four metrics are percentages; docs/commands.md defines them.")
    print(f"Wrote {output_directory}/side_by_side.png and {output_directory}/cloud.ply")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
