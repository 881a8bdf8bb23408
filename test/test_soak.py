"""Runs the real node over DDS with invalid frames, resolution changes and clock jumps mixed in."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

pytest.importorskip("rclpy")

from hcgnet_ros.messages.fields import NS_PER_S, encode_depth
from hcgnet_ros.messages.images import decode_depth
from hcgnet_ros.offline.replay import encode_driver_frame
from hcgnet_ros.offline.sample_scene import create_sample_rig, render_sample_frame
from hcgnet_ros.ros.node_client import launch_node
from hcgnet_ros.utils.memory import get_rss_mb

TIMEOUT_S = 30
# An input, and the fields to overwrite in it. None drops the message.
FAULTS = [
    ("depth/image", {"data": b"short"}),
    ("depth/image", {"width": 0}),
    ("color/image", {"encoding": "h264"}),
    ("color/image", {"width": 60000, "height": 60000}),
    ("depth/camera_info", {"k": np.zeros(9), "p": np.zeros(12)}),
    ("color/camera_info", {"d": np.full(5, np.nan)}),
    ("depth/image", encode_depth(np.full((12, 16), 1500, np.float32), "32FC1")),
    ("color/image", None),
    ("depth/image", None),
]


def inject_fault(frame, name, fields):
    faulty_frame = {**frame, name: frame[name] | (fields or {})}
    if fields is None:
        del faulty_frame[name]
    return faulty_frame


def receive_depth(client, stamp_ns, invalid_stamps_ns):
    while outputs := client.receive_outputs(TIMEOUT_S):
        for output in outputs:
            assert output.stamp_ns not in invalid_stamps_ns, "the node published an output for an invalid frame"
            if output.stamp_ns == stamp_ns:
                return decode_depth(output.message)
    raise AssertionError(f"no output for a valid frame in {TIMEOUT_S} s")


def run_soak(frame_count, width, height):
    """Check each output, and return the node's resident memory after each frame."""
    rigs = create_sample_rig(width, height), create_sample_rig(width * 3 // 4, height * 3 // 4, 1.9)
    frames = [[encode_driver_frame(*render_sample_frame(rig, phase), rig) for phase in (0, 0.1, 0.2)] for rig in rigs]
    rng = np.random.default_rng(0)
    mode = 0
    invalid_stamps_ns = set()
    first_outputs = {}
    rss_mb = []
    with launch_node("depth/image_rect", {"temporal": False}, rigs[0].depth_to_color) as client:
        client.wait_for_node(frames[0][0])
        for index in range(frame_count):
            # Each mode and fault occurs early once, so that its allocations are part of the warm-up.
            if index in (3, 6) or rng.random() < 0.01 * (1 + 3 * mode):
                mode = 1 - mode
                client.stamp_ns -= 30 * NS_PER_S + 1  # As when a bag loops
            frame = frames[mode][index % 3]
            if index < len(FAULTS) or rng.random() < 0.1:
                fault = FAULTS[len(invalid_stamps_ns) % len(FAULTS)]
                invalid_stamps_ns.add(client.publish_frame(inject_fault(frame, *fault)))
            actual = receive_depth(client, client.publish_frame(frame), invalid_stamps_ns)
            expected = first_outputs.setdefault((mode, index % 3), actual)
            assert np.isclose(actual, expected, rtol=0.005, equal_nan=True).mean() >= 0.995
            rss_mb.append(get_rss_mb(client.pid))
    return rss_mb


@pytest.mark.parametrize(
    ("frame_count", "size"), [(150, (160, 120)), pytest.param(20000, (320, 240), marks=pytest.mark.slow)]
)
def test_node_survives_faults_without_memory_growth(frame_count, size):
    # In its own process, because the client initializes rclpy and changes the environment.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        fifths = np.array_split(executor.submit(run_soak, frame_count, *size).result(), 5)
    assert np.median(fifths[-1]) < 1.05 * np.median(fifths[1])
