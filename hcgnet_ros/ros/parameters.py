"""Exposes `Settings` as ROS parameters."""

import sys
import threading
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rcl_interfaces.srv import SetParameters, SetParametersAtomically
from rclpy.callback_groups import MutuallyExclusiveCallbackGroup
from rclpy.node import Node
from rclpy.parameter import Parameter as RosParameter
from rclpy.task import Future

from hcgnet_ros.parameters.declarations import PARAMETERS, Parameter, Settings
from hcgnet_ros.parameters.files import find_unknown_parameters, read_parameter_file
from hcgnet_ros.utils.errors import InputError


def declare_settings(node: Node, overrides: Iterable[RosParameter]) -> Settings:
    """Declare all parameters. The user's `overrides` are validated first, since ROS's errors do not name the cause."""
    overrides = list(overrides)
    node_name = node.get_fully_qualified_name()
    for warning in find_unknown_parameters(override.name for override in overrides).values():
        node.get_logger().warning(warning)
    for flag, path in zip(sys.argv, sys.argv[1:]):
        with suppress(InputError):  # ROS has parsed the file, and invalid values are rejected below.
            if flag == "--params-file" and read_parameter_file(Path(path), node_name, bare_name_matches=False) is None:
                node.get_logger().warning(f"{path} is ignored: it has no ros__parameters for {node_name}")
    settings = Settings().replace_values(extract_setting_values(overrides))
    for name, parameter in PARAMETERS.items():
        value = getattr(settings, name)
        if isinstance(value, tuple):
            value = list(value) or None  # ROS cannot infer the type of an empty list.
        node.declare_parameter(name, value, _create_descriptor(parameter), ignore_override=True)
    return settings


def extract_setting_values(parameters: Iterable[RosParameter]) -> dict[str, Any]:
    """Return the values of those `parameters` that are fields of `Settings`. An unset one gives its default."""
    values = {}
    for parameter in parameters:
        if parameter.name in PARAMETERS:
            value = PARAMETERS[parameter.name].default if parameter.value is None else parameter.value
            values[parameter.name] = list(value) if isinstance(value, array) else value
    return values


def add_background_hook(node: Node, hook: Callable[[list[RosParameter]], None]) -> None:
    """Run `hook` on another thread before each request to set parameters is served.

    rclpy's own parameter callbacks block the executor, so images and diagnostics would stop while weights load.
    """

    async def serve_after_hook(serve: Callable[[Any, Any], Any], request: Any, response: Any) -> Any:
        hook_done = Future(executor=node.executor)

        def run_hook() -> None:
            try:
                hook([RosParameter.from_parameter_msg(parameter) for parameter in request.parameters])
            finally:
                hook_done.set_result(True)
                node.executor.wake()

        threading.Thread(target=run_hook, daemon=True).start()
        await hook_done
        return serve(request, response)

    group = MutuallyExclusiveCallbackGroup()  # A callback that awaits blocks the rest of its group.
    for service in node.services:
        if service.srv_type in (SetParameters, SetParametersAtomically):
            service.callback = partial(serve_after_hook, service.callback)
            service.callback_group = group
            group.add_entity(service)


def _create_descriptor(parameter: Parameter) -> ParameterDescriptor:
    # With static typing, ROS would reject 4 where 4.0 is declared. `Settings` checks the type instead.
    descriptor = ParameterDescriptor(
        description=parameter.description, dynamic_typing=True, read_only=parameter.read_only
    )
    if parameter.choices:
        descriptor.additional_constraints = "One of: " + ", ".join(parameter.choices)
    if parameter.limits:
        low, high = parameter.limits
        if isinstance(parameter.default, int):
            descriptor.integer_range = [IntegerRange(from_value=int(low), to_value=int(high))]
        else:
            descriptor.floating_point_range = [FloatingPointRange(from_value=float(low), to_value=float(high))]
    return descriptor
