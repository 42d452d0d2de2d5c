"""Converts a bag's transforms, point clouds and depth images to poses and points."""

from itertools import islice
from typing import Any

import numpy as np

from delta_perception.cameras import DepthImage, Rig, decode_depth
from delta_perception.cameras.camera_info import parse_intrinsics
from delta_perception.errors import InputError
from delta_perception.geometry.transforms import TransformBuffer, build_pose, normalize_frame_id
from delta_perception.range.depth_image import compute_optical_rays, compute_valid_mask, unproject_depth
from delta_perception.sync.sensor_input import CAMERA_INFO
from delta_tools.bags.frames import MAX_BUFFERED_MESSAGES, TF_LOOKAHEAD_NS, find_tf_topics
from delta_tools.bags.reader import Bag

FLOAT_FIELDS = {7: "f4", 8: "f8"}  # sensor_msgs/PointField's FLOAT32 and FLOAT64


class BagTransforms:
    """A transform buffer that reads a bag's tf messages on demand."""

    def __init__(self, bag: Bag, rig: Rig) -> None:
        self._buffer, topics = TransformBuffer(), find_tf_topics(bag, rig)
        static_messages = bag.read_messages([topic for topic in topics if topic.endswith("tf_static")])
        for message in reversed(
            list(islice(static_messages, MAX_BUFFERED_MESSAGES))
        ):  # the earliest takes precedence
            self._buffer.add_message(message.parse_message(), static=True)
        self._messages = bag.read_messages(topics)
        self._next_message = next(self._messages, None)

    def read_until(self, time_ns: int) -> None:
        """Buffer the transforms recorded up to `time_ns` plus TF_LOOKAHEAD_NS."""
        while (message := self._next_message) and message.time_ns <= time_ns + TF_LOOKAHEAD_NS:
            self._buffer.add_message(message.parse_message(), static=message.topic.endswith("tf_static"))
            self._next_message = next(self._messages, None)

    def lookup_transform(self, target: str, source: str, stamp_ns: int) -> np.ndarray:
        if not normalize_frame_id(source):
            raise InputError("it has no frame_id. Set one in its publisher.")
        return self._buffer.lookup_transform(target, normalize_frame_id(source), stamp_ns)

    def close(self) -> None:
        self._messages.close()


def parse_pose(pose: Any) -> np.ndarray:
    """Return a geometry_msgs/Pose as a 4x4 matrix.

    An all-zero quaternion, which map servers publish, is treated as the identity rotation.
    """
    position, rotation = pose.position, pose.orientation
    quaternion = rotation.x, rotation.y, rotation.z, rotation.w
    return build_pose((position.x, position.y, position.z), quaternion if any(quaternion) else (0, 0, 0, 1))


def parse_point_cloud(cloud: Any) -> np.ndarray:
    """Return a PointCloud2 as `[point, (x, y, z)]`, without non-finite or all-zero (no return) points."""
    fields = {field.name: field for field in cloud.fields if field.datatype in FLOAT_FIELDS}
    if not fields.keys() >= set("xyz"):
        raise InputError(
            f"it has no floating-point fields x, y and z: its floating-point fields are {list(fields)}. Use "
            "the driver's point cloud."
        )
    if not cloud.width * cloud.height:
        return np.zeros((0, 3))
    byte_order, strides = ">" if cloud.is_bigendian else "<", (cloud.row_step, cloud.point_step)
    try:
        axes = [
            np.ndarray(
                (cloud.height, cloud.width),
                byte_order + FLOAT_FIELDS[field.datatype],
                cloud.data,
                field.offset,
                strides,
            )
            for field in map(fields.__getitem__, "xyz")
        ]
    except (TypeError, ValueError) as error:
        raise InputError(
            f"its width={cloud.width}, height={cloud.height}, point_step={cloud.point_step} and "
            f"row_step={cloud.row_step} do not fit its data of {len(cloud.data)} bytes. Fix its publisher."
        ) from error
    points = np.stack(axes, axis=-1, dtype=float).reshape(-1, 3)
    return points[points.any(axis=1) & np.isfinite(points).all(axis=1)]


class DepthUnprojector:
    """Unprojects a topic's depth images to points in their optical frame."""

    def __init__(self, bag: Bag, topic: str) -> None:
        frame_id = normalize_frame_id(bag.read_first_message(topic).header.frame_id)
        namespace, _, name = (
            topic.removesuffix("/compressedDepth").removesuffix("/compressed").rpartition("/")
        )
        camera_infos = {
            info_topic: bag.read_first_message(info_topic) for info_topic in bag.find_topics(CAMERA_INFO)
        }
        same_frame_infos = (
            info for info in camera_infos.values() if normalize_frame_id(info.header.frame_id) == frame_id
        )
        if not (info := camera_infos.get(f"{namespace}/camera_info") or next(same_frame_infos, None)):
            raise InputError(
                f"{topic} has no calibration: there is no message on {namespace}/camera_info, and no other "
                "camera_info of its frame. Record that topic."
            )
        self._intrinsics = parse_intrinsics(info, rectified="rect" in name)
        self._rays = np.zeros((0, 0, 3))

    def __call__(self, message: Any) -> np.ndarray:
        depth = DepthImage(decode_depth(message))
        height, width = depth.values.shape
        if self._rays.shape[:2] != (height, width):
            intrinsics = self._intrinsics.match_image_size(width, height)
            self._rays = compute_optical_rays(intrinsics, min_axis_cosine=0, approximate=True)
        points = unproject_depth(self._rays, depth.values[..., None] * depth.metres_per_unit)
        return points.reshape(-1, 3).compress(compute_valid_mask(depth.values).ravel(), 0)
