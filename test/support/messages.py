"""Builds instances of the real message classes, from rosbags' definitions."""

import numpy as np
from rosbags.typesys import Stores, get_typestore

from delta_perception.geometry.transforms import to_quaternion

MESSAGE_TYPES = get_typestore(Stores.ROS2_JAZZY).types


def make_header(frame="optical", stamp_ns=10**9):
    return MESSAGE_TYPES["std_msgs/msg/Header"](
        MESSAGE_TYPES["builtin_interfaces/msg/Time"](*divmod(stamp_ns, 10**9)), frame
    )


def make_image_message(pixels, encoding, padding=0, height=None, **header_fields):
    rows = np.pad(
        np.ascontiguousarray(pixels).view(np.uint8).reshape(len(pixels), -1), ((0, 0), (0, padding))
    )
    size = height or len(pixels), pixels.shape[1]
    big_endian = pixels.dtype.byteorder == ">"
    return MESSAGE_TYPES["sensor_msgs/msg/Image"](
        make_header(**header_fields), *size, encoding, big_endian, rows.shape[1], rows.ravel()
    )


def make_compressed_message(data, image_format):
    return MESSAGE_TYPES["sensor_msgs/msg/CompressedImage"](
        make_header(), image_format, np.frombuffer(data, np.uint8)
    )


def make_camera_info(intrinsics, binning=0, roi=(0, 0, 0, 0)):
    """Return a CameraInfo for `intrinsics`. `roi` is (x, y, height, width)."""
    projection = np.column_stack([intrinsics.matrix * [[0.9], [0.9], [1]], np.zeros(3)])
    parameters = (
        np.array(intrinsics.distortion),
        intrinsics.matrix.ravel(),
        np.eye(3).ravel(),
        projection.ravel(),
    )
    region = MESSAGE_TYPES["sensor_msgs/msg/RegionOfInterest"](*roi, False)
    return MESSAGE_TYPES["sensor_msgs/msg/CameraInfo"](
        make_header(),
        intrinsics.height,
        intrinsics.width,
        intrinsics.model,
        *parameters,
        binning,
        binning,
        region,
    )


def make_tf_message(*links, stamp_ns=10**9):
    """Return a TFMessage. Each link is (parent, child, `parent_from_child`)."""
    geometry_types = {
        name.rpartition("/")[2]: message_class
        for name, message_class in MESSAGE_TYPES.items()
        if name.startswith("geometry")
    }
    stamped = [
        geometry_types["TransformStamped"](
            make_header(parent, stamp_ns),
            child,
            geometry_types["Transform"](
                geometry_types["Vector3"](*np.array(pose)[:3, 3]),
                geometry_types["Quaternion"](*to_quaternion(pose)),
            ),
        )
        for parent, child, pose in links
    ]
    return MESSAGE_TYPES["tf2_msgs/msg/TFMessage"](stamped)
