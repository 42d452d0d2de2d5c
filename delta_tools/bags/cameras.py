"""Finds the cameras in a bag, and the topics of a rig file's cameras."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from delta_perception.cameras import Rig, RigCamera
from delta_perception.errors import InputError
from delta_perception.geometry.transforms import normalize_frame_id
from delta_perception.settings import format_suggestion
from delta_perception.sync.sensor_input import CAMERA_INFO, COMPRESSED_IMAGE, IMAGE
from delta_tools.bags.reader import Bag

DEPTH_ENCODINGS = ("16UC1", "32FC1", "compressedDepth")
NON_DEPTH_KEYWORDS = ("conf", "dispar", "amplitude", "intensity", "noise")
STANDARD_IMAGE_NAMES = ("image", "image_raw", "image_color", "image_mono", "image_rect", "image_rect_color")
MIN_MESSAGE_FRACTION = 0.9
MAX_TOPICS_LISTED = 8


@dataclass(frozen=True)
class _ImageStream:
    """An image topic, with the frame ID and encoding of its first message."""

    camera: RigCamera  # with the topics derived from the image topic's name
    message_count: int
    frame_id: str
    encoding: str
    has_depth: bool = False  # a depth topic has the same frame ID

    @property
    def topic(self) -> str:
        return self.camera.image_topic

    @property
    def is_depth(self) -> bool:
        return any(name in self.encoding for name in DEPTH_ENCODINGS) or (
            "mono16" in self.encoding and "depth" in self.topic
        )

    @property
    def is_named_depth(self) -> bool:
        """Whether the topic name indicates a depth image.

        Encoding and frame ID are insufficient: confidence and disparity maps have the same ones.
        """
        name = _get_base_topic(self.topic).lower()
        return "depth" in name and not any(keyword in name for keyword in NON_DEPTH_KEYWORDS)

    @property
    def has_standard_name(self) -> bool:
        return self.topic.removesuffix("/compressed").rpartition("/")[2] in STANDARD_IMAGE_NAMES


def find_cameras(
    bag: Bag,
    rig: Rig | None = None,
    *,
    selected: Sequence[str] = (),
    depth: bool = True,
    excluded_topic: str = "",
) -> Rig:
    """Return `rig`, or else the bag's colour cameras, with their topics resolved.

    `selected` filters the cameras by name or image topic. If `depth` is true, each camera gets the depth
    topic that is aligned to it, but never `excluded_topic`.
    """
    image_streams = [_inspect_stream(bag, topic) for topic in bag.find_topics(IMAGE, COMPRESSED_IMAGE)]
    colour_rig = _find_colour_cameras(bag, rig, image_streams, selected)
    depth_streams = [
        stream
        for stream in image_streams
        if stream.is_depth and _get_base_topic(stream.topic) != _get_base_topic(excluded_topic)
    ]
    cameras = []
    for camera in colour_rig.cameras:
        is_excluded = excluded_topic and _get_base_topic(camera.depth_topic) == _get_base_topic(
            excluded_topic
        )
        is_disabled = not depth or camera.is_depth_disabled or is_excluded
        cameras.append(
            replace(
                camera,
                depth_topic=""
                if is_disabled
                else _find_depth_topic(bag, camera, image_streams, depth_streams),
            )
        )
    if (
        depth
        and not selected
        and not any(camera.depth_topic or camera.is_depth_disabled for camera in cameras)
    ):
        bag.warnings += [
            f"{stream.topic} is not used: its frame_id matches no colour camera. Record depth that is "
            "aligned to the colour image, or name it as a camera's depth_topic in a rig file."
            for stream in depth_streams
            if stream.is_named_depth
        ]
    return replace(colour_rig, cameras=tuple(cameras))


def _find_depth_topic(
    bag: Bag, camera: RigCamera, image_streams: Sequence[_ImageStream], depth_streams: Sequence[_ImageStream]
) -> str:
    if camera.depth_topic:
        candidates = [
            stream
            for stream in depth_streams
            if _get_base_topic(stream.topic) == _get_base_topic(camera.depth_topic)
        ]
        if not candidates:
            raise InputError(
                f"{bag.path} has no depth images on {camera.depth_topic}, the depth_topic of camera "
                f"{camera.name}. Correct the rig file, or run without depth (--no-depth)."
            )
    else:
        frame_id = next(stream.frame_id for stream in image_streams if stream.topic == camera.image_topic)
        candidates = [
            stream
            for stream in depth_streams
            if stream.is_named_depth and frame_id and stream.frame_id == frame_id
        ]
        # Simulators and converters give several cameras one frame ID, which then identifies none of them.
        if any(
            other.frame_id == frame_id and other.camera.info_topic != camera.info_topic
            for other in image_streams
            if not other.is_depth
        ):
            candidates = [stream for stream in candidates if stream.topic.startswith(f"/{camera.name}/")]
    max_count = max((stream.message_count for stream in candidates), default=0)
    ranked = sorted(
        candidates,
        key=lambda stream: (
            stream.message_count < MIN_MESSAGE_FRACTION * max_count,
            "compressed" in stream.topic,
        ),
    )
    return ranked[0].topic if ranked else ""


def _get_base_topic(topic: str) -> str:
    """Return `topic` without its transport suffix, so that all of its transports compare equal."""
    return topic.removesuffix("/compressedDepth").removesuffix("/compressed").strip("/")


def _find_colour_cameras(
    bag: Bag, rig: Rig | None, image_streams: Sequence[_ImageStream], selected: Sequence[str]
) -> Rig:
    colour_streams = [stream for stream in image_streams if not stream.is_depth]
    if not colour_streams:
        raise InputError(
            f"There are no cameras in {bag.path}: it has {_format_topic_list(bag)}. Record the cameras' "
            "colour or mono Image or CompressedImage topics, with their camera_info, /tf and /tf_static."
        )
    info_frames = {
        topic: _read_frame_id_and_encoding(bag, topic)[0] for topic in bag.find_topics(CAMERA_INFO)
    }
    depth_frames = {stream.frame_id for stream in image_streams if stream.is_depth and stream.is_named_depth}
    streams = [
        replace(
            _resolve_info_topic(stream, image_streams, info_frames),
            has_depth=stream.frame_id in depth_frames - {""},
        )
        for stream in colour_streams
    ]
    if rig:
        selected_cameras = _select_cameras(rig.cameras, selected)
        return replace(
            rig,
            cameras=_match_cameras(bag, selected_cameras, streams, is_single_camera=len(rig.cameras) == 1),
        )
    selected_streams = [
        stream
        for stream in streams
        if stream.topic.strip("/") in {selector.strip("/") for selector in selected}
    ]
    best_streams = _select_stream_per_camera(streams, preferred=selected_streams)
    if not selected:
        best_streams = _exclude_derived_streams(bag, best_streams, info_frames)
    names = Rig.from_topics(stream.topic for stream in best_streams).names
    cameras = [replace(stream.camera, name=name) for stream, name in zip(best_streams, names, strict=True)]
    return Rig(_select_cameras(cameras, selected))


def _inspect_stream(bag: Bag, topic: str) -> _ImageStream:
    return _ImageStream(
        Rig.from_topics([topic]).cameras[0], bag.topics[topic].count, *_read_frame_id_and_encoding(bag, topic)
    )


def _read_frame_id_and_encoding(bag: Bag, topic: str) -> tuple[str, str]:
    """Return the first message's frame ID and encoding.

    Both are empty for a corrupt topic, which is rejected only if it is used.
    """
    try:
        message = bag.read_first_message(topic)
    except InputError:
        return "", ""
    return normalize_frame_id(message.header.frame_id), getattr(
        message, "encoding", getattr(message, "format", "")
    )


def _format_topic_list(bag: Bag) -> str:
    names = sorted(topic.name for topic in bag.topics.values() if topic.count)
    suffix = f" and {len(names) - MAX_TOPICS_LISTED} more" if len(names) > MAX_TOPICS_LISTED else ""
    return f"only {', '.join(names[:MAX_TOPICS_LISTED])}{suffix}" if names else "no messages"


def _resolve_info_topic(
    stream: _ImageStream, image_streams: Sequence[_ImageStream], info_frames: dict[str, str]
) -> _ImageStream:
    """Return `stream` with its camera_info topic resolved.

    That is the topic in the image's namespace, or else the only unassigned one with the image's frame ID.
    """
    assigned_topics = {other.camera.info_topic for other in image_streams}
    unassigned_topics = [
        topic
        for topic, frame_id in info_frames.items()
        if frame_id == stream.frame_id and topic not in assigned_topics
    ]
    if stream.camera.info_topic in info_frames or len(unassigned_topics) != 1:
        return stream
    return replace(stream, camera=replace(stream.camera, info_topic=unassigned_topics[0]))


def _select_stream_per_camera(
    streams: Sequence[_ImageStream], preferred: Sequence[_ImageStream] = ()
) -> list[_ImageStream]:
    """Select one stream per camera, preferring complete, colour, unrectified and uncompressed streams."""
    streams_by_camera = defaultdict(list)
    for stream in streams:
        # Topics such as /left and /right resolve to the same camera_info, and may have no frame ID.
        distinguishing_topic = (
            "" if stream.frame_id or stream.has_standard_name else stream.topic.removesuffix("/compressed")
        )
        streams_by_camera[stream.camera.info_topic, stream.frame_id, distinguishing_topic].append(stream)

    def select_best_stream(group: list[_ImageStream]) -> _ImageStream:
        max_count = max(stream.message_count for stream in group)
        return min(
            group,
            key=lambda stream: (
                stream not in preferred,
                not stream.has_standard_name,
                stream.message_count < MIN_MESSAGE_FRACTION * max_count,
                stream.encoding.startswith("mono"),
                stream.camera.is_rectified != stream.has_depth,  # depth is registered to rectified images
                stream.topic.endswith("/compressed"),
            ),
        )

    return [select_best_stream(group) for group in streams_by_camera.values()]


def _exclude_derived_streams(
    bag: Bag, streams: list[_ImageStream], info_frames: dict[str, str]
) -> list[_ImageStream]:
    """Exclude streams without their own frame ID or calibration, such as a detector's debug image."""
    calibrated = [stream for stream in streams if stream.camera.info_topic in info_frames]
    if not calibrated:
        return streams
    shared_frame_ids = {"", *info_frames.values(), *(stream.frame_id for stream in calibrated)}
    excluded = [
        stream for stream in streams if stream not in calibrated and stream.frame_id in shared_frame_ids
    ]
    bag.warnings += [
        f"{stream.topic} has no camera_info, so it is not used as a camera." for stream in excluded
    ]
    return [stream for stream in streams if stream not in excluded]


def _select_cameras(cameras: Sequence[RigCamera], selected: Sequence[str]) -> tuple[RigCamera, ...]:
    def is_match(camera: RigCamera, selector: str) -> bool:
        return selector.strip("/") in (camera.name, camera.image_topic.strip("/") or camera.name)

    for selector in selected:
        if not any(is_match(camera, selector) for camera in cameras):
            raise InputError(
                f"There is no camera {selector!r}. "
                f"{format_suggestion(selector, [camera.name for camera in cameras])}"
            )
    return tuple(
        camera
        for camera in cameras
        if not selected or any(is_match(camera, selector) for selector in selected)
    )


def _match_cameras(
    bag: Bag, cameras: Sequence[RigCamera], streams: Sequence[_ImageStream], *, is_single_camera: bool
) -> tuple[RigCamera, ...]:
    best_streams = _select_stream_per_camera(streams)
    matched: dict[str, RigCamera] = {}
    for camera in cameras:
        if camera.image_topic:
            stream = _match_topics_by_name(camera, streams)
        elif is_single_camera and len(best_streams) == 1:
            stream = best_streams[0]
        else:
            stream = _match_topics_by_frame_id(camera, best_streams) or _match_topics_by_name(
                camera, best_streams
            )
        if stream.topic in matched:
            raise InputError(
                f"The cameras {matched[stream.topic].name} and {camera.name} both match {stream.topic}. "
                "Give each its own image_topic in the rig file."
            )
        configured_info_topic = camera.info_topic.strip("/")
        info_topic = next(
            (topic for topic in bag.topics if topic.strip("/") == configured_info_topic), camera.info_topic
        )
        matched[stream.topic] = replace(
            camera, image_topic=stream.topic, info_topic=info_topic or stream.camera.info_topic
        )
    return tuple(matched.values())


def _match_topics_by_frame_id(camera: RigCamera, streams: Sequence[_ImageStream]) -> _ImageStream | None:
    """Return the only stream in `camera`'s optical frame, if no topic contains the camera's name."""
    if any(camera.name in stream.topic.split("/") for stream in streams):
        return None
    frame_ids = {
        camera.optical_frame or camera.name,
        f"{camera.name}_optical",
        f"{camera.name}_optical_frame",
    }
    candidates = [stream for stream in streams if stream.frame_id in frame_ids]
    return candidates[0] if len(candidates) == 1 else None


def _match_topics_by_name(camera: RigCamera, streams: Sequence[_ImageStream]) -> _ImageStream:
    topic = Rig((camera,)).resolve_topics(stream.topic for stream in streams).cameras[0].image_topic
    return next(stream for stream in streams if stream.topic == topic)
