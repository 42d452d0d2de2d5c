"""The settings that apply only to nodes. Needs no ROS."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from delta_perception.errors import InputError
from delta_perception.settings import Settings, declare_setting, format_suggestion

if TYPE_CHECKING:
    from delta_perception.cameras import Rig

RELIABILITIES = {"auto": None, "reliable": True, "best_effort": False}
NO_DEPTH = "none"


def validate_reliability(name: str, value: str) -> None:
    if value not in RELIABILITIES:
        raise InputError(f"The setting {name} is {value!r}. {format_suggestion(value, list(RELIABILITIES))}")


@dataclass(frozen=True)
class NodeSettings(Settings):
    """The lifecycle and timeout settings of every node."""

    autostart: bool = declare_setting(
        True, "Configure and activate at start-up. Disable it under a lifecycle manager."
    )
    input_timeout_s: float = declare_setting(
        5.0,
        "The maximum time without a message before an input is considered stopped. Three measured frame "
        "periods, but at least 0.5 s, apply instead where that is shorter.",
        0.05,
        3600.0,
    )
    warm_up_wait_s: float = declare_setting(
        2.0,
        "The timeout for warm-up input during configure. Cameras that start later compile on their "
        "first frame, unless the rig file calibrates them.",
        0.0,
        3600.0,
    )


@dataclass(frozen=True)
class CameraInputSettings(Settings):
    """The topics and QoS of a node that subscribes to cameras."""

    image_topics: tuple[str, ...] = declare_setting(
        (), "An Image or CompressedImage topic for each camera. Empty: the rig file's topics."
    )
    depth_topics: tuple[str, ...] = declare_setting(
        (), f"For each of image_topics, the topic of its aligned depth, or {NO_DEPTH}. Empty: the rig file's."
    )
    image_reliability: str = declare_setting(
        "auto", "The QoS for images: reliable, best_effort, or auto, which matches the publishers."
    )
    calibration_timeout_s: float = declare_setting(
        10.0, "The timeout for a camera's camera_info and tf, from its first image.", 0.0, 3600.0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_reliability("image_reliability", self.image_reliability)
        if self.depth_topics and len(self.depth_topics) != len(self.image_topics):
            raise InputError(
                f"There are {len(self.depth_topics)} depth_topics for {len(self.image_topics)} image_topics. "
                f"Give one for each, in the same order, and {NO_DEPTH} for a camera without depth."
            )

    def build_rig(self, rig_file: str) -> "Rig":
        """Return the rig of `rig_file`, or else of `image_topics`, with `depth_topics` applied."""
        from delta_perception.cameras import Rig, load_rig  # the launch files import this without OpenCV

        if rig_file:
            rig = load_rig(rig_file).resolve_topics(self.image_topics or None)
        elif self.image_topics:
            rig = Rig.from_topics(self.image_topics)
        else:
            raise InputError(
                "There are no cameras. Set the parameter image_topics, as in "
                "[/front/image_raw, /rear/image_raw], or rig to a rig file."
            )
        topic_pairs = zip(self.image_topics, self.depth_topics, strict=False)
        depth_by_image_topic = {
            image_topic: depth_topic for image_topic, depth_topic in topic_pairs if depth_topic != NO_DEPTH
        }
        cameras = [
            replace(camera, depth_topic=depth_by_image_topic.get(camera.image_topic, camera.depth_topic))
            for camera in rig.cameras
        ]
        return replace(rig, cameras=tuple(cameras))
