"""Reads the bags of one rig as a single stream of complete frame sets."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from delta_perception.cameras import Camera, Frame, FrameSet, Rig, load_rig
from delta_perception.errors import InputError
from delta_perception.geometry.transforms import get_stamp_ns
from delta_perception.models.recorded_rig import RecordedRig, RigTolerance
from delta_tools.bags import Bag
from delta_tools.bags.cameras import find_cameras
from delta_tools.bags.frames import FrameSetReader
from delta_tools.bags.geometry import BagTransforms, parse_point_cloud
from delta_tools.bags.reader import BagMessage
from delta_tools.bags.records import POINT_CLOUD
from delta_tools.evaluation.pairing import TimestampMatcher
from delta_tools.fitting.request import FitRequest

# Labels are projected into the images with the initial calibration, so it must stay constant.
CALIBRATION_TOLERANCE = RigTolerance(shift_m=0.05, height_m=0.05, turn_deg=0.5, field_of_view_deg=0.5)
MAX_CLOUD_GAP_NS = 60_000_000
OUTPUT_CLOUD_TOPIC = "bev/obstacles"


class RecordedFrameSet(NamedTuple):
    """A complete frame set, with a loader for its point cloud."""

    frame_set_index: int  # among all frame sets, complete or not
    frame_set: FrameSet[Frame]  # has every camera, in the order of their names
    load_cloud: Callable[[], np.ndarray | None]  # the lidar's points in the ground frame


class _RecordingSource(NamedTuple):
    bag: Bag
    rig: Rig
    frames: FrameSetReader
    lidar: str

    @property
    def range_topics(self) -> list[str]:
        return [
            topic for topic in (self.lidar, *(camera.depth_topic for camera in self.rig.cameras)) if topic
        ]


def _reject_duplicate_bags(sources: list[_RecordingSource]) -> None:
    sources_by_key: dict[tuple[int, bytes], _RecordingSource] = {}
    for source in sources:
        first_image = source.bag.read_first_message(
            min(source.rig.cameras, key=lambda camera: camera.name).image_topic
        )
        earlier = sources_by_key.setdefault((source.frames.expected_count, bytes(first_image.data)), source)
        if earlier is not source:
            raise InputError(
                f"{source.bag.path} holds the same recording as {earlier.bag.path}. Give each only once: "
                "held-out data must not be trained on."
            )


class Recordings:
    """The input bags of `fit`. The constructor opens and validates them, and `exit_stack` closes them."""

    def __init__(self, request: FitRequest, exit_stack: ExitStack) -> None:
        self._request, self._exit_stack = request, exit_stack
        self._configured_rig = load_rig(request.backbone.rig) if request.backbone.rig else None
        self._sources = [self._open_source(exit_stack.enter_context(Bag(path))) for path in request.bags]
        self.cameras = sorted(self._sources[0].frames.read_initial_cameras(), key=lambda camera: camera.name)
        self._initial_cameras = {camera.name: camera for camera in self.cameras}
        for source in self._sources[1:]:
            if sorted(source.rig.names) != list(self._initial_cameras):
                raise InputError(
                    f"{source.bag.path} has the cameras {', '.join(source.rig.names)}, and {request.bags[0]} "
                    f"has {', '.join(self._initial_cameras)}. Give bags of one rig, or select cameras with "
                    "--camera."
                )
            for camera in source.frames.read_initial_cameras():
                self._validate_camera(camera, source.bag)
        _reject_duplicate_bags(self._sources)
        self.area = request.fusion.area or self._sources[0].rig.area
        self.frame_set_count = sum(source.frames.expected_count for source in self._sources)
        self.range_topics = sorted({topic for source in self._sources for topic in source.range_topics})
        self.has_ranges = bool(self.range_topics)
        if self.has_ranges and not self._sources[-1].range_topics:
            raise InputError(
                f"{request.bags[-1]} has no depth or lidar, unlike an earlier bag, and the model is "
                "validated on the last bag. Give a bag with depth or lidar last, or pass --no-depth."
            )
        self._cloud_error = ""
        for source in self._sources:
            if source.lidar:
                self._validate_lidar(source)

    def read_frame_sets(self) -> Generator[RecordedFrameSet, None, None]:
        """Yield the complete frame sets. A late camera's last frame is reused for up to `max_age_s`."""
        index, max_age_ns = 0, self._request.fusion.max_age_s * 1e9
        for source in self._sources:
            latest_frames: dict[str, Frame] = {}
            with closing(source.frames.read()) as frame_sets:
                for frame_set, load_cloud in self._pair_frame_sets_with_clouds(source, frame_sets):
                    for frame in frame_set.frames.values():
                        self._validate_camera(frame.camera, source.bag)
                    latest_frames |= frame_set.frames
                    ages_ns = [abs(frame_set.stamp_ns - frame.stamp_ns) for frame in latest_frames.values()]
                    if len(latest_frames) == len(self.cameras) and max(ages_ns) <= max_age_ns:
                        yield RecordedFrameSet(
                            index,
                            FrameSet(frame_set.stamp_ns, dict(sorted(latest_frames.items()))),
                            load_cloud,
                        )
                    index += 1

    def get_warnings(self) -> list[str]:
        warnings = [
            warning
            for source in self._sources
            for warning in source.bag.warnings + source.frames.get_warnings()
        ]
        return [*warnings, self._cloud_error] if self._cloud_error else warnings

    def _open_source(self, bag: Bag) -> _RecordingSource:
        request = self._request
        rig = find_cameras(bag, self._configured_rig, selected=request.cameras, depth=request.use_depth)
        cloud_topics = [
            topic for topic in bag.find_topics(POINT_CLOUD) if not topic.endswith(OUTPUT_CLOUD_TOPIC)
        ]
        if request.lidar:
            matching_topics = [
                topic for topic in cloud_topics if topic.strip("/") == request.lidar.strip("/")
            ]
            if not matching_topics:
                raise InputError(
                    f"{bag.path} has no point cloud on {request.lidar}. "
                    + (f"Use one of: {', '.join(cloud_topics)}." if cloud_topics else "Omit --lidar.")
                )
            cloud_topics = matching_topics
        elif not request.use_depth or any(camera.depth_topic for camera in rig.cameras):
            cloud_topics = []
        elif len(cloud_topics) > 1:
            raise InputError(
                f"{bag.path} has the point clouds {', '.join(cloud_topics)}. Select one with --lidar, "
                "or pass --no-depth to use none."
            )
        return _RecordingSource(bag, rig, FrameSetReader(bag, rig, request.backbone), "".join(cloud_topics))

    def _validate_camera(self, camera: Camera, bag: Bag) -> None:
        initial_camera = self._initial_cameras[camera.name]
        if camera == initial_camera:
            return
        size, initial_size = (
            f"{compared.intrinsics.width}x{compared.intrinsics.height}"
            for compared in (camera, initial_camera)
        )
        if size != initial_size:
            raise InputError(
                f"In {bag.path}, camera {camera.name} has images of {size}, but initially of {initial_size}. "
                "Give recordings of one image size."
            )
        try:
            RecordedRig((initial_camera,), CALIBRATION_TOLERANCE).validate_camera(camera)
        except InputError as error:
            raise InputError(
                f"In {bag.path}, camera {camera.name} moves in the frame {camera.ground_frame!r}, or changes "
                "its intrinsics. A model is fitted to one fixed rig: give recordings of one set-up, and on a "
                "robot its base frame as --frame."
            ) from error

    def _validate_lidar(self, source: _RecordingSource) -> None:
        """Raise InputError unless `source` has a usable point cloud. Reading stops at the first one."""
        with closing(FrameSetReader(source.bag, source.rig, self._request.backbone).read()) as frame_sets:
            if any(
                load_cloud() is not None
                for _, load_cloud in self._pair_frame_sets_with_clouds(source, frame_sets)
            ):
                self._cloud_error = ""
                return
        cause = self._cloud_error or (
            f"None is stamped within {MAX_CLOUD_GAP_NS / 1e6:g} ms of an image. Stamp the lidar and the "
            "cameras from one clock."
        )
        raise InputError(
            f"No cloud on {source.lidar} in {source.bag.path} can be used. {cause} To learn objects only, "
            "pass --no-depth."
        )

    def _pair_frame_sets_with_clouds(
        self, source: _RecordingSource, frame_sets: Iterator[FrameSet[Frame]]
    ) -> Iterator[tuple[FrameSet[Frame], Callable[[], np.ndarray | None]]]:
        if not source.lidar:
            yield from ((frame_set, lambda: None) for frame_set in frame_sets)
            return
        transforms = self._exit_stack.enter_context(closing(BagTransforms(source.bag, source.rig)))
        messages = self._exit_stack.enter_context(closing(source.bag.read_messages([source.lidar])))
        parsed = ((message, message.parse_message()) for message in messages)
        matcher = TimestampMatcher(((get_stamp_ns(pair[1]), pair) for pair in parsed), MAX_CLOUD_GAP_NS)
        for frame_set, next_frame_set in pairwise(chain(frame_sets, [None])):
            assert frame_set
            cloud_pair = matcher.pop_nearest(
                frame_set.stamp_ns, next_frame_set.stamp_ns if next_frame_set else None
            )
            yield (
                frame_set,
                partial(self._transform_cloud, transforms, *cloud_pair) if cloud_pair else lambda: None,
            )

    def _transform_cloud(
        self, transforms: BagTransforms, message: BagMessage, cloud: Any
    ) -> np.ndarray | None:
        """Return the points `[point, 3]` in the ground frame, or None after recording the error."""
        transforms.read_until(message.time_ns)
        try:
            ground_from_lidar = transforms.lookup_transform(
                self.cameras[0].ground_frame, cloud.header.frame_id, get_stamp_ns(cloud)
            )
            return parse_point_cloud(cloud) @ ground_from_lidar[:3, :3].T + ground_from_lidar[:3, 3]
        except InputError as error:
            self._cloud_error = self._cloud_error or f"A cloud on {message.topic} was excluded: {error}"
            return None
