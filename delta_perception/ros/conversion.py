"""Converts `Fields` to rclpy messages."""

from array import array
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from delta_perception.interfaces import Fields


@cache
def get_message_class(name: str) -> Any:
    """Return the rclpy class for a `name` like `nav_msgs/msg/OccupancyGrid` or `nav_msgs/OccupancyGrid`."""
    package, *_, class_name = name.split("/")
    return getattr(import_module(f"{package}.msg"), class_name)


def get_type_name(message_type: type) -> str:
    return f"{message_type.__module__.partition('.')[0]}/msg/{message_type.__name__}"


def build_ros_message(message_type: type, fields: Fields) -> Any:
    return _assign_fields(message_type(), fields)


def _assign_fields(message: Any, fields: Fields) -> Any:
    for name, value in fields.items():
        default = getattr(message, name)
        if isinstance(value, dict):
            _assign_fields(default, value)
        elif isinstance(default, array):
            # One copy. Assigning a numpy array would go through Python element by element.
            default.frombytes(np.ascontiguousarray(value, default.typecode).reshape(-1).view(np.uint8).data)
        elif isinstance(default, np.ndarray):
            default[:] = np.ravel(value)
        elif isinstance(default, list):
            default.extend(
                build_ros_message(_get_item_class(message, name), item) if isinstance(item, dict) else item
                for item in value
            )
        else:
            setattr(message, name, type(default)(value))  # the C layer aborts on an int for a float
    return message


def _get_item_class(message: Any, field: str) -> Any:
    sequence_type = message.get_fields_and_field_types()[field]
    return get_message_class(sequence_type.removeprefix("sequence<").removesuffix(">"))
