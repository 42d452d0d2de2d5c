"""Publishes the backbone's features."""

import time
from collections.abc import Callable, Sequence

from delta_perception.backbone_stage import BackboneOutput, BackboneStage
from delta_perception.cameras import Frame, FrameSet
from delta_perception.interfaces import serialize_message
from delta_perception.msg import Features
from delta_perception.ros.features_message import FEATURES_TOPIC, FEATURES_TYPE, FeaturesWriter
from delta_perception.ros.node import StageNode
from delta_perception.ros.transport import qos
from delta_perception.settings import BackboneSettings


class FeaturesPublisher:
    """The FrameSetProcessor of backbone_node: runs the backbone stage and publishes its features."""

    def __init__(self, node: StageNode, camera_names: Sequence[str]) -> None:
        self._publisher = node.add_publisher(Features, FEATURES_TOPIC, qos.FEATURES)
        self._writer = FeaturesWriter()
        self.backbone = BackboneStage(node.get_settings(BackboneSettings), camera_names)

    def warm_up(self, frame_set: FrameSet[Frame]) -> None:
        serialize_message(
            FEATURES_TYPE, FeaturesWriter().encode_features(self.backbone.process(frame_set)[0], 1.0)
        )

    def process(
        self, frame_set: FrameSet[Frame], is_stale: Callable[[], bool]
    ) -> tuple[BackboneOutput, float]:
        start_s = time.monotonic()
        output = self.backbone.encode_frames(frame_set)
        duration_s = time.monotonic() - start_s
        if not is_stale():
            for features in output.features:
                fields = self._writer.encode_features(features, output.work_share)
                self._publisher.publish(serialize_message(FEATURES_TYPE, fields))
        return output, duration_s

    def reset(self) -> None:
        self.backbone.reset()
