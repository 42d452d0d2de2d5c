"""Messages as plain data, so that one representation serves both ROS publishers and bags. Needs no ROS.

`Fields` maps a message's field names to numbers, strings, numpy arrays, nested `Fields` or lists of these. An
omitted field is zero or empty.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from delta_perception.shared_files import get_share_directory

Fields = dict[str, Any]
NS_PER_S = 1_000_000_000


def build_time_fields(stamp_ns: int) -> Fields:
    seconds, nanoseconds = divmod(stamp_ns, NS_PER_S)
    return {"sec": seconds, "nanosec": nanoseconds}


def build_header_fields(stamp_ns: int, frame: str) -> Fields:
    return {"stamp": build_time_fields(stamp_ns), "frame_id": frame}


def build_pose_fields(x: float, y: float, z: float, yaw: float = 0.0) -> Fields:
    orientation = {"z": math.sin(yaw / 2), "w": math.cos(yaw / 2)}
    return {"position": {"x": x, "y": y, "z": z}, "orientation": orientation}


def to_nanoseconds(time: Any) -> int:
    """Convert a `builtin_interfaces/Time` to nanoseconds."""
    return int(time.sec) * NS_PER_S + int(time.nanosec)


@cache
def load_typestore() -> Typestore:
    """Return the rosbags type store for Jazzy, extended with the delta_perception and vision_msgs types."""
    typestore, message_directory = get_typestore(Stores.ROS2_JAZZY), get_share_directory() / "msg"
    package_directories = {
        "delta_perception": message_directory,
        "vision_msgs": message_directory / "standard/vision_msgs/msg",
    }
    definitions: dict[str, Any] = {}
    for package, directory in package_directories.items():
        for file in directory.glob("*.msg"):
            definitions |= get_types_from_msg(file.read_text(encoding="utf-8"), f"{package}/msg/{file.stem}")
    typestore.register(definitions)
    return typestore


def build_bag_message(type_name: str, fields: Fields) -> Any:
    """Return an instance of the rosbags class for `type_name`, such as `nav_msgs/msg/OccupancyGrid`."""
    converters, defaults = _build_message_converters(type_name)
    converted = {name: converters[name](value) for name, value in fields.items()}
    return load_typestore().types[type_name](**(defaults | converted))


def serialize_message(type_name: str, fields: Fields) -> bytes:
    """Serialize `fields` as CDR. Publishing these bytes is faster than building an rclpy message."""
    return bytes(load_typestore().serialize_cdr(build_bag_message(type_name, fields), type_name))


@cache
def _build_message_converters(type_name: str) -> tuple[dict[str, Callable[[Any], Any]], Fields]:
    converters, defaults = {}, {}
    for name, description in load_typestore().fielddefs[type_name][1]:
        converters[name], default = _build_field_converter(description)
        defaults[name] = converters[name](default)
    return converters, defaults


def _build_field_converter(description: Any) -> tuple[Callable[[Any], Any], Any]:
    """Return a field's conversion function, and the default value to convert if the field is omitted."""
    node_type, detail = description
    if node_type == Nodetype.NAME:
        return lambda fields: build_bag_message(detail, fields), {}
    if node_type == Nodetype.BASE:
        return lambda value: value, "" if detail[0] == "string" else 0
    element_type, size = detail
    convert, default = _build_field_converter(element_type)
    default_array = [default] * size if node_type == Nodetype.ARRAY else []
    if element_type[0] == Nodetype.BASE and element_type[1][0] != "string":
        return lambda values: np.asarray(values, element_type[1][0]).ravel(), default_array
    return lambda values: [convert(value) for value in values], default_array
