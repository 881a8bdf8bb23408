"""Parameter declarations and camera presets, and their agreement with config/ and the docs."""

import re
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from hcgnet_ros.messages.topics import OUTPUT_MESSAGE_TYPES
from hcgnet_ros.parameters.declarations import PARAMETERS, Settings, parse_parameter
from hcgnet_ros.parameters.launch_config import KINECT_ARGUMENTS
from hcgnet_ros.parameters.presets import CONFIG_DIRECTORY, list_presets, load_preset
from hcgnet_ros.utils.errors import InputError

pytestmark = pytest.mark.compatibility

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"


def test_settings_convert_between_integers_and_floats():
    settings = Settings(scale=4, max_width=640.0, depth_to_color=[0, 0, 0, 0, 0, 0, 1])
    assert type(settings.scale) is float
    assert type(settings.max_width) is int
    assert type(settings.depth_to_color[6]) is float


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"scale": float("nan")}, "scale must be a number"),
        ({"scale": True}, "scale must be a number"),
        ({"cloud_stride": 1.5}, "cloud_stride must be an integer"),
        ({"align": 1}, "align must be true or false"),
        ({"min_confidence": 200}, "from 0 to 1"),
        ({"min_depth": 2, "max_depth": 1}, "must be below max_depth"),
        ({"depth_to_color": [1, 2, 3]}, "x, y, z, qx"),
        ({"depth_to_color": [0] * 7}, "length 0"),
        ({"sacle": 4}, "'sacle' is not a parameter"),
    ],
)
def test_settings_reject_invalid_values(values, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Settings().replace_values(values)


@pytest.mark.parametrize(("text", "expected"), [("mm", 0.001), ("1/5000", 0.0002), ("0.0002", 0.0002)])
def test_parse_parameter_accepts_named_and_fractional_depth_units(text, expected):
    assert parse_parameter("depth_unit", text) == expected


def test_defaults_file_matches_the_declarations():
    values = yaml.safe_load((CONFIG_DIRECTORY / "defaults.yaml").read_text())["/**"]["ros__parameters"]
    assert values | {"depth_to_color": ()} == asdict(Settings())


def test_docs_list_every_parameter_topic_and_argument_as_declared():
    page = (DOCS_DIRECTORY / "node.md").read_text()
    for name, parameter in PARAMETERS.items():
        default = yaml.safe_dump(list(parameter.default) if parameter.default == () else parameter.default).split()[0]
        limits = "{:g} to {:g}".format(*parameter.limits) if parameter.limits else ", ".join(parameter.choices)
        assert f"| `{name}` | `{default}` | {limits} | {parameter.description} |" in page
    assert set(re.findall(r"^\| `~/(\S+)` ", page, re.MULTILINE)) == set(OUTPUT_MESSAGE_TYPES)
    for name in KINECT_ARGUMENTS.keys() - PARAMETERS.keys():
        assert f"| `{name}` |" in page


@pytest.mark.parametrize("name", list_presets())
def test_preset_is_valid_and_documented(name):
    preset = load_preset(name)
    assert asdict(Settings().replace_values(preset.parameters)).items() >= preset.parameters.items()
    page = (DOCS_DIRECTORY / "cameras.md").read_text()
    assert re.search(rf"`{name}`.*`{preset.color_topic}`.*`{preset.depth_topic}`", page)


@pytest.mark.parametrize(
    ("name", "color_topic", "depth_topic", "camera_info_topics"),
    [
        (
            "zed",
            "zed/zed_node/rgb/color/rect/image",
            "zed/zed_node/depth/depth_registered",
            {"zed/zed_node/depth/camera_info"},
        ),
        (
            "zed",
            "zed/zed_node/rgb/image_rect_color",
            "zed/zed_node/depth/depth_registered",
            {"zed/zed_node/depth/camera_info"},
        ),
        (
            "gemini",
            "camera/color/image_raw",
            "camera/depth/image_raw",
            {"camera/color/camera_info", "camera/depth/camera_info"},
        ),
        ("isaac_sim", "rgb", "depth", {"camera_info"}),
    ],
)
def test_preset_matches_its_drivers_topics(name, color_topic, depth_topic, camera_info_topics):
    preset = load_preset(name)
    assert preset.find_namespaces([f"/robot/{color_topic}", f"/robot/{depth_topic}"]) == ["/robot"]
    assert {preset.topics["color/camera_info"], preset.topics["depth/camera_info"]} == camera_info_topics


def test_overriding_an_image_topic_resets_its_fallback_and_camera_info():
    preset = load_preset("zed").apply_overrides({"color_topic": "webcam/image_raw"})
    assert preset.get_candidate_topics("color") == ["webcam/image_raw"]
    assert preset.topics["color/camera_info"] == "webcam/camera_info"


def test_nav2_config_extends_the_stock_voxel_layer_and_overrides_its_silent_defaults():
    config = yaml.safe_load((CONFIG_DIRECTORY / "nav2_costmap.yaml").read_text())
    parameters = config["local_costmap"]["local_costmap"]["ros__parameters"]
    assert list(parameters) == ["voxel_layer"]  # A `plugins` list would replace the user's.
    layer = parameters["voxel_layer"]
    sources = {name: value for name, value in layer.items() if isinstance(value, dict)}
    assert layer["observation_sources"].split() == ["scan", *sources]
    for source in sources.values():
        assert source["data_type"] == "PointCloud2"
        assert source["max_obstacle_height"] > 0
        assert source["topic"].lstrip("/") == ("depth_sr/obstacles" if source["marking"] else "depth_sr/clearing")
