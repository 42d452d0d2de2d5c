"""Processes each camera's messages as the nodes would, and reports missing or invalid calibration."""

import math
import shlex
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from delta_perception.cameras import Frame, Intrinsics, Rig
from delta_perception.cameras.calibration import RigCalibration
from delta_perception.errors import InputError
from delta_perception.geometry.transforms import NotCalibratedError, get_stamp_ns, normalize_frame_id
from delta_perception.ros.diagnostics import DiagnosticLevel
from delta_perception.settings import BackboneSettings
from delta_perception.sync.sensor_input import (
    CAMERA_INFO,
    TF_MESSAGE,
    TF_STATIC_STREAM,
    TF_STREAM,
    StreamKey,
    StreamKind,
)
from delta_perception.sync.synchronizer import FrameSetSynchronizer
from delta_tools.bags import Bag
from delta_tools.bags.frames import find_tf_topics
from delta_tools.doctor.check_results import CheckResult, MessageTiming, TopicStatistics

PLACEHOLDER_INTRINSICS = Intrinsics(2, 2, 1.0, 1.0, 0.5, 0.5)
MIN_GROUND_FRACTION = 0.02
EXTRINSICS_EXAMPLE = "--x 0 --y 0 --z 1 --roll -1.5708 --pitch 0 --yaw -1.5708"


@dataclass
class MessageSample:
    """The last image of each topic in a bag's first seconds, with the camera_info and tf messages."""

    images: dict[str, Any] = field(default_factory=dict)
    camera_infos: dict[str, Any] = field(default_factory=dict)
    transforms: list[tuple[Any, bool]] = field(default_factory=list)  # (message, is_static)


def read_sample(bag: Bag, rig: Rig, seconds: float, statistics: TopicStatistics) -> MessageSample:
    """Read the first `seconds` of `bag`, and add the message timings to `statistics`.

    If `statistics.is_live`, the whole bag is read, and the timings were already collected during recording.
    """
    sample, tf_topics = MessageSample(), find_tf_topics(bag, rig)
    image_topics = {
        topic for camera in rig.cameras for topic in (camera.image_topic, camera.depth_topic) if topic
    }
    info_topics = {camera.info_topic for camera in rig.cameras}.intersection(bag.find_topics(CAMERA_INFO))
    start_ns = None
    with closing(bag.read_messages({*image_topics, *info_topics, *tf_topics})) as messages:
        for message in messages:
            start_ns = start_ns or (message.time_ns if message.topic in image_topics else None)
            if start_ns and message.time_ns - start_ns > seconds * 1e9 and not statistics.is_live:
                break
            parsed = message.parse_message()
            if message.type == TF_MESSAGE:
                sample.transforms.append((parsed, message.topic.endswith("tf_static")))
                continue
            (sample.images if message.topic in image_topics else sample.camera_infos)[message.topic] = parsed
            if not statistics.is_live:
                statistics.timings[message.topic].append(MessageTiming(get_stamp_ns(parsed), message.time_ns))
                statistics.message_bytes[message.topic] = len(message.data)
    # A message that is published only once may be anywhere in the bag.
    for topic in (image_topics | info_topics) - sample.images.keys() - sample.camera_infos.keys():
        (sample.images if topic in image_topics else sample.camera_infos)[topic] = bag.read_first_message(
            topic
        )
    if not any(is_static for _, is_static in sample.transforms):
        sample.transforms[:0] = [
            (bag.read_first_message(topic), True) for topic in tf_topics if topic.endswith("tf_static")
        ]
    return sample


def check_cameras(
    rig: Rig, sample: MessageSample, settings: BackboneSettings
) -> tuple[list[Frame], list[CheckResult]]:
    """Return one frame of each working camera, and the check results of all cameras."""
    synchronizer = FrameSetSynchronizer(rig, settings)
    # Placeholder intrinsics let a missing pose be reported even if the intrinsics are missing too.
    placeholder_rig = replace(
        rig, cameras=tuple(replace(camera, intrinsics=PLACEHOLDER_INTRINSICS) for camera in rig.cameras)
    )
    calibration = RigCalibration(placeholder_rig, settings.frame, settings.ground_height_m)
    for message, is_static in sample.transforms:
        synchronizer.add_message(TF_STATIC_STREAM if is_static else TF_STREAM, message, 0)
        calibration.transforms.add_message(message, is_static)
    frames, results = [], []
    for camera in rig.cameras:
        name, image, info = (
            camera.name,
            sample.images[camera.image_topic],
            sample.camera_infos.get(camera.info_topic),
        )
        if info:
            synchronizer.add_message(StreamKey(name, StreamKind.CAMERA_INFO), info, 0)
            calibration.add_camera_info(name, info)
        try:
            calibration.resolve_camera(name, image.header.frame_id, get_stamp_ns(image))
        except InputError as error:
            child_frame = camera.optical_frame or normalize_frame_id(image.header.frame_id)
            results.append(
                _build_extrinsics_result(error, calibration.ground_frame or "base_link", child_frame)
            )
        synchronizer.reset()
        message_sets = []
        if depth := sample.images.get(camera.depth_topic):
            depth.header.stamp = image.header.stamp  # `check_timing` checks their skew
            message_sets += synchronizer.add_message(StreamKey(name, StreamKind.DEPTH), depth, 0)
        message_sets += synchronizer.add_message(StreamKey(name, StreamKind.COLOUR), image, 0)
        for messages in message_sets + synchronizer.flush():
            frame_set, problems = synchronizer.decode_messages(messages)
            reported_messages = {result.message for result in results}
            results += [
                CheckResult(DiagnosticLevel.ERROR, str(problem))
                for problem in problems.values()
                if str(problem) not in reported_messages
            ]
            for frame in frame_set.frames.values():
                frames.append(frame)
                results += _check_frame(frame, camera.depth_topic)
    return frames, results


def _build_extrinsics_result(error: InputError, parent_frame: str, child_frame: str) -> CheckResult:
    if not (isinstance(error, NotCalibratedError) and "no transform" in str(error)):
        return CheckResult(DiagnosticLevel.ERROR, str(error))
    command = f"ros2 run tf2_ros static_transform_publisher {EXTRINSICS_EXAMPLE}"
    frame_options = shlex.join(["--frame-id", parent_frame, "--child-frame-id", child_frame])
    return CheckResult(
        DiagnosticLevel.ERROR, str(error), f"{command} {frame_options}  # substitute the real pose"
    )


def _check_frame(frame: Frame, depth_topic: str) -> Iterator[CheckResult]:
    """Yield a summary of the frame's camera, and errors if it has no ground in view or a uniform image."""
    camera, intrinsics = frame.camera, frame.camera.intrinsics
    ground_from_camera = np.array(camera.ground_from_camera)
    pixels = np.stack(
        np.meshgrid(np.linspace(0, intrinsics.width, 17), np.linspace(0, intrinsics.height, 17)), -1
    )
    rays = intrinsics.compute_approximate_rays(pixels)
    field_of_view_deg = math.degrees(math.acos(np.clip(rays[8, 0] @ rays[8, -1], -1, 1)))
    pitch_deg, heading_deg = np.degrees(
        [
            math.asin(np.clip(-ground_from_camera[2, 2], -1, 1)),
            math.atan2(ground_from_camera[1, 2], ground_from_camera[0, 2]),
        ]
    )
    yield CheckResult(
        DiagnosticLevel.OK,
        f"Camera {camera.name}: {intrinsics.width}x{intrinsics.height} {frame.encoding}, "
        f"{field_of_view_deg:.0f}° wide, {ground_from_camera[2, 3] - camera.ground_z:.2f} m over the ground "
        f"of {camera.ground_frame}, heading {heading_deg:z.0f}°, "
        f"{abs(pitch_deg):.0f}° {'down' if pitch_deg >= 0 else 'up'}; "
        + (f"depth on {depth_topic}." if frame.depth else "no depth, so it gives no free space."),
    )
    if (rays @ ground_from_camera[2, :3] < 0).mean() < MIN_GROUND_FRACTION:
        yield CheckResult(
            DiagnosticLevel.ERROR,
            f"Camera {camera.name} sees no ground. Check its pose, or tilt it downwards.",
        )
    if frame.pixel_sample.is_flat:
        yield CheckResult(
            DiagnosticLevel.ERROR,
            f"Camera {camera.name} has a uniform image. Uncover its lens, or check its exposure.",
        )
