"""Conversion of node specifications to launch actions. Only launch files import this module."""

from collections.abc import Mapping
from typing import Any

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, GroupAction, OpaqueFunction
from launch.logging import get_logger
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from hcgnet_ros.parameters.launch_config import LaunchArgument, NodeSpec, build_node_specs, find_misspelled_arguments


class _ConsumedArgument(str):
    """A value that an earlier include used.

    The arguments of an unscoped include stay in the launch context and would reach the next include. They are marked
    instead of deleted, because the parent may still read them.
    """


def create_launch_description(arguments: Mapping[str, LaunchArgument]) -> Any:
    """Return a LaunchDescription that declares `arguments` and starts the nodes that their values select."""
    log = get_logger("hcgnet_ros")

    def warn_about_misspellings(context: Any) -> None:
        for warning in find_misspelled_arguments(context.launch_configurations, arguments):
            log.warning(warning)

    def create_nodes(context: Any) -> list[Any]:
        values = {name: context.launch_configurations[name] for name in arguments}
        for name, argument in arguments.items():
            if isinstance(values[name], _ConsumedArgument):
                log.warning(
                    f"{name}:={values[name]} went to an earlier include, and is ignored here unless passed again"
                )
                values[name] = argument.default
        specs = build_node_specs(values, context.launch_configurations.get("ros_namespace", ""))
        for warning in specs[0].warnings:
            log.warning(warning)
        return [_create_node_action(spec) for spec in specs]

    def mark_arguments_consumed(context: Any) -> None:
        shared_names = {"use_sim_time", *(assignment.partition(":=")[0] for assignment in context.argv)}
        for name in context.launch_configurations.keys() & arguments.keys() - shared_names:
            context.launch_configurations[name] = _ConsumedArgument(context.launch_configurations[name])

    declarations = [
        DeclareLaunchArgument(name, default_value=argument.default, description=argument.description)
        for name, argument in arguments.items()
    ]
    return LaunchDescription(
        [
            OpaqueFunction(function=warn_about_misspellings),
            GroupAction([*declarations, OpaqueFunction(function=create_nodes)]),  # Keeps the defaults from the parent
            OpaqueFunction(function=mark_arguments_consumed),
        ]
    )


def _create_node_action(spec: NodeSpec) -> Any:
    # Without a type, launch parses strings as YAML, and a file named `2024` becomes a number.
    parameters = {
        name: ParameterValue(value, value_type=str) if isinstance(value, str) else value
        for name, value in spec.parameters.items()
    }
    return Node(
        package=spec.package,
        executable=spec.executable,
        name=spec.name,
        namespace=spec.namespace or None,
        parameters=[parameters] if parameters else [],
        remappings=list(spec.remappings.items()),
        arguments=spec.arguments,
        respawn=spec.respawn,
        respawn_delay=1.0,
        output="screen",
    )
