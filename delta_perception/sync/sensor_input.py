"""The synchronizer's inputs: one class per kind of message, one instance per stream."""

from abc import ABC, abstractmethod
from collections import deque
from enum import StrEnum, auto
from typing import Any, ClassVar, NamedTuple

from delta_perception.cameras.calibration import RigCalibration
from delta_perception.cameras.frames import DepthImage
from delta_perception.cameras.rig import RigCamera
from delta_perception.geometry.transforms import TransformBuffer
from delta_perception.sync.assembler import QUEUE_LENGTH
from delta_perception.sync.pending_image import (
    DecodedImage,
    PendingImage,
    UploadFunction,
    read_depth,
    read_image,
)

IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
TF_MESSAGE = "tf2_msgs/msg/TFMessage"


class StreamKind(StrEnum):
    COLOUR = auto()
    DEPTH = auto()
    CAMERA_INFO = auto()
    TRANSFORMS = auto()
    STATIC_TRANSFORMS = auto()


class StreamKey(NamedTuple):
    """Identifies an input. Transforms belong to no sensor, so their `sensor_name` is their topic."""

    sensor_name: str
    kind: StreamKind


TF_STREAM = StreamKey("/tf", StreamKind.TRANSFORMS)
TF_STATIC_STREAM = StreamKey("/tf_static", StreamKind.STATIC_TRANSFORMS)


class SensorInput(ABC):
    """Receives the messages of one stream from `topic`.

    `message_types` are the accepted ROS type names, the most likely one first. An input whose `is_required`
    is false is read from a bag that contains its topic, but a node does not subscribe to it.
    """

    is_synchronized: ClassVar[bool] = True  # frame sets wait for this stream; false for calibration

    def __init__(
        self, key: StreamKey, topic: str, message_types: tuple[str, ...], *, is_required: bool = True
    ) -> None:
        self.key, self.topic, self.message_types, self.is_required = key, topic, message_types, is_required

    @abstractmethod
    def add_message(self, message: Any, upload: UploadFunction | None) -> PendingImage[Any] | None:
        """Return the undecoded measurement to synchronize, or store the calibration and return None.

        The synchronizer calls this under its lock. `upload` copies a decoded array to the GPU.
        """


class ColourImageInput(SensorInput):
    def __init__(self, camera: RigCamera) -> None:
        topic = camera.image_topic
        super().__init__(StreamKey(camera.name, StreamKind.COLOUR), topic, _get_image_types(topic))

    def add_message(self, message: Any, upload: UploadFunction | None) -> PendingImage[DecodedImage]:
        return PendingImage(message, read_image, upload)


class DepthImageInput(SensorInput):
    """A stream of depth images that are aligned to a camera's colour images.

    `unpaired_images` are the depth images that can be paired with the next colour image.
    """

    def __init__(self, camera: RigCamera) -> None:
        topic = camera.depth_topic
        super().__init__(StreamKey(camera.name, StreamKind.DEPTH), topic, _get_image_types(topic))
        self.unpaired_images: deque[PendingImage[DepthImage]] = deque(maxlen=QUEUE_LENGTH)

    def add_message(self, message: Any, upload: UploadFunction | None) -> PendingImage[DepthImage]:
        pending_image = PendingImage(message, read_depth, upload)
        self.unpaired_images.append(pending_image)
        return pending_image


class CameraInfoInput(SensorInput):
    """A camera's camera_info stream.

    It is optional if the rig gives the intrinsics, and then supplies only a fallback `frame_id`.
    """

    is_synchronized = False

    def __init__(self, camera: RigCamera, calibration: RigCalibration) -> None:
        key = StreamKey(camera.name, StreamKind.CAMERA_INFO)
        super().__init__(key, camera.info_topic, (CAMERA_INFO,), is_required=camera.intrinsics is None)
        self._calibration = calibration

    def add_message(self, message: Any, upload: UploadFunction | None) -> None:
        self._calibration.add_camera_info(self.key.sensor_name, message)


class TransformInput(SensorInput):
    """Extrinsics and odometry. The transforms are static if `topic` ends with `tf_static`."""

    is_synchronized = False

    def __init__(self, topic: str, transforms: TransformBuffer) -> None:
        kind = StreamKind.STATIC_TRANSFORMS if topic.endswith("tf_static") else StreamKind.TRANSFORMS
        super().__init__(StreamKey(topic, kind), topic, (TF_MESSAGE,))
        self._transforms = transforms

    def add_message(self, message: Any, upload: UploadFunction | None) -> None:
        self._transforms.add_message(message, self.key.kind is StreamKind.STATIC_TRANSFORMS)


def _get_image_types(topic: str) -> tuple[str, str]:
    is_compressed = topic.endswith(("/compressed", "/compressedDepth"))
    return (COMPRESSED_IMAGE, IMAGE) if is_compressed else (IMAGE, COMPRESSED_IMAGE)
