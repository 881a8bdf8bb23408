"""The launch arguments, and the nodes that they start, as plain data."""

import difflib
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hcgnet_ros.parameters.declarations import PARAMETERS, parse_parameter
from hcgnet_ros.parameters.files import find_unknown_parameters, read_parameter_file
from hcgnet_ros.parameters.presets import (
    CONFIG_DIRECTORY,
    FREE_RUNNING_SYNC_TOLERANCE_S,
    TOPIC_OPTIONS,
    Preset,
    list_presets,
    load_preset,
)
from hcgnet_ros.utils.errors import InputError

_PACKAGE = "hcgnet_ros"
_NODE_NAME = "depth_sr"
_PLAYER_OPTIONS = (*TOPIC_OPTIONS, "color_frame", "depth_frame")
_TOF_PRESET = Preset("image_raw", "depth/image_raw", parameters={"sync_tolerance": FREE_RUNNING_SYNC_TOLERANCE_S})


class LaunchArgument(NamedTuple):
    """The declaration of a launch argument. An empty value means that it is not set."""

    default: str
    description: str


TOF_ARGUMENTS = {
    "color_topic": LaunchArgument("", "The color image topic. Overrides the preset."),
    "depth_topic": LaunchArgument("", "The native, unregistered depth image topic. Overrides the preset."),
    "color_info_topic": LaunchArgument("", "The color CameraInfo topic, if not the image's sibling `camera_info`."),
    "depth_info_topic": LaunchArgument("", "The depth CameraInfo topic, if not the image's sibling `camera_info`."),
    "namespace": LaunchArgument("", "The namespace of the node and of all relative topics."),
    "params_file": LaunchArgument("", "A ROS parameter file. Launch arguments override it."),
    "use_sim_time": LaunchArgument("", "`true` takes the time from /clock."),
    "respawn": LaunchArgument("false", "Restart the node if it exits."),
    "rviz": LaunchArgument("false", "Also start RViz, showing the input and the output."),
    "fixed_frame": LaunchArgument("", "RViz's fixed frame, if not the preset's color frame."),
    "demo": LaunchArgument("false", "Also publish a rendered sample, so that no camera is needed."),
    **{name: LaunchArgument("", parameter.description) for name, parameter in PARAMETERS.items()},
}
KINECT_ARGUMENTS = {"camera": LaunchArgument("azure_kinect", f"One of {', '.join(list_presets())}."), **TOF_ARGUMENTS}


@dataclass(frozen=True)
class NodeSpec:
    """The arguments of one `launch_ros.actions.Node`, and warnings to log before it starts."""

    package: str
    executable: str
    name: str
    namespace: str
    parameters: dict[str, Any] = field(default_factory=dict)
    remappings: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)
    respawn: bool = False
    warnings: list[str] = field(default_factory=list)


def build_node_specs(arguments: Mapping[str, str], parent_namespace: str = "") -> list[NodeSpec]:
    """Return the nodes to start, `depth_sr` first.

    Later sources override earlier ones: config/defaults.yaml, the preset, `params_file`, launch arguments.

    Args:
        arguments: A value for every name in KINECT_ARGUMENTS or TOF_ARGUMENTS.
        parent_namespace: The namespace that an including launch file has pushed.
    """
    preset = load_preset(arguments["camera"]) if "camera" in arguments else _TOF_PRESET
    preset = preset.apply_overrides(_select_set_arguments(arguments, TOPIC_OPTIONS))
    namespace = arguments["namespace"]
    node_name = posixpath.join("/", parent_namespace, namespace, _NODE_NAME)
    file_values, warnings = _read_user_parameters(arguments["params_file"], node_name)
    values = _read_modified_defaults() | preset.parameters | file_values
    values |= {name: parse_parameter(name, text) for name, text in _select_set_arguments(arguments, PARAMETERS).items()}
    if arguments["use_sim_time"]:
        values["use_sim_time"] = _parse_flag(arguments, "use_sim_time")
    # Empty values are defaults, and ROS cannot pass an empty list.
    parameters = {name: _convert_for_ros(name, value) for name, value in values.items() if value not in ([], (), "")}

    respawn = _parse_flag(arguments, "respawn")
    specs = [NodeSpec(_PACKAGE, _NODE_NAME, _NODE_NAME, namespace, parameters, preset.topics, [], respawn, warnings)]
    if _parse_flag(arguments, "demo"):
        options = [f"--{name.replace('_', '-')}={getattr(preset, name)}" for name in _PLAYER_OPTIONS]
        specs.append(NodeSpec(_PACKAGE, "hcgnet", "player", namespace, arguments=["play", "--loop", *options]))
    if _parse_flag(arguments, "rviz"):
        clock_parameters = {name: value for name, value in parameters.items() if name == "use_sim_time"}
        options = ["-d", str(CONFIG_DIRECTORY / "depth_sr.rviz"), "-f", arguments["fixed_frame"] or preset.color_frame]
        specs.append(NodeSpec("rviz2", "rviz2", "rviz", namespace, clock_parameters, preset.topics, options))
    return specs


def find_misspelled_arguments(set_names: Collection[str], declared_names: Collection[str]) -> list[str]:
    """Return a warning for each set launch configuration whose name resembles a declared argument that is not set.

    An including launch file's own arguments are among `set_names`. So a name that extends a declared one by words
    or digits, such as `use_namespace` or `camera2`, does not count.
    """
    warnings = []
    for name in set_names:
        min_similarity = 0.75 if len(name) <= 4 else 0.8  # One wrong letter in a short name
        matches = difflib.get_close_matches(name.lower(), declared_names, 1, min_similarity)
        if matches and matches[0] not in set_names and not re.fullmatch(rf"(\w+_)?{matches[0]}(_\w+|\d+)?", name):
            warnings.append(f"'{name}' is not a launch argument of {_PACKAGE}; did you mean {matches[0]}?")
    return warnings


def _select_set_arguments(arguments: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    return {name: arguments[name] for name in names if arguments[name]}


def _parse_flag(arguments: Mapping[str, str], name: str) -> bool:
    if arguments[name].lower() not in ("true", "false", "1", "0"):
        raise InputError(f"{name} must be true or false, not {arguments[name]!r}")
    return arguments[name].lower() in ("true", "1")


def _convert_for_ros(name: str, value: Any) -> Any:
    if name in PARAMETERS:
        value = PARAMETERS[name].validate_value(name, value)
    return list(value) if isinstance(value, tuple) else value


def _read_modified_defaults() -> dict[str, Any]:
    """Return the edited entries of defaults.yaml. Passing the others would override a parent's `SetParameter`."""
    values = read_parameter_file(CONFIG_DIRECTORY / "defaults.yaml", f"/{_NODE_NAME}") or {}
    return {
        name: value for name, value in values.items() if name not in PARAMETERS or value != PARAMETERS[name].default
    }


def _read_user_parameters(file_name: str, node_name: str) -> tuple[dict[str, Any], list[str]]:
    """Return the parameters in `params_file`, and warnings about the entries that are ignored."""
    if not file_name:
        return {}, []
    path = Path(file_name).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"params_file {path} does not exist")
    values = read_parameter_file(path, node_name)
    if values is None:
        return {}, [f"params_file {path} is ignored: it has no ros__parameters for {node_name}"]
    warnings = find_unknown_parameters(values)
    known_values = {name: value for name, value in values.items() if name not in warnings}
    return known_values, [f"{path}: {warning}" for warning in warnings.values()]
