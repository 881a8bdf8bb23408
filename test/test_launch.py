"""Node specifications, and the launch files under `ros2 launch` where that is installed."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.parameters.launch_config import KINECT_ARGUMENTS, build_node_specs, find_misspelled_arguments
from hcgnet_ros.utils.errors import InputError

ROOT = Path(__file__).resolve().parent.parent
PARAMETER_SECTION = "{ros__parameters: {scale: 2, max_depth: 7, min_depth: 1e-1, sync_tolerance: 0.05, sacle: 3}}"


def build_specs(**arguments):
    return build_node_specs({name: argument.default for name, argument in KINECT_ARGUMENTS.items()} | arguments)


@pytest.mark.parametrize("key", ["/**", "depth_sr", "/front/depth_sr", "/*/depth_sr", "front: {depth_sr"])
def test_arguments_override_the_params_file_which_overrides_the_preset(tmp_path, key):
    path = tmp_path / "params.yaml"
    path.write_text(f"{key}: {PARAMETER_SECTION}" + "}" * key.count("{"))
    arguments = {"scale": "4", "weights": "2024", "use_sim_time": "True"}
    [node] = build_specs(camera="realsense", namespace="front", params_file=str(path), **arguments)
    assert node.parameters == {
        "scale": 4,
        "weights": "2024",
        "use_sim_time": True,
        "min_depth": 0.1,
        "max_depth": 7,
        "sync_tolerance": 0.05,
        "other_color_topic": "camera/camera/color/image_rect_raw",
    }
    assert node.warnings == [f"{path}: 'sacle' is not a parameter, and is ignored; did you mean scale?"]


def test_edited_defaults_file_reaches_the_node(tmp_path, monkeypatch):
    defaults = (ROOT / "config/defaults.yaml").read_text()
    (tmp_path / "defaults.yaml").write_text(defaults.replace("max_depth: 0.0", "max_depth: 6.0"))
    monkeypatch.setattr("hcgnet_ros.parameters.launch_config.CONFIG_DIRECTORY", tmp_path)
    assert build_specs()[0].parameters == {"max_depth": 6}


def test_params_file_may_repeat_a_section(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text(f"/**: {PARAMETER_SECTION}\n/**: {{ros__parameters: {{scale: 3, align: off}}}}")
    [node] = build_specs(params_file=str(path))
    assert [node.parameters[name] for name in ("scale", "max_depth", "align")] == [3, 7, False]


def test_params_file_for_another_node_causes_a_warning(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text(f"/rear/depth_sr: {PARAMETER_SECTION}")
    [node] = build_specs(camera="realsense", namespace="front", params_file=str(path))
    settings = Settings(**node.parameters)
    assert (settings.scale, settings.sync_tolerance) == (0, 0.035)
    assert "has no ros__parameters for /front/depth_sr" in node.warnings[0]


def test_rviz_displays_the_presets_input_and_the_output():
    node, rviz = build_specs(camera="kinect2", rviz="true", namespace="front")
    assert rviz.namespace == node.namespace == "front"
    assert rviz.arguments[2:] == ["-f", "kinect2_rgb_optical_frame"]
    displays = yaml.safe_load(Path(rviz.arguments[1]).read_text())["Visualization Manager"]["Displays"]
    topics = [display["Topic"]["Value"] for display in displays]
    assert [rviz.remappings.get(topic, topic) for topic in topics] == [
        "depth_sr/color/image_rect",
        "kinect2/sd/image_depth_rect",
        "depth_sr/depth/image_rect",
        "depth_sr/preview",
        "depth_sr/points",
    ]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"camera": "kinect3"}, "the presets are azure_kinect"),
        ({"scale": "four"}, "scale must be a number"),
        ({"rviz": "yes please"}, "rviz must be true or false"),
        ({"params_file": "/no/such.yaml"}, "/no/such.yaml does not exist"),
    ],
)
def test_build_node_specs_rejects_invalid_arguments(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        build_specs(**arguments)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sacle", "scale"),
        ("param_file", "params_file"),
        ("colour_topic", "color_topic"),
        ("RViz", "rviz"),
        ("rvis", "rviz"),
    ],
)
def test_misspelled_argument_causes_a_warning(name, expected):
    [warning] = find_misspelled_arguments([name, "camera"], KINECT_ARGUMENTS)
    assert warning.endswith(f"did you mean {expected}?")


def test_arguments_of_a_parent_launch_file_cause_no_warning():
    names = ["ros_namespace", "global_params", "use_namespace", "use_respawn", "use_rviz", "camera_name", "camera2"]
    names += ["map", "slam", "odom_frame", "depth_width", "launch-prefix", "params_file", "param_file"]
    assert find_misspelled_arguments(names, KINECT_ARGUMENTS) == []


def extend_environment(**paths):
    return os.environ | {
        name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in paths.items()
    }


@pytest.fixture(scope="module")
def install_prefix(tmp_path_factory):
    """Return the install prefix of a fresh colcon build."""
    pytest.importorskip("colcon_ros")
    workspace = tmp_path_factory.mktemp("colcon")
    subprocess.run([sys.executable, "-m", "colcon", "build", "--paths", str(ROOT)], cwd=workspace, check=True)
    return workspace / "install" / "hcgnet_ros"


def create_environment(prefix):
    return extend_environment(PYTHONPATH=next(prefix.glob("**/*-packages")), AMENT_PREFIX_PATH=prefix)


def assert_sample_is_published(harness, namespace=""):
    from ros_harness import get_pixels, get_points

    harness.subscribe_outputs("depth/image_rect", "points", namespace=namespace)
    harness.wait_until(lambda: all(harness.received.values()))
    depth = get_pixels(harness.received[namespace + "depth/image_rect"][0])
    assert depth.shape == (480, 640)
    assert np.nanmedian(depth[:100]) == pytest.approx(3.6, abs=0.005)  # The room's back wall
    assert np.isfinite(get_points(harness.received[namespace + "points"][0])[..., 2]).mean() > 0.95


@pytest.mark.compatibility
def test_colcon_build_runs_the_demo(harness, install_prefix, tmp_path):
    for spec in build_specs(demo="true"):
        remappings = [token for pair in spec.remappings.items() for token in ("-r", ":=".join(pair))]
        command = [install_prefix / "lib/hcgnet_ros" / spec.executable, *spec.arguments, "--ros-args", *remappings]
        harness.start_process(command, env=create_environment(install_prefix), cwd=tmp_path)
    assert_sample_is_published(harness)
    assert str(install_prefix) in harness.processes[0].log  # The installed weights, not the checkout's
    assert (install_prefix / "share/hcgnet_ros/config/cameras/kinect2.yaml").is_file()
    assert (install_prefix / "share/hcgnet_ros/launch/kinect_sr.launch.py").is_file()


@pytest.fixture(scope="module")
def ros2_launch():
    pytest.importorskip("ros2launch")
    return ["ros2", "launch", "--noninteractive"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["kinect_sr.launch.py", "camera:=kinect2", "scale:=4", "weights:=sensor", "device:=cpu"],
        ["tof_sr.launch.py", "depth_topic:=tof/depth", "depth_to_color:=[-0.03, 0, 0, 0, 0, 0, 1]", "time_offset:=0"],
    ],
)
def test_ros2_launch_runs_the_demo_and_exits_cleanly(ros2_launch, harness, install_prefix, tmp_path, arguments):
    # A loaded machine may need more than the default 5 s between SIGINT and SIGTERM.
    command = [*ros2_launch, "hcgnet_ros", *arguments, "demo:=true", "namespace:=front", "sigterm_timeout:=40"]
    launch = harness.start_process(command, signal.SIGINT, env=create_environment(install_prefix), cwd=tmp_path)
    assert_sample_is_published(harness, "front/")
    launch.stop(signal.SIGINT)
    assert launch.log.count("process has finished cleanly") == 2


def test_ros2_launch_respawns_the_node(ros2_launch, harness, install_prefix, tmp_path):
    command = [*ros2_launch, "hcgnet_ros", "kinect_sr.launch.py", "demo:=true", "respawn:=true"]
    launch = harness.start_process(command, signal.SIGINT, env=create_environment(install_prefix), cwd=tmp_path)
    assert_sample_is_published(harness)
    os.kill(int(re.search(r"depth_sr-1\]: process started with pid \[(\d+)", launch.log)[1]), signal.SIGTERM)
    harness.wait_until(lambda: launch.log.count("Waiting for") == 2)
    harness.received["points"].clear()
    harness.wait_until(lambda: harness.received["points"])


# Replaces `depth_sr`, and records what rcl resolves from its command line
STUB_NODE = f"""#!{sys.executable}
import json, rclpy
rclpy.init()
node = rclpy.create_node("stub", automatically_declare_parameters_from_overrides=True)
values = {{name: parameter.value for name, parameter in node.get_parameters_by_prefix("").items()}}
with open(node.get_namespace().replace("/", "_") + ".json", "w") as file:
    json.dump(values | {{"color": node.resolve_topic_name("color/image")}}, file)
"""
PARENT_LAUNCH_FILE = f"""
from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, GroupAction, IncludeLaunchDescription, LogInfo
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import PushRosNamespace, SetParameter

def include(**arguments):
    return IncludeLaunchDescription("{ROOT}/launch/kinect_sr.launch.py", launch_arguments=arguments.items())

def generate_launch_description():
    return LaunchDescription([
        DeclareLaunchArgument("model", default_value="oak"),
        GroupAction([
            PushRosNamespace("robot"),
            SetParameter("max_depth", 5.0),
            include(namespace="head", camera=LaunchConfiguration("model"), min_dpeth="1"),
        ]),
        include(namespace="front", camera="realsense", params_file="params.yaml", scale="4"),
        include(namespace="rear"),
        DeclareLaunchArgument("device", default_value="/dev/ttyUSB0"),
        GroupAction([include(namespace="side", device="")]),
        LogInfo(msg=["The parent has ", LaunchConfiguration("device")]),
    ])
"""


def test_included_launch_file_follows_its_parent_and_leaks_nothing(ros2_launch, ros, tmp_path):
    prefix = tmp_path / "prefix"
    for name, text in {
        "share/ament_index/resource_index/packages/hcgnet_ros": "",
        "lib/hcgnet_ros/depth_sr": STUB_NODE,
    }.items():
        (prefix / name).parent.mkdir(parents=True)
        (prefix / name).write_text(text)
        (prefix / name).chmod(0o755)
    (tmp_path / "parent.launch.py").write_text(PARENT_LAUNCH_FILE)
    (tmp_path / "params.yaml").write_text(f"depth_sr: {PARAMETER_SECTION}")
    environment = extend_environment(PYTHONPATH=ROOT, AMENT_PREFIX_PATH=prefix)
    log = subprocess.check_output(
        [*ros2_launch, "parent.launch.py"], cwd=tmp_path, env=environment, text=True, timeout=120
    )
    nodes = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    names = ("color", "scale", "max_depth", "sync_tolerance", "device")
    assert {namespace: [values.get(name) for name in names] for namespace, values in nodes.items()} == {
        "_robot_head": ["/robot/head/oak/rgb/image_raw", None, 5, 0.035, None],
        "_front": ["/front/camera/camera/color/image_raw", 4, 7, 0.05, None],
        "_rear": ["/rear/rgb/image_raw", None, None, None, None],
        "_side": ["/side/rgb/image_raw", None, None, None, None],
    }, log
    assert "The parent has /dev/ttyUSB0" in log
    assert re.findall(r"did you mean (\w+)", log) == ["min_depth", "scale"]
