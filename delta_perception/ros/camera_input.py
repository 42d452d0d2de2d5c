"""Assembles frame sets from the cameras' topics, and reports a status for each camera."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from delta_perception.cameras import CorruptImageError, DepthImage, Frame, FrameSet, Rig
from delta_perception.cameras.calibration import RigCalibration
from delta_perception.errors import InputError
from delta_perception.features import CameraFeatures, CameraHealth
from delta_perception.geometry.transforms import NotCalibratedError
from delta_perception.ros.conversion import get_message_class
from delta_perception.ros.diagnostics import ComponentStatus, DiagnosticLevel
from delta_perception.ros.node import DEADLINE_PERIOD_S, StageNode
from delta_perception.ros.settings import RELIABILITIES, CameraInputSettings, NodeSettings
from delta_perception.ros.transport import qos
from delta_perception.ros.transport.participants import ReceiverPool
from delta_perception.ros.transport.subscription import MatchingSubscription
from delta_perception.ros.watchdog import Watchdog
from delta_perception.settings import BackboneSettings
from delta_perception.sync.pending_image import UploadFunction
from delta_perception.sync.sensor_input import IMAGE, SensorInput, StreamKey, StreamKind
from delta_perception.sync.synchronizer import FrameSetSynchronizer, MessageSet

WARM_UP_DEPTH_MM = 2000
# For the inputs that are not synchronized: the QoS profile, and whether to request latched messages.
CALIBRATION_QOS = {
    StreamKind.STATIC_TRANSFORMS: (qos.STATIC_TRANSFORMS, True),
    StreamKind.TRANSFORMS: (qos.TRANSFORMS, False),
    StreamKind.CAMERA_INFO: (qos.CAMERA_INFO, True),
}


@dataclass
class CameraState:
    """One camera's subscription, errors and health, for diagnostics."""

    image_subscription: MatchingSubscription
    watchdog: Watchdog
    image_error: InputError | None = None  # of the latest frame
    depth_error: InputError | None = None
    health: CameraHealth = CameraHealth.OK
    depth_fault: str = ""  # the reason why the depth image yields no free space
    rejected_count: int = 0
    first_rejection_time_s: float | None = None
    has_decoded_frame: bool = False


class CameraSubscriber:
    """Passes synchronized messages to `on_frame_set`. Call `decode_messages` from a single thread."""

    def __init__(self, node: StageNode, on_frame_set: Callable[[MessageSet], None]) -> None:
        self._node, self._on_frame_set = node, on_frame_set
        self._settings, self._backbone_settings = (
            node.get_settings(CameraInputSettings),
            node.get_settings(BackboneSettings),
        )
        self.rig = self._settings.build_rig(self._backbone_settings.rig)
        self._synchronizer = FrameSetSynchronizer(self.rig, self._backbone_settings)
        self._start_time_s = time.monotonic()
        self._warm_up_messages: MessageSet | None = None
        self._timeout_s = node.get_settings(NodeSettings).input_timeout_s
        self._receivers = ReceiverPool(node, node.resources)
        self._watchdogs = {
            StreamKey(name, StreamKind.COLOUR): Watchdog(self._timeout_s) for name in self.rig.names
        }
        subscriptions = {
            stream: self._add_input_subscription(sensor_input)
            for stream, sensor_input in self._synchronizer.inputs.items()
            if sensor_input.is_required
        }
        self._cameras = {
            stream.sensor_name: CameraState(subscriptions[stream], watchdog)
            for stream, watchdog in self._watchdogs.items()
        }
        node.add_timer(DEADLINE_PERIOD_S, self._check_deadlines)

    def set_upload_function(self, upload: UploadFunction | None) -> None:
        """Upload each subsequent image to the GPU with `upload` as soon as it is received."""
        self._synchronizer.upload = upload

    def collect_warm_up_frames(self) -> FrameSet[Frame]:
        """Return a frame of each camera that already publishes, or else a synthetic one from the rig file."""
        frames: dict[str, Frame] = {}

        def has_every_camera() -> bool:
            if self._warm_up_messages is not None:
                frames.update(self._synchronizer.decode_messages(self._warm_up_messages)[0].frames)
                self._warm_up_messages = None
            return len(frames) == len(self._cameras)

        self._node.wait_for_warm_up_input(has_every_camera)
        return FrameSet(0, _generate_synthetic_frames(self.rig, self._backbone_settings) | frames)

    def decode_messages(self, messages: MessageSet) -> FrameSet[Frame]:
        """Decode `messages` and drop the invalid frames.

        Raise InputError for a misconfigured camera that has never delivered a valid frame.
        """
        frame_set, errors = self._synchronizer.decode_messages(messages)
        for name in messages.frames:
            camera, error = self._cameras[name], errors.get(name)
            if name in frame_set.frames:
                camera.has_decoded_frame, camera.image_error, camera.depth_error = True, None, error
                if error:
                    self._node.log_throttled_warning(name, f"Dropped a depth image. {error}")
            elif error:
                self._reject_frame(name, error)
        return frame_set

    def record_health(self, features: list[CameraFeatures], depth_faults: dict[str, str]) -> None:
        for camera_features in features:
            self._cameras[camera_features.camera.name].depth_fault = depth_faults.get(
                camera_features.camera.name, ""
            )
            self._cameras[camera_features.camera.name].health = camera_features.health

    def activate(self) -> None:
        self._synchronizer.reset()
        self._warm_up_messages, self._start_time_s = None, time.monotonic()

    def get_statuses(self) -> list[ComponentStatus]:
        warnings, drop_counts, statuses = self._synchronizer.warnings, self._synchronizer.drop_counts, []
        is_past_timeout = time.monotonic() - self._start_time_s > self._timeout_s
        for name, camera in self._cameras.items():
            level, message = _diagnose_camera(name, camera, warnings.get(name, ""))
            if (
                level != DiagnosticLevel.OK
                and is_past_timeout
                and not (camera.image_error or camera.depth_error)
            ):
                self._node.log_throttled_warning(name, message)
            values = {
                "rate_hz": camera.watchdog.rate_hz,
                "images": camera.watchdog.tick_count,
                "dropped": drop_counts[name] + camera.rejected_count,
            }
            statuses.append(ComponentStatus(name, level, message, values))
        return statuses

    def _reject_frame(self, name: str, error: InputError) -> None:
        camera = self._cameras[name]
        if not (camera.has_decoded_frame or isinstance(error, NotCalibratedError | CorruptImageError)):
            raise error
        camera.first_rejection_time_s = camera.first_rejection_time_s or time.monotonic()
        camera.image_error = error
        camera.rejected_count += 1
        if not isinstance(error, NotCalibratedError) or camera.has_decoded_frame:
            self._node.log_throttled_warning(name, f"Dropped a frame. {error}")

    def _add_input_subscription(self, sensor_input: SensorInput) -> MatchingSubscription:
        topic, message_types = (
            sensor_input.topic,
            [get_message_class(name) for name in sensor_input.message_types],
        )
        callback = partial(self._on_message, sensor_input.key)
        if not sensor_input.is_synchronized:
            profile, take_latched = CALIBRATION_QOS[sensor_input.key.kind]
            return self._node.add_subscription(
                topic, message_types, callback, profile, take_latched=take_latched
            )
        reliable = RELIABILITIES[self._settings.image_reliability]
        receiver = self._receivers.assign_receiver() if sensor_input.message_types[0] == IMAGE else None
        return self._node.add_subscription(
            topic, message_types, callback, qos.IMAGES, reliable=reliable, receiver=receiver
        )

    def _on_message(self, stream: StreamKey, message: Any) -> None:
        if stream in self._watchdogs:
            self._watchdogs[stream].record_tick()
        self._dispatch_frame_sets(self._synchronizer.add_message(stream, message, time.monotonic_ns()))

    def _dispatch_frame_sets(self, frame_sets: list[MessageSet]) -> None:
        for frame_set in frame_sets:
            if self._node.is_active:
                self._on_frame_set(frame_set)
            else:
                self._warm_up_messages = frame_set

    def _check_deadlines(self) -> None:
        self._dispatch_frame_sets(self._synchronizer.poll(time.monotonic_ns()))
        for camera in self._cameras.values():
            error, rejection_time_s = camera.image_error, camera.first_rejection_time_s
            never_calibrated = isinstance(error, NotCalibratedError) and not camera.has_decoded_frame
            if (
                never_calibrated
                and rejection_time_s
                and time.monotonic() - rejection_time_s > self._settings.calibration_timeout_s
            ):
                raise InputError(str(error))


def _diagnose_camera(name: str, camera: CameraState, warning: str) -> tuple[DiagnosticLevel, str]:
    topic = camera.image_subscription.topic
    if not camera.watchdog.is_alive and not camera.image_subscription.publisher_count:
        return (
            DiagnosticLevel.ERROR,
            f"Camera {name}: nothing publishes {topic}. Start it, or correct the topic.",
        )
    if not camera.watchdog.is_alive:
        return DiagnosticLevel.ERROR, (
            f"Camera {name}: no images arrive on {topic}. `delta-perception doctor` diagnoses the cause."
        )
    if camera.image_error:
        return DiagnosticLevel.ERROR, str(camera.image_error)
    if not camera.health.is_operational:
        return DiagnosticLevel.ERROR, f"Camera {name} is {camera.health.name.lower()}, and is excluded."
    if camera.depth_fault:
        return DiagnosticLevel.ERROR, camera.depth_fault
    if camera.depth_error or warning:
        return DiagnosticLevel.WARN, str(camera.depth_error or warning)
    return DiagnosticLevel.OK, "Receiving images."


def _generate_synthetic_frames(rig: Rig, settings: BackboneSettings) -> dict[str, Frame]:
    """Return noise frames for the cameras that need neither camera_info nor tf."""
    calibration, frames = RigCalibration(rig, settings.frame, settings.ground_height_m), {}
    for rig_camera in (camera for camera in rig.cameras if camera.intrinsics and camera.ground_from_camera):
        try:
            camera = calibration.resolve_camera(rig_camera.name, "", 0)
        except NotCalibratedError:  # the extrinsics are not in the ground frame
            continue
        shape = camera.intrinsics.height, camera.intrinsics.width
        pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
        depth = DepthImage(np.full(shape, WARM_UP_DEPTH_MM, np.uint16)) if rig_camera.depth_topic else None
        frames[rig_camera.name] = Frame(camera, 0, pixels, "bgr8", depth)
    return frames
