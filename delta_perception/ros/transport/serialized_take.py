"""Takes images from a subscription with one copy.

rclpy makes two or three copies while it holds the GIL, which stalls the thread that submits GPU work. Here
rcl fills the message's C structure through ctypes, which releases the GIL, and the pixels stay in that
structure.
"""

import ctypes
import weakref
from ctypes import CFUNCTYPE, PYFUNCTYPE, Structure, c_char_p, c_int32, c_size_t, c_uint8, c_uint32, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from delta_perception.interfaces import load_typestore
from delta_perception.ros.conversion import get_type_name

RCL_RET_OK, RCL_RET_SUBSCRIPTION_TAKE_FAILED = 0, 401


class _ByteSequence(Structure):
    """A rosidl sequence of bytes. A string has the same layout."""

    _fields_ = [("address", c_void_p), ("size", c_size_t), ("capacity", c_size_t)]

    def decode_text(self) -> str:
        return ctypes.string_at(self.address, self.size).decode(errors="replace")


_HEADER_FIELDS: list[Any] = [("sec", c_int32), ("nanosec", c_uint32), ("frame_id", _ByteSequence)]


class _CImage(Structure):
    _fields_ = [
        *_HEADER_FIELDS,
        ("height", c_uint32),
        ("width", c_uint32),
        ("encoding", _ByteSequence),
        ("is_bigendian", c_uint8),
        ("step", c_uint32),
        ("data", _ByteSequence),
    ]

    def get_metadata(self) -> tuple[Any, ...]:
        return self.height, self.width, self.encoding.decode_text(), self.is_bigendian, self.step


class _CCompressedImage(Structure):
    _fields_ = [*_HEADER_FIELDS, ("format", _ByteSequence), ("data", _ByteSequence)]

    def get_metadata(self) -> tuple[Any, ...]:
        return (self.format.decode_text(),)


MESSAGE_STRUCTURES = {"sensor_msgs/msg/Image": _CImage, "sensor_msgs/msg/CompressedImage": _CCompressedImage}

_rcl_take = CFUNCTYPE(ctypes.c_int, *[c_void_p] * 4)(("rcl_take", ctypes.CDLL("librcl.so")))
_get_capsule_pointer = PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def _get_allocation_functions(message_type: Any) -> tuple[Any, Any]:
    """Return the generated C functions with which rclpy creates and destroys a `message_type`."""
    create = PYFUNCTYPE(c_void_p)(_get_capsule_pointer(type(message_type)._CREATE_ROS_MESSAGE, None))
    return create, PYFUNCTYPE(None, c_void_p)(
        _get_capsule_pointer(type(message_type)._DESTROY_ROS_MESSAGE, None)
    )


def take_image(subscription: Any) -> Any:
    """Return the oldest queued image as a rosbags message, or None if the queue is empty."""
    type_name, types = get_type_name(subscription.msg_type), load_typestore().types
    create, destroy = _get_allocation_functions(subscription.msg_type)
    address = create()
    c_message: Any = MESSAGE_STRUCTURES[type_name].from_address(address)
    weakref.finalize(c_message, destroy, address).atexit = False
    with (handle := subscription.handle):
        return_code = _rcl_take(handle.pointer, address, None, None)
    if return_code == RCL_RET_SUBSCRIPTION_TAKE_FAILED:
        return None
    if return_code != RCL_RET_OK:
        raise RuntimeError(f"rcl cannot take a message from {subscription.topic_name}: error {return_code}.")
    stamp = types["builtin_interfaces/msg/Time"](c_message.sec, c_message.nanosec)
    header = types["std_msgs/msg/Header"](stamp, c_message.frame_id.decode_text())
    # Empty data has a null address, which numpy 1 rejects.
    data = np.asarray(_ImageBuffer(c_message)) if c_message.data.size else np.empty(0, np.uint8)
    return types[type_name](header, *c_message.get_metadata(), data)


@dataclass
class _ImageBuffer:
    """Keeps `c_message` alive for as long as any view of its data exists."""

    c_message: Any

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = self.c_message.data
        return {"version": 3, "typestr": "|u1", "shape": (data.size,), "data": (data.address, False)}
