"""Rigid transforms, and a buffer of the tf tree."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from delta_perception.errors import InputError

HISTORY_LENGTH = 1000
MAX_EXTRAPOLATION_NS = 200_000_000
CLOCK_JUMP_NS = 5_000_000_000

# A link frame has x forward and z up (REP 103).
LINK_FROM_OPTICAL = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])


class NotCalibratedError(InputError):
    """A camera's camera_info or transform has not been received."""


def get_stamp_ns(message: Any) -> int:
    return int(message.header.stamp.sec) * 1_000_000_000 + int(message.header.stamp.nanosec)


def normalize_frame_id(name: str) -> str:
    """Strip whitespace, and the leading slash that ROS 1 drivers add."""
    return name.strip().lstrip("/")


def build_pose(xyz: Any, xyzw: Any) -> np.ndarray:
    """Return the 4 x 4 pose with the translation `xyz` and the rotation quaternion `xyzw`."""
    x, y, z, w = np.asarray(xyzw, float) / np.linalg.norm(xyzw)
    skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    pose = np.eye(4)
    pose[:3, :3] += 2 * (w * skew + skew @ skew)
    pose[:3, 3] = xyz
    return pose


def to_quaternion(pose: Any) -> np.ndarray:
    """Return the rotation of `pose` as a quaternion: x, y, z, w."""
    from scipy.spatial.transform import Rotation  # slow to import, and only writers of tf need it

    return Rotation.from_matrix(np.array(pose)[:3, :3]).as_quat()


@dataclass
class _TransformHistory:
    parent: str
    is_static: bool
    samples: list[tuple[int, tuple[float, ...]]] = field(default_factory=list)  # stamp; xyz and xyzw
    is_moving: bool = False

    def interpolate_pose(self, stamp_ns: int, child: str, extrapolate: bool) -> np.ndarray:
        next_index = bisect_left(self.samples, (stamp_ns,))
        if extrapolate and 0 < stamp_ns - self.samples[-1][0] <= MAX_EXTRAPOLATION_NS:
            next_index -= 1
        before_ns, before_values = self.samples[max(next_index - 1, 0)]
        after_ns, after_values = self.samples[min(next_index, len(self.samples) - 1)]
        values = np.array(before_values)
        if before_values != after_values and before_ns != after_ns:
            end_values = np.array(after_values)
            end_values[3:] *= 1 if values[3:] @ end_values[3:] >= 0 else -1
            values += (end_values - values) * (stamp_ns - before_ns) / (after_ns - before_ns)
        elif before_ns == after_ns and abs(stamp_ns - before_ns) > MAX_EXTRAPOLATION_NS and self.is_moving:
            raise NotCalibratedError(
                f"the moving transform from {self.parent!r} to {child!r} is "
                f"{abs(stamp_ns - before_ns) / 1e9:.1f} s away from the image's stamp. Check that it is "
                "still published, on the same clock."
            )
        if not (np.isfinite(values).all() and abs(np.linalg.norm(values[3:]) - 1) < 0.3):
            raise InputError(
                f"the transform from {self.parent!r} to {child!r} is not finite, or its quaternion is not of "
                f"length 1: translation={values[:3]}, rotation={values[3:]}. Fix its publisher."
            )
        return build_pose(values[:3], values[3:])


class TransformBuffer:
    """Stores and interpolates tf transforms. A missing transform is an error, never the identity.

    The caller prefixes errors with the camera's name.
    """

    def __init__(self) -> None:
        self._links: dict[str, _TransformHistory] = {}  # by child
        self.version = 0  # incremented whenever a lookup through rigid links may change its result

    def add_message(self, message: Any, static: bool) -> None:
        """Add every transform of a `tf2_msgs/TFMessage`."""
        for stamped_transform in message.transforms:
            translation, rotation = (
                stamped_transform.transform.translation,
                stamped_transform.transform.rotation,
            )
            values = (
                translation.x,
                translation.y,
                translation.z,
                rotation.x,
                rotation.y,
                rotation.z,
                rotation.w,
            )
            self.add_transform(
                stamped_transform.header.frame_id,
                stamped_transform.child_frame_id,
                values,
                get_stamp_ns(stamped_transform),
                static,
            )

    def add_transform(
        self, parent: str, child: str, xyz_xyzw: tuple[float, ...], stamp_ns: int, static: bool
    ) -> None:
        parent, child = normalize_frame_id(parent), normalize_frame_id(child)
        link = self._links.get(child)
        is_unchanged = link is not None and (link.parent, link.samples[-1][1]) == (parent, xyz_xyzw)
        if not is_unchanged and (link is None or static or link.parent != parent or not link.is_moving):
            self.version += 1
        if (
            link is None
            or static
            or link.is_static
            or link.parent != parent
            or stamp_ns < link.samples[-1][0] - CLOCK_JUMP_NS
        ):
            link = self._links[child] = _TransformHistory(parent, static)
        link.is_moving |= bool(link.samples) and not is_unchanged
        insort(link.samples, (stamp_ns, xyz_xyzw))
        del link.samples[:-HISTORY_LENGTH]

    def get_path_to_root(self, frame: str) -> list[str]:
        """Return `frame` and its ancestors, ending with the root."""
        chain = [frame]
        while link := self._links.get(chain[-1]):
            if link.parent in chain:
                raise InputError(f"tf has a loop through {' and '.join(chain)}. Give each frame one parent.")
            chain.append(link.parent)
        return chain

    def get_children(self, frame: str) -> list[str]:
        return [child for child, link in self._links.items() if link.parent == frame]

    def is_rigid(self, first_frame: str, second_frame: str) -> bool:
        """Return whether no transform between the two frames has been observed to change."""
        connecting_frames = set(self.get_path_to_root(first_frame)) ^ set(self.get_path_to_root(second_frame))
        return not any(self._links[frame].is_moving for frame in connecting_frames if frame in self._links)

    def lookup_transform(
        self, target: str, source: str, stamp_ns: int, extrapolate: bool = False
    ) -> np.ndarray:
        """Return `target_from_source`, 4 x 4, at `stamp_ns`.

        After its last sample a transform is held constant, or extrapolated linearly if `extrapolate`.
        """
        target_path, source_path = self.get_path_to_root(target), self.get_path_to_root(source)
        common_ancestor = next((frame for frame in source_path if frame in target_path), None)
        if common_ancestor is None:
            parents_text = f"its frame's parents are {', '.join(source_path[1:])}" if source_path[1:] else ""
            raise NotCalibratedError(
                f"there is no transform from {source!r} to {target!r} "
                f"({parents_text or 'its frame has no parent'}). Publish it on /tf_static, set frame to "
                "another ground frame, or give its pose in a rig file."
            )

        def compose_transforms_to_ancestor(chain: list[str]) -> np.ndarray:
            pose = np.eye(4)
            for frame in chain[: chain.index(common_ancestor)]:
                pose = self._links[frame].interpolate_pose(stamp_ns, frame, extrapolate) @ pose
            return pose

        return np.linalg.solve(
            compose_transforms_to_ancestor(target_path), compose_transforms_to_ancestor(source_path)
        )

    def infer_ground_frame(self, camera_frame: str) -> str:
        """Return the base frame of the camera's robot, or else the fixed frame among its ancestors."""
        ancestors = self.get_path_to_root(camera_frame)[1:]
        if not ancestors:
            raise NotCalibratedError(
                f"there is no transform for its frame {camera_frame!r}. Publish one on /tf_static, or give "
                "its pose in a rig file."
            )
        # On some robots base_footprint is a child of base_link.
        base_children = [
            child for frame in ancestors if frame.endswith("base_link") for child in self.get_children(frame)
        ]
        for name, candidates in (
            ("base_footprint", ancestors + base_children),
            *((name, ancestors) for name in ("base_link", "odom", "map", "world")),
        ):
            for frame in candidates:
                if frame.endswith(name):
                    return frame
        return ancestors[-1]
