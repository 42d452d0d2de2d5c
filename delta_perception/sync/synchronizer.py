"""Converts ROS messages to frame sets: the single entry point for replay and for the nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any, NamedTuple

from delta_perception.cameras.calibration import RigCalibration
from delta_perception.cameras.camera import Camera
from delta_perception.cameras.encodings import get_image_size
from delta_perception.cameras.frames import DepthImage, Frame, FrameSet
from delta_perception.cameras.intrinsics import has_same_aspect_ratio
from delta_perception.cameras.rig import Rig
from delta_perception.errors import InputError
from delta_perception.geometry.odometry import Odometry
from delta_perception.settings import BackboneSettings
from delta_perception.sync.assembler import AssembledSet, FrameSetAssembler
from delta_perception.sync.pending_image import DecodedImage, PendingImage, UploadFunction
from delta_perception.sync.sensor_input import (
    TF_STATIC_STREAM,
    TF_STREAM,
    CameraInfoInput,
    ColourImageInput,
    DepthImageInput,
    SensorInput,
    StreamKey,
    StreamKind,
    TransformInput,
)

MAX_DEPTH_SKEW_NS = 35_000_000
DEPTH_TIMEOUT_NS = 1_000_000_000
# Per stream. Under overload, images that will be skipped must not accumulate in the decoders.
MAX_IN_FLIGHT_IMAGES = 3


class CameraCapture(NamedTuple):
    """One camera's undecoded images and odometry in a frame set."""

    colour: PendingImage[DecodedImage]
    depth: PendingImage[DepthImage] | InputError | None
    odometry: Odometry | None


@dataclass(frozen=True, eq=False)
class MessageSet(FrameSet[CameraCapture]):
    """Image messages, with each camera's calibration (or its error) at the time the set was completed."""

    cameras: dict[str, Camera | InputError] = field(default_factory=dict)


class FrameSetSynchronizer:
    """Groups rclpy or rosbags messages into frame sets. Thread-safe.

    With `upload` (see `BackboneStage.upload`), each image is decoded and copied to the GPU as it arrives.
    Otherwise decoding is deferred to `decode_messages`, so that a set skipped under overload costs nothing.
    `now_ns` is a steady clock in a node, and the recording's time in replay. `inputs` lists the streams that
    `add_message` accepts, in subscription order.
    """

    def __init__(
        self,
        rig: Rig,
        settings: BackboneSettings,
        upload: UploadFunction | None = None,
        transform_topics: Iterable[str] = (TF_STATIC_STREAM.sensor_name, TF_STREAM.sensor_name),
    ) -> None:
        self.upload = upload
        self._calibration = RigCalibration(rig, settings.frame, settings.ground_height_m, settings.odom_frame)
        self._depth_inputs = {
            camera.name: DepthImageInput(camera) for camera in rig.cameras if camera.depth_topic
        }
        inputs: list[SensorInput] = [
            TransformInput(topic, self._calibration.transforms) for topic in transform_topics
        ]
        for camera in rig.cameras:
            inputs.append(CameraInfoInput(camera, self._calibration))
            if camera.depth_topic:
                inputs.append(self._depth_inputs[camera.name])
            inputs.append(ColourImageInput(camera))
        self.inputs = {sensor_input.key: sensor_input for sensor_input in inputs}
        streams = [sensor_input.key for sensor_input in inputs if sensor_input.is_synchronized]
        # Among equal stamps the first stream opens the set, and its arrival starts the timeout.
        streams.sort(key=lambda stream: stream.kind is not StreamKind.COLOUR)
        self._assembler = FrameSetAssembler[StreamKey, PendingImage[Any]](streams, settings.max_wait_s)
        self._in_flight: dict[StreamKey, list[PendingImage[Any]]] = defaultdict(list)
        self._lock = Lock()
        self.reset()

    @property
    def ground_frame(self) -> str:
        return self._calibration.ground_frame

    @property
    def drop_counts(self) -> Counter[str]:
        """Dropped frames by camera: zero, repeated or outlier stamps, and superseded late frames."""
        with self._lock:
            return +Counter(_select_colour_streams(self._assembler.drop_counts))

    @property
    def warnings(self) -> dict[str, str]:
        """The current stamp or depth fault of each camera, with its fix."""
        with self._lock:
            warnings = {
                name: f"Camera {name}: no depth image on {self._depth_inputs[name].topic} is stamped within "
                f"{MAX_DEPTH_SKEW_NS / 1e6:g} ms of its images, so it shows no free space. Check that topic, "
                "and turn on the driver's synchronisation."
                for name, (first_ns, last_ns) in self._depth_gaps.items()
                if last_ns - first_ns >= DEPTH_TIMEOUT_NS
            }
            for name, fault in _select_colour_streams(self._assembler.get_stamp_faults()).items():
                warnings[name] = f"Camera {name}: {fault}"
            return warnings

    def add_message(self, stream: StreamKey, message: Any, now_ns: int) -> list[MessageSet]:
        """Pass `message` to `inputs[stream]`, and return the frame sets that are complete as a result."""
        with self._lock:
            measurement = self.inputs[stream].add_message(message, self.upload)
            return [] if measurement is None else self._add_image(stream, measurement, now_ns)

    def poll(self, now_ns: int) -> list[MessageSet]:
        with self._lock:
            return self._build_message_sets(self._assembler.poll(now_ns))

    def flush(self) -> list[MessageSet]:
        with self._lock:
            return self._build_message_sets(self._assembler.flush())

    def reset(self) -> None:
        """Discard the queued images. Keep the calibration, which may be published only once."""
        with self._lock:
            self._assembler.reset()
            for depth_input in self._depth_inputs.values():
                depth_input.unpaired_images.clear()
            # By camera: the first and last stamp of its consecutive images without depth.
            self._depth_gaps: dict[str, tuple[int, int]] = {}
            self._after_jump = False

    def _add_image(
        self, stream: StreamKey, pending_image: PendingImage[Any], now_ns: int
    ) -> list[MessageSet]:
        if self.upload:
            in_flight = self._in_flight[stream] = [
                image for image in self._in_flight[stream] if image.is_busy()
            ]
            if len(in_flight) < MAX_IN_FLIGHT_IMAGES:
                pending_image.start_decoding()
                in_flight.append(pending_image)
        return self._build_message_sets(
            self._assembler.add_frame(stream, pending_image.stamp_ns, pending_image, now_ns)
        )

    def _build_message_sets(
        self, assembled_sets: list[AssembledSet[StreamKey, PendingImage[Any]]]
    ) -> list[MessageSet]:
        message_sets = []
        for assembled_set in assembled_sets:
            self._after_jump |= assembled_set.after_jump
            colours = _select_colour_streams(assembled_set.frames)
            if colours:
                cameras = {name: self._resolve_camera(name, colour) for name, colour in colours.items()}
                stamps = {colour.stamp_ns for colour in colours.values()}
                odometry = {stamp_ns: self._calibration.lookup_odometry(stamp_ns) for stamp_ns in stamps}
                captures = {
                    name: CameraCapture(
                        colour, self._match_depth_image(name, colour), odometry[colour.stamp_ns]
                    )
                    for name, colour in colours.items()
                }
                message_sets.append(MessageSet(max(stamps), captures, self._after_jump, cameras))
                self._after_jump = False
        return message_sets

    def _resolve_camera(self, name: str, colour: PendingImage[DecodedImage]) -> Camera | InputError:
        try:
            return self._calibration.resolve_camera(name, colour.message.header.frame_id, colour.stamp_ns)
        except InputError as error:
            return error

    def _match_depth_image(
        self, name: str, colour: PendingImage[DecodedImage]
    ) -> PendingImage[DepthImage] | InputError | None:
        if name not in self._depth_inputs:
            return None
        candidates, stamp_ns = self._depth_inputs[name].unpaired_images, colour.stamp_ns
        nearest = min(candidates, key=lambda depth: abs(depth.stamp_ns - stamp_ns), default=None)
        if nearest is None or abs(nearest.stamp_ns - stamp_ns) > MAX_DEPTH_SKEW_NS:
            first_ns = self._depth_gaps.get(name, (stamp_ns,))[0]
            self._depth_gaps[name] = min(first_ns, stamp_ns), stamp_ns
            return None
        self._depth_gaps.pop(name, None)
        while candidates.popleft() is not nearest:
            pass
        try:
            self._calibration.validate_depth_alignment(
                name, *(image.message.header.frame_id for image in (colour, nearest))
            )
        except InputError as error:
            return error
        return nearest

    @staticmethod
    def decode_messages(messages: MessageSet) -> tuple[FrameSet[Frame], dict[str, InputError]]:
        """Return the usable frames, and the errors by camera. Depends only on `messages`.

        A camera with only a depth error is in both results: its frame has no depth.
        """
        errors = {name: result for name, result in messages.cameras.items() if isinstance(result, InputError)}
        for name, capture in messages.frames.items():
            for pending_image in (capture.colour, capture.depth):
                if (
                    name not in errors
                    and isinstance(pending_image, PendingImage)
                    and pending_image.is_compressed
                ):
                    pending_image.start_decoding()
        frames = {}
        for name, capture in messages.frames.items():
            if isinstance(camera := messages.cameras[name], Camera):
                try:
                    frames[name] = frame = _decode_colour_frame(camera, capture)
                    if capture.depth:
                        frames[name] = replace(frame, depth=_decode_depth_image(frame.camera, capture.depth))
                except InputError as error:
                    errors[name] = type(error)(f"Camera {name}: {error}")
        return FrameSet(messages.stamp_ns, frames, messages.after_jump), errors


def _select_colour_streams[Value](values: dict[StreamKey, Value]) -> dict[str, Value]:
    """Return the entries of the colour streams, keyed by camera name."""
    return {key.sensor_name: value for key, value in values.items() if key.kind is StreamKind.COLOUR}


def _decode_colour_frame(camera: Camera, capture: CameraCapture) -> Frame:
    pixels, encoding, pending_upload, sample = capture.colour.get_result()
    camera = camera.match_image_size(*get_image_size(pixels, encoding))
    return Frame(
        camera, capture.colour.stamp_ns, pixels, encoding, None, capture.odometry, pending_upload, sample
    )


def _decode_depth_image(camera: Camera, pending_image: PendingImage[DepthImage] | InputError) -> DepthImage:
    if isinstance(pending_image, InputError):
        raise InputError(str(pending_image))
    depth, intrinsics = pending_image.get_result(), camera.intrinsics
    height, width = depth.values.shape
    if not has_same_aspect_ratio((width, height), (intrinsics.width, intrinsics.height)):
        raise InputError(
            f"its depth images are {width}x{height} and its colour images "
            f"{intrinsics.width}x{intrinsics.height}, a different aspect ratio. Use the topic whose depth is "
            "aligned to the colour image."
        )
    return depth
