"""A rig: the cameras, and their configuration that does not come from messages."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from delta_perception.cameras.body_mask import BodyMask
from delta_perception.cameras.camera import Camera, Pose, to_pose
from delta_perception.cameras.intrinsics import Intrinsics
from delta_perception.errors import InputError

MAX_CAMERAS = 64
DEFAULT_GROUND_FRAME = "world"


@dataclass(frozen=True)
class StereoRectification:
    intrinsics: Intrinsics
    camera_from_rectified: Pose


@dataclass(frozen=True)
class RigCamera:
    """One camera's configuration. A field that is empty or None is resolved from the ROS graph or the bag."""

    name: str
    image_topic: str = ""
    info_topic: str = ""
    optical_frame: str = ""
    intrinsics: Intrinsics | None = None
    ground_from_camera: Pose | None = None
    depth_topic: str = ""  # aligned to the colour image; empty for a camera without depth
    mask: BodyMask | None = None
    rectification: StereoRectification | None = None  # replaces `intrinsics` on a rectified topic
    is_depth_disabled: bool = False  # disables the search for a depth topic in a bag

    @property
    def is_rectified(self) -> bool:
        """Whether the topic has image_pipeline's rectified naming: `image_rect`, `image_rect_color` etc."""
        return _split_topic(self.image_topic)[1].startswith(("image_rect", "rect"))

    def get_image_geometry(self) -> tuple[Intrinsics, np.ndarray] | None:
        """Return the intrinsics of the topic's images and `camera_from_image`, or None if not configured."""
        if self.is_rectified and self.rectification:
            return self.rectification.intrinsics, np.array(self.rectification.camera_from_rectified)
        return (self.intrinsics, np.eye(4)) if self.intrinsics else None


@dataclass(frozen=True)
class Rig:
    cameras: tuple[RigCamera, ...]
    ground_frame: str = ""  # the frame of the cameras' poses
    area: tuple[float, ...] = ()  # the grid's extent, unless the setting `area` overrides it

    def __post_init__(self) -> None:
        if not 0 < len(self.cameras) <= MAX_CAMERAS:
            raise InputError(f"The rig has {len(self.cameras)} cameras. Give it 1 to {MAX_CAMERAS}.")
        name, count = Counter(self.names).most_common(1)[0]
        if count > 1:
            raise InputError(f"The rig has {count} cameras named {name!r}. Give each a unique name.")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(camera.name for camera in self.cameras)

    @classmethod
    def from_topics(cls, image_topics: Iterable[str]) -> "Rig":
        """Build a rig with one camera per topic: `/front/image_raw` becomes the camera `front`."""
        topics = list(image_topics)
        names = [_split_topic(topic)[0].strip("/") or _split_topic(topic)[1] for topic in topics]
        names = [
            name if names.count(name) == 1 else topic.strip("/")
            for name, topic in zip(names, topics, strict=True)
        ]
        return cls(tuple(map(RigCamera, names, topics))).resolve_topics()

    def resolve_topics(self, available_image_topics: Iterable[str] | None = None) -> "Rig":
        """Fill in missing topics: from `available_image_topics`, or else as `NAME/image_raw`."""
        available_topics = None if available_image_topics is None else sorted(available_image_topics)
        cameras = []
        for camera in self.cameras:
            topic = camera.image_topic or f"{camera.name}/image_raw"
            if available_topics is not None:
                topic = _find_topic(camera, available_topics)
            info_topic = camera.info_topic or f"{_split_topic(topic)[0]}camera_info"
            cameras.append(replace(camera, image_topic=topic, info_topic=info_topic))
        return replace(self, cameras=tuple(cameras))

    def calibrated(self) -> list[Camera]:
        """Return the calibrated cameras. Raise InputError if any lacks intrinsics or extrinsics."""
        cameras, frame = [], self.ground_frame or DEFAULT_GROUND_FRAME
        for camera in self.cameras:
            if (geometry := camera.get_image_geometry()) is None or camera.ground_from_camera is None:
                missing = "width, height and K" if camera.intrinsics is None else "pose"
                raise InputError(
                    f"The rig gives no {missing} for camera {camera.name}. Add that to the rig file."
                )
            pose = to_pose(np.array(camera.ground_from_camera) @ geometry[1])
            cameras.append(Camera(camera.name, geometry[0], pose, frame, mask=camera.mask))
        return cameras


def _split_topic(image_topic: str) -> tuple[str, str]:
    """Return the camera's namespace, with its trailing slash, and the image's name in that namespace."""
    namespace, slash, name = image_topic.removesuffix("/compressed").rpartition("/")
    return namespace + slash, name


def _find_topic(camera: RigCamera, available_topics: list[str]) -> str:
    if camera.image_topic:
        expected_topic = camera.image_topic.strip("/")
        matches = [
            topic
            for topic in available_topics
            if expected_topic in (topic.strip("/"), topic.removesuffix("/compressed").strip("/"))
        ]
    else:
        matches = [topic for topic in available_topics if f"/{camera.name}/" in f"/{topic}/"]
        matches = [topic for topic in matches if topic.strip("/") != camera.depth_topic.strip("/")]
    if len({topic.removesuffix("/compressed") for topic in matches}) != 1:
        requirement = (
            f"the topic {camera.image_topic}" if camera.image_topic else "exactly one topic with its name"
        )
        raise InputError(
            f"Camera {camera.name} needs {requirement}, and the image topics are: "
            f"{', '.join(available_topics) or 'none'}. Set its image_topic in the rig file to one of them."
        )
    return matches[0]
