"""ROS parameter files, where rcl's own handling is not enough.

rcl merges several files in the order in which their keys first appear, not in the order of the files, so launch
files read the user's file here to guarantee precedence. rcl also rejects lists that mix integers and floats.
"""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from hcgnet_ros.parameters.declarations import PARAMETERS, parse_parameter
from hcgnet_ros.utils.errors import InputError

_ROS_PARAMETERS = ("use_sim_time", "qos_overrides", "start_type_description_service")
_WILDCARD_PATTERNS = {"**": r"(/\w+)*", "*": r"/\w+"}
_INTEGER_TAG = "tag:yaml.org,2002:int"


class _PairsLoader(yaml.SafeLoader):
    """Loads each mapping as a tuple of (key, value) pairs, because ROS allows duplicate keys."""

    def construct_pair_tuple(self, node: Any) -> tuple[Any, ...]:
        self.flatten_mapping(node)
        return tuple(self.construct_pairs(node, deep=True))


_PairsLoader.add_constructor("tag:yaml.org,2002:map", _PairsLoader.construct_pair_tuple)


def read_parameter_file(path: Path, node_name: str, bare_name_matches: bool = True) -> dict[str, Any] | None:
    """Read one node's parameters. More specific sections override less specific ones.

    Args:
        path: A ROS parameter file.
        node_name: The fully qualified name, such as `/left/depth_sr`.
        bare_name_matches: Whether a section keyed `depth_sr` applies in every namespace.

    Returns:
        Values by dotted name, or None if no section applies to the node.
    """
    try:
        sections = list(_find_sections(yaml.load(path.read_bytes(), _PairsLoader), ""))
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"params_file {path} cannot be read: {error}") from error
    bare_name = "/" + node_name.rpartition("/")[2]
    matching = [
        (key, entries)
        for key, entries in sections
        if _matches_node(key, node_name) or (bare_name_matches and key == bare_name)
    ]
    if not matching:
        return None
    matching.sort(key=lambda section: (section[0] == node_name, "*" not in section[0], section[0] != "/**"))
    return {name: _convert_value(name, value) for _, entries in matching for name, value in _flatten_names(entries, "")}


def _find_sections(entries: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield the node name pattern and the entries of each `ros__parameters` mapping."""
    for name, value in entries if isinstance(entries, tuple) else ():
        if name == "ros__parameters":
            yield key, value or ()
        else:
            yield from _find_sections(value, f"{key}/{str(name).strip('/')}")


def _matches_node(key: str, node_name: str) -> bool:
    pattern = "".join(_WILDCARD_PATTERNS.get(token, re.escape(f"/{token}")) for token in key.split("/")[1:])
    return bool(re.fullmatch(pattern, node_name))


def _flatten_names(entries: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(entries, tuple):
        raise InputError(f"ros__parameters must be a mapping of names to values, not {entries!r}")
    for name, value in entries:
        if isinstance(value, tuple):
            yield from _flatten_names(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _convert_value(name: str, value: Any) -> Any:
    """Parse the value again from text, because YAML loads `1e-3` as a string and a file named `2024` as a number."""
    if name not in PARAMETERS:
        return value
    if value is None:
        return PARAMETERS[name].default
    is_list = isinstance(value, list) and isinstance(PARAMETERS[name].default, tuple)
    return parse_parameter(name, " ".join(map(str, value)) if is_list else str(value))


def find_unknown_parameters(names: Iterable[str]) -> dict[str, str]:
    """Return a warning message for each name that neither this node nor ROS declares."""
    warnings = {}
    for name in names:
        if name not in PARAMETERS and name.partition(".")[0] not in _ROS_PARAMETERS:
            matches = difflib.get_close_matches(name, PARAMETERS, 1)
            hint = f"; did you mean {matches[0]}?" if matches else ""
            warnings[name] = f"'{name}' is not a parameter, and is ignored{hint}"
    return warnings


def coerce_lists_to_float(arguments: Sequence[str], temporary_directory: Path) -> list[str]:
    """Rewrite lists such as `[0.03, 0, 0]` in ROS command-line arguments so that all their numbers are floats.

    A parameter file that needs this is copied into `temporary_directory`. Invalid YAML is left for ROS to reject.
    """
    coerced = list(arguments)
    for index, (flag, value) in enumerate(zip(arguments, arguments[1:]), 1):
        if flag in ("-p", "--param"):
            name, separator, text = value.partition(":=")
            coerced[index] = name + separator + _coerce_yaml_lists(text)
        elif flag == "--params-file" and Path(value).is_file():
            text = Path(value).read_text("utf-8-sig", "surrogateescape")
            if (coerced_text := _coerce_yaml_lists(text)) != text:
                copy_path = temporary_directory / f"{index}-{Path(value).name}"
                copy_path.write_text(coerced_text, "utf-8", "surrogateescape")
                coerced[index] = str(copy_path)
    return coerced


def _coerce_yaml_lists(text: str) -> str:
    try:
        offsets = set(_find_integer_ends(yaml.compose(text, yaml.SafeLoader)))
    except yaml.YAMLError:
        return text
    for offset in sorted(offsets, reverse=True):
        text = f"{text[:offset]}.0{text[offset:]}"
    return text


def _find_integer_ends(node: yaml.Node | None) -> Iterator[int]:
    """Yield the text offset after each integer in a list that also holds other types."""
    if isinstance(node, yaml.MappingNode):
        for _, value in node.value:
            yield from _find_integer_ends(value)
    elif isinstance(node, yaml.SequenceNode) and any(item.tag != _INTEGER_TAG for item in node.value):
        yield from (item.end_mark.index for item in node.value if item.tag == _INTEGER_TAG)
