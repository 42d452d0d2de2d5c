"""Collects the preview's inputs for each frame set, using only the nodes' topics."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from delta_perception.msg import Features
from sensor_msgs.msg import Image

from bev_fusion.outputs.messages import DETECTIONS, OCCUPANCY, OUTPUTS
from delta_perception.backbone_stage import CameraView
from delta_perception.cameras import decode_image
from delta_perception.errors import InputError
from delta_perception.geometry.transforms import get_stamp_ns
from delta_perception.ros.conversion import get_message_class
from delta_perception.ros.debug_images import get_debug_topics
from delta_perception.ros.features_message import FEATURES_TOPIC, read_camera
from delta_perception.ros.transport import qos
from delta_tools.ros.client import RosClient

TIMEOUT_S = 30.0


@dataclass(frozen=True)
class ReceivedOutputs:
    """The nodes' outputs for one frame set."""

    views: list[CameraView]
    occupancy: Any
    detections: Any
    work_share: float


class OutputCollector:
    """Subscribes to the nodes' outputs, and groups the messages by stamp."""

    def __init__(self, client: RosClient, cameras: Sequence[str]) -> None:
        self._client, self._cameras = client, cameras
        self._messages_by_stamp: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        message_types = {
            topic: get_message_class(OUTPUTS[topic].message_type) for topic in (OCCUPANCY, DETECTIONS)
        }
        message_types |= {topic: Image for camera in cameras for topic in get_debug_topics(camera)}
        for topic, message_type in message_types.items():
            client.node.create_subscription(
                message_type, topic, partial(self._store_message, topic), qos.OUTPUT
            )
        client.node.create_subscription(Features, FEATURES_TOPIC, self._store_features, qos.FEATURES)
        self._expected_keys = {*message_types, *cameras}

    def wait_for_outputs(self, stamp_ns: int) -> ReceivedOutputs:
        messages = self._messages_by_stamp[stamp_ns]
        if not self._client.wait_until(lambda: self._expected_keys <= messages.keys(), TIMEOUT_S):
            missing = ", ".join(sorted(self._expected_keys - messages.keys()))
            raise InputError(
                f"The nodes published nothing for {missing} within {TIMEOUT_S:g} s. Check that /dev/shm has "
                "256 MB free."
            )
        del self._messages_by_stamp[stamp_ns]
        views = []
        for camera in self._cameras:
            rectified, change_mask = (decode_image(messages[topic])[0] for topic in get_debug_topics(camera))
            views.append(CameraView(read_camera(messages[camera]), rectified, change_mask[..., 0] > 0))
        work_share = float(np.mean([messages[camera].work_share for camera in self._cameras]))
        return ReceivedOutputs(views, messages[OCCUPANCY], messages[DETECTIONS], work_share)

    def _store_features(self, message: Any) -> None:
        self._store_message(message.camera.name, message)

    def _store_message(self, key: str, message: Any) -> None:
        self._messages_by_stamp[get_stamp_ns(message)][key] = message
