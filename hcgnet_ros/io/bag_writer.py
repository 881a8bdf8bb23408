"""Writes ROS 2 bags through `rosbags`."""

import posixpath
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rosbags.convert.converter import create_connections_converters
from rosbags.highlevel import AnyReader
from rosbags.interfaces import Connection
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, TypesysError, get_types_from_msg, get_typestore

from hcgnet_ros.utils.errors import InputError

TYPESTORE = get_typestore(Stores.ROS2_HUMBLE)


class BagCopy:
    """Copies the messages of `reader` to `writer` in ROS 2 format, and adds messages on new topics.

    Args:
        reader: The source bag.
        writer: The destination bag.
        new_topic_types: The full message type of each new topic.
    """

    def __init__(self, reader: AnyReader, writer: Writer, new_topic_types: Mapping[str, str]) -> None:
        self._writer = writer
        self._converters: dict[str, Any] = {}
        if reader.is2:
            self._targets = _copy_connections(reader, writer)
        else:
            typestore = get_typestore(Stores.ROS2_HUMBLE)  # Not TYPESTORE: the call registers the bag's types in it.
            self._targets, self._converters = create_connections_converters(
                reader.connections, typestore, reader, writer
            )
        self._new_connections = {
            topic: writer.add_connection(topic, message_type, typestore=TYPESTORE)
            for topic, message_type in new_topic_types.items()
        }

    def copy_message(self, connection: Connection, time_ns: int, data: bytes) -> None:
        """Write a serialized source message. Raise `InputError` if it cannot be converted from ROS 1."""
        if convert := self._converters.get(connection.msgtype):
            try:
                data = convert(data)
            except Exception as error:  # Corrupt bytes can raise any exception type.
                raise InputError(f"a message on {connection.topic} is corrupt") from error
        self._writer.write(self._targets[connection.id, connection.owner], time_ns, data)

    def add_message(self, topic: str, time_ns: int, fields: dict[str, Any]) -> None:
        """Write a message on one of the new topics."""
        connection = self._new_connections[topic]
        self._writer.write(connection, time_ns, serialize_message(connection.msgtype, fields))


@contextmanager
def open_bag_writer(path: Path, storage: str) -> Iterator[Writer]:
    """Create a bag directory with the storage plugin "mcap" or "sqlite3"."""
    try:
        with Writer(path, version=8, storage_plugin=StoragePlugin[storage.upper()]) as writer:
            yield writer
    except sqlite3.OperationalError as error:
        raise OSError(f"{path.name} cannot be written: {error}") from error


def write_recording(path: Path, topic_types: Mapping[str, str], messages: Iterable[tuple[float, str, Any]]) -> None:
    """Write an MCAP bag.

    Args:
        path: The new bag directory.
        topic_types: The type name of each topic without its package: TFMessage, or a sensor_msgs type.
        messages: The time in seconds, topic and fields of each message.
    """
    with open_bag_writer(path, "mcap") as writer:
        connections = {}
        for topic, name in topic_types.items():
            message_type = f"{'tf2' if name == 'TFMessage' else 'sensor'}_msgs/msg/{name}"
            connections[topic] = writer.add_connection(posixpath.join("/", topic), message_type, typestore=TYPESTORE)
        for time_s, topic, fields in messages:
            writer.write(connections[topic], round(time_s * 1e9), serialize_message(connections[topic].msgtype, fields))


def serialize_message(message_type: str, fields: dict[str, Any]) -> memoryview:
    """Serialize nested field dictionaries as CDR."""
    return TYPESTORE.serialize_cdr(_build_message(message_type, fields), message_type)


def _build_message(message_type: str, fields: dict[str, Any]) -> Any:
    values = dict(fields)
    definitions: Any = TYPESTORE.fielddefs[message_type][1]
    for name, (_, field_type) in definitions:
        if isinstance(fields[name], dict):
            values[name] = _build_message(field_type, fields[name])
        elif isinstance(fields[name], list):
            (_, item_type), _ = field_type
            values[name] = [_build_message(item_type, item) for item in fields[name]]
    return TYPESTORE.types[message_type](**values)


def _copy_connections(reader: AnyReader, writer: Writer) -> dict[tuple[int, object], Connection]:
    """Return the destination connection for each source connection's (id, owner)."""
    targets: dict[tuple[int, object], Connection] = {}
    added: dict[tuple[str, str], Connection] = {}
    for source in reader.connections:
        key = (source.topic, source.msgtype)
        if key not in added:
            definition, digest = source.msgdef.data, source.digest
            if not (definition and digest):
                definition, digest = _generate_definition(source.msgtype, definition)
            qos = getattr(source.ext, "offered_qos_profiles", ())
            added[key] = writer.add_connection(*key, msgdef=definition, rihs01=digest, offered_qos_profiles=qos)
        targets[source.id, source.owner] = added[key]
    return targets


def _generate_definition(message_type: str, text: str) -> tuple[str, str]:
    """Return the definition and RIHS01 hash that the writer requires. An unknown type gets an empty definition."""
    typestore = TYPESTORE
    try:
        if message_type not in TYPESTORE.fielddefs:
            typestore = get_typestore(Stores.ROS2_HUMBLE)
            typestore.register(get_types_from_msg(text, message_type))
        return typestore.generate_msgdef(message_type, ros_version=2)[0], typestore.hash_rihs01(message_type)
    except (TypesysError, KeyError):
        if not text:
            raise
        return _generate_definition(message_type, "")
