"""`hcgnet bench`. No test asserts a duration."""

import json
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest

from hcgnet_ros.cli.main import main
from hcgnet_ros.evaluation import benchmark

OPTIONS = ["--size", "65x47", "--scale", "1.9", "--repeats", "3", "--json"]


def assert_rows_are_valid(rows, stages):
    assert [row["stage"] for row in rows] == stages
    assert all(0 < row["median_ms"] <= row["p99_ms"] and row["peak_mb"] > 0 and row["rate_hz"] > 0 for row in rows)


def test_bench_times_pipeline_api_and_commands(capsys):
    stages = ["rectify", "register", "pipeline", "upsampler", "upsampler_plain", "upsampler_float32", "upsample"]
    stages += ["bag"] if find_spec("rosbags") else []
    assert main(["bench", *OPTIONS, "--stages", *stages]) == 0
    assert_rows_are_valid(json.loads(capsys.readouterr().out), stages)


def test_bench_times_node():
    pytest.importorskip("rclpy")
    command = [sys.executable, "-m", "hcgnet_ros.cli", "bench", *OPTIONS, "--stages", "node", "node_start"]
    result = subprocess.run(command, capture_output=True, text=True)  # The client initializes rclpy.
    assert result.returncode == 0, result.stderr
    assert_rows_are_valid(json.loads(result.stdout), ["node", "node_start"])


def test_interrupted_bench_prints_completed_rows(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(benchmark, "_time_published_network", interrupt)
    assert main(["bench", *OPTIONS, "--stages", "rectify", "baseline"]) == 130
    assert_rows_are_valid(json.loads(capsys.readouterr().out), ["rectify"])


def test_node_client_waits_for_node_slower_than_camera():
    pytest.importorskip("rclpy")
    from hcgnet_ros.ros.node_client import NodeClient, ReceivedMessage

    class SlowNodeClient(NodeClient):
        def __init__(self):
            self.output_time_s = time.monotonic() + 1.5

        def publish_frame(self, frame):
            return 1

        def receive_outputs(self, timeout_s):
            time.sleep(0.01)
            return [ReceivedMessage(1, self.output_time_s, None)] if time.monotonic() > self.output_time_s else []

    latencies_s, _ = SlowNodeClient().stream_frames({}, count=1, rate_hz=30)
    assert len(latencies_s) == 1
