"""Reads a bag's images as calibrated frame sets, with the same synchronizer that the nodes use."""

import os
from collections import Counter, deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

from delta_perception.cameras import Camera, CorruptImageError, Frame, FrameSet, Rig
from delta_perception.errors import InputError
from delta_perception.geometry.transforms import NotCalibratedError
from delta_perception.settings import BackboneSettings
from delta_perception.sync.pending_image import UploadFunction
from delta_perception.sync.sensor_input import CAMERA_INFO, TF_MESSAGE, StreamKey, StreamKind
from delta_perception.sync.synchronizer import FrameSetSynchronizer, MessageSet
from delta_tools.bags.reader import Bag, BagMessage
from delta_tools.pipelining import map_items_in_threads, prefetch_items, read_items_in_subprocess

TRANSIENT_ERRORS = (NotCalibratedError, CorruptImageError)
# For a camera's first usable frame. Localisation can be slow to start.
FIRST_FRAME_TIMEOUT_NS = 60 * 10**9
TF_LOOKAHEAD_NS = 100_000_000
MAX_BUFFERED_MESSAGES = 256
MAX_DECODE_THREADS = 8

CameraErrors = dict[str, InputError]
# The frame set, its errors, the cumulative drop counts, and the decoding time in seconds.
DecodedFrameSet = tuple[FrameSet[Frame], CameraErrors, Counter[str], float]


class FrameSetReader:
    """Reads a bag's frame sets deterministically.

    Images are decoded in parallel. Every other step runs in recorded order.
    """

    def __init__(self, bag: Bag, rig: Rig, settings: BackboneSettings) -> None:
        self._bag, self._rig, self._settings = bag, rig, settings
        self._camera_by_image_topic = {camera.image_topic: camera.name for camera in rig.cameras}
        self._camera_by_depth_topic = {
            camera.depth_topic: camera.name for camera in rig.cameras if camera.depth_topic
        }
        self._info_topics = {camera.info_topic for camera in rig.cameras} & set(bag.find_topics(CAMERA_INFO))
        self._tf_topics = find_tf_topics(bag, rig)
        self._streams_by_topic: dict[str, list[StreamKey]] = {}
        for stream, sensor_input in self._create_synchronizer().inputs.items():
            if sensor_input.topic in bag.find_topics(*sensor_input.message_types):
                self._streams_by_topic.setdefault(sensor_input.topic, []).append(stream)
        self._used_counts: Counter[str] = Counter()
        self._unusable_counts: Counter[str] = Counter()
        self._depth_counts: Counter[str] = Counter()
        self._invalid_stamp_counts: Counter[str] = Counter()
        self._first_depth_errors: CameraErrors = {}
        self._first_errors: CameraErrors = {}

    @property
    def expected_count(self) -> int:
        """The expected number of frame sets, which is the fastest camera's message count."""
        return max(self._bag.topics[topic].count for topic in self._camera_by_image_topic)

    @property
    def has_dynamic_transforms(self) -> bool:
        return not all(topic.endswith("tf_static") for topic in self._tf_topics)

    def read_initial_cameras(self) -> list[Camera]:
        """Return each camera as of its first usable frame. Raise InputError with the cause if it has none."""
        self._check_topics()
        synchronizer = self._create_preloaded_synchronizer()
        cameras: dict[str, Camera] = {}
        errors: CameraErrors = {}
        failing_since_ns: dict[str, int] = {}
        with closing(self._read_messages()) as messages:
            for message in messages:
                name = self._camera_by_image_topic.get(message.topic)
                if name is None:
                    streams = self._streams_by_topic[message.topic]
                    if not any(synchronizer.inputs[stream].is_synchronized for stream in streams):
                        self._route_message(synchronizer, message)
                elif name not in cameras:
                    frame = _probe_image(synchronizer, name, message)
                    if isinstance(frame, Frame):
                        cameras[name] = frame.camera
                    else:
                        errors[name] = frame
                        elapsed_ns = message.time_ns - failing_since_ns.setdefault(name, message.time_ns)
                        if elapsed_ns > FIRST_FRAME_TIMEOUT_NS or not isinstance(frame, TRANSIENT_ERRORS):
                            raise self._create_replay_error(frame)
                if len(cameras) == len(self._rig.names):
                    return list(cameras.values())
        name = next(name for name in self._rig.names if name not in cameras)
        raise self._create_replay_error(errors.get(name) or f"Camera {name} has no readable images.")

    def read(
        self, on_decoded: Callable[[float], None] | None = None, upload: UploadFunction | None = None
    ) -> Generator[FrameSet[Frame], None, None]:
        """Yield the frame sets. Unusable frames are excluded, and reported by `get_warnings`.

        `on_decoded` receives each set's decoding time in seconds. `upload` is `BackboneStage.upload`.
        """
        # On a GPU the stages run mostly Python, so reading in their process would halve their throughput.
        source = self._read_frame_sets_in_subprocess(upload) if upload else self._decode_frame_sets()
        with closing(source) as decoded, closing(prefetch_items(decoded, queue_size=2)) as prefetched:
            for frame_set, errors, self._invalid_stamp_counts, decode_s in prefetched:
                for name, error in errors.items():
                    if name in frame_set.frames:  # only its depth is unusable
                        self._first_depth_errors.setdefault(name, error)
                        continue
                    if not isinstance(error, TRANSIENT_ERRORS):
                        raise error
                    self._unusable_counts[name] += 1
                    self._first_errors.setdefault(name, error)
                self._used_counts.update(frame_set.frames.keys())
                self._depth_counts.update(name for name, frame in frame_set.frames.items() if frame.depth)
                if frame_set.frames:
                    if on_decoded:
                        on_decoded(decode_s)
                    yield frame_set
        if not self._used_counts:
            raise InputError(f"No frame of {self._bag.path} could be used. {' '.join(self.get_warnings())}")

    def get_summary(self) -> dict[str, dict[str, Any]]:
        """Return the topics and the frame counts so far, by camera name."""
        return {
            camera.name: {
                "topic": camera.image_topic,
                "frames": self._used_counts[camera.name],
                "frames_left_out": self._unusable_counts[camera.name]
                + self._invalid_stamp_counts[camera.name],
                "depth_topic": camera.depth_topic or None,
                "frames_with_depth": self._depth_counts[camera.name],
            }
            for camera in self._rig.cameras
        }

    def get_warnings(self) -> list[str]:
        warnings = [
            f"Excluded {count} of {name}'s frames. First error: {self._first_errors[name]}"
            for name, count in self._unusable_counts.items()
        ]
        for topic, name in self._camera_by_depth_topic.items():
            if count := self._used_counts[name] - self._depth_counts[name]:
                cause = self._first_depth_errors.get(name) or f"No image on {topic} was stamped close enough."
                warnings.append(f"{count} of {name}'s frames have no depth. {cause}")
        return warnings + [
            f"Excluded {count} of {name}'s frames, whose stamps were zero, repeated, or far from the others."
            for name, count in self._invalid_stamp_counts.items()
        ]

    def _check_topics(self) -> None:
        for camera in self._rig.cameras:
            if camera.intrinsics is None and camera.info_topic not in self._info_topics:
                raise self._create_replay_error(
                    f"Camera {camera.name} has no calibration: there is no message on {camera.info_topic}. "
                    "Record that topic, or give its width, height and K in a rig file (--rig)."
                )
            if camera.ground_from_camera is None and not self._tf_topics:
                raise self._create_replay_error(
                    f"Camera {camera.name} has no transform: there is no message on /tf or /tf_static. "
                    "Record those topics, or give its pose in a rig file (--rig)."
                )

    def _decode_frame_sets(self) -> Generator[DecodedFrameSet, None, None]:
        thread_count = min(MAX_DECODE_THREADS, os.cpu_count() or 1)
        with closing(self._assemble_message_sets()) as assembled:
            yield from map_items_in_threads(
                _decode_message_set, assembled, thread_count=thread_count, queue_size=thread_count
            )

    def _read_frame_sets_in_subprocess(
        self, upload: UploadFunction
    ) -> Generator[DecodedFrameSet, None, None]:
        with closing(
            read_items_in_subprocess(partial(_decode_bag, self._bag.path, self._rig, self._settings))
        ) as decoded_sets:
            for (frame_set, errors, drop_counts, decode_s), warnings in decoded_sets:
                self._bag.warnings += [warning for warning in warnings if warning not in self._bag.warnings]
                frames = {name: _start_uploads(frame, upload) for name, frame in frame_set.frames.items()}
                yield replace(frame_set, frames=frames), errors, drop_counts, decode_s

    def _assemble_message_sets(self) -> Generator[tuple[MessageSet, Counter[str]], None, None]:
        """Yield each synchronized message set with the synchronizer's drop counts at that time.

        The counts accompany the set so that they do not depend on how far the reader has prefetched.
        """
        synchronizer = self._create_preloaded_synchronizer()
        with closing(self._read_messages()) as messages:
            for message in messages:
                for message_set in self._route_message(synchronizer, message):
                    yield message_set, synchronizer.drop_counts
        for message_set in [
            *synchronizer.flush(),
            MessageSet(0, {}),
        ]:  # the empty set carries the final counts
            yield message_set, synchronizer.drop_counts

    def _read_messages(self) -> Generator[BagMessage, None, None]:
        """Yield the bag's messages, with tf messages moved TF_LOOKAHEAD_NS earlier.

        A transform may be recorded after the image that needs it.
        """
        buffered: deque[BagMessage] = deque()
        with closing(self._bag.read_messages(self._streams_by_topic)) as messages:
            for message in messages:
                if message.topic in self._tf_topics:
                    yield message
                else:
                    buffered.append(message)
                while buffered and (
                    message.time_ns - buffered[0].time_ns > TF_LOOKAHEAD_NS
                    or len(buffered) > MAX_BUFFERED_MESSAGES
                ):
                    yield buffered.popleft()
        yield from buffered

    def _create_preloaded_synchronizer(self) -> FrameSetSynchronizer:
        """Return a synchronizer preloaded with camera_info and static transforms, even if recorded late."""
        synchronizer = self._create_synchronizer()
        initial_messages = [
            message for topic in self._info_topics for message in islice(self._bag.read_messages([topic]), 1)
        ]
        static_topics = [topic for topic in self._tf_topics if topic.endswith("tf_static")]
        initial_messages += islice(self._bag.read_messages(static_topics), MAX_BUFFERED_MESSAGES)
        for message in reversed(initial_messages):  # the earliest version of a transform takes precedence
            self._route_message(synchronizer, message)
        return synchronizer

    def _create_synchronizer(self) -> FrameSetSynchronizer:
        return FrameSetSynchronizer(self._rig, self._settings, transform_topics=self._tf_topics)

    def _route_message(self, synchronizer: FrameSetSynchronizer, message: BagMessage) -> list[MessageSet]:
        """Add `message` to every stream that reads its topic, and return the completed frame sets."""
        parsed = message.parse_message()
        return [
            message_set
            for stream in self._streams_by_topic[message.topic]
            for message_set in synchronizer.add_message(stream, parsed, message.time_ns)
        ]

    def _create_replay_error(self, error: InputError | str) -> InputError:
        hint = " To run without it, select the others with --camera." if len(self._rig.names) > 1 else ""
        return InputError(f"{self._bag.path} cannot be replayed. {error}{hint}")


def find_tf_topics(bag: Bag, rig: Rig) -> set[str]:
    """Return the tf topics in the cameras' namespaces, or all tf topics if those have none.

    Other namespaces are excluded because another robot may use the same frame IDs.
    """
    topics = {
        topic for topic in bag.find_topics(TF_MESSAGE) if topic.rpartition("/")[2] in ("tf", "tf_static")
    }
    namespace_topics = {
        topic
        for topic in topics
        if any(camera.image_topic.startswith(topic[: topic.rfind("/") + 1]) for camera in rig.cameras)
    }
    return namespace_topics or topics


def _probe_image(synchronizer: FrameSetSynchronizer, name: str, image: BagMessage) -> Frame | InputError:
    """Decode `image` in isolation from earlier images, and return its frame or its error."""
    synchronizer.reset()
    stream = StreamKey(name, StreamKind.COLOUR)
    for message_set in (
        synchronizer.add_message(stream, image.parse_message(), image.time_ns) + synchronizer.flush()
    ):
        frame_set, errors = synchronizer.decode_messages(message_set)
        return errors.get(name) or frame_set.frames[name]
    return CorruptImageError(f"Camera {name}: its images have no stamp. Set header.stamp in its driver.")


def _decode_bag(
    path: Path, rig: Rig, settings: BackboneSettings
) -> Generator[tuple[DecodedFrameSet, list[str]], None, None]:
    with Bag(path) as bag, closing(FrameSetReader(bag, rig, settings)._decode_frame_sets()) as decoded_sets:
        for decoded in decoded_sets:
            yield decoded, bag.warnings


def _start_uploads(frame: Frame, upload: UploadFunction) -> Frame:
    depth = frame.depth and replace(frame.depth, pending_upload=upload(frame.depth.values))
    return replace(frame, pending_upload=upload(frame.pixels), depth=depth)


def _decode_message_set(assembled: tuple[MessageSet, Counter[str]]) -> DecodedFrameSet:
    messages, drop_counts = assembled
    start = perf_counter()
    return *FrameSetSynchronizer.decode_messages(messages), drop_counts, perf_counter() - start
