"""Subscribes to the features topic, and passes assembled frame sets to the fusion stage."""

import time
from dataclasses import replace
from typing import Any

from delta_perception.msg import Features

from bev_fusion.feature_sets import FeatureSetAssembler
from bev_fusion.fusion_stage import FusionStage
from bev_fusion.ros.fusion_component import FusionComponent
from bev_fusion.ros.settings import FeaturesInputSettings
from delta_perception.errors import InputError
from delta_perception.features import CameraFeatures
from delta_perception.geometry.transforms import get_stamp_ns
from delta_perception.ros.diagnostics import ComponentStatus, DiagnosticLevel
from delta_perception.ros.features_message import FEATURES_TOPIC, FeaturesReader
from delta_perception.ros.node import DEADLINE_PERIOD_S, StageNode
from delta_perception.ros.settings import RELIABILITIES
from delta_perception.ros.transport import qos
from delta_perception.ros.worker import Worker
from delta_perception.sync.assembler import JUMP_NS


class FeaturesSubscriber:
    """Fuses received frame sets on a worker thread, and reports lost messages and dropped sets."""

    def __init__(self, node: StageNode, stage: FusionStage, fusion: FusionComponent) -> None:
        self._node, self._stage, self._fusion = node, stage, fusion
        self._reader, self._assembler = FeaturesReader(), FeatureSetAssembler()
        self._warm_up_features: dict[str, CameraFeatures] = {}
        self._last_received: dict[str, tuple[int, int]] = {}  # sequence and stamp_ns, by camera
        self._lost_count = 0
        self._worker: Worker[list[CameraFeatures]] = Worker(
            self._fuse_features, merge_feature_sets, node.report_failure
        )
        node.resources.callback(self._worker.close)
        reliable = RELIABILITIES[node.get_settings(FeaturesInputSettings).features_reliability]
        node.add_subscription(FEATURES_TOPIC, [Features], self._on_features, qos.FEATURES, reliable=reliable)
        node.add_timer(
            DEADLINE_PERIOD_S, lambda: self._dispatch_sets(self._assembler.poll_sets(time.monotonic_ns()))
        )
        node.wait_for_warm_up_input(lambda: bool(self._warm_up_features))
        if self._warm_up_features:
            stage.process(list(self._warm_up_features.values()))

    def activate(self) -> None:
        self._stage.reset()
        self._assembler.reset()
        self._warm_up_features.clear()

    def deactivate(self) -> None:
        self._worker.cancel_pending_and_wait()

    def get_statuses(self) -> list[ComponentStatus]:
        values = {"frame_sets_dropped": self._worker.superseded_count, "messages_lost": self._lost_count}
        if warnings := " ".join(self._assembler.warnings.values()):
            self._node.log_throttled_warning("stamps", warnings)
        return [
            ComponentStatus(
                FEATURES_TOPIC,
                DiagnosticLevel.ERROR if warnings else DiagnosticLevel.OK,
                warnings or "Listening.",
                values,
            )
        ]

    def _on_features(self, message: Any) -> None:
        name, stamp_ns = message.camera.name, get_stamp_ns(message)
        if name in self._last_received:
            sequence, newest_ns = self._last_received[name]
            if message.sequence <= sequence and 0 <= newest_ns - stamp_ns < JUMP_NS:
                return  # a duplicate or late message would close the set that is being assembled
            self._lost_count += max(message.sequence - sequence - 1, 0)
        self._last_received[name] = message.sequence, stamp_ns
        try:
            if features := self._reader.read(message):
                self._dispatch_sets(self._assembler.add_features(features, time.monotonic_ns()))
        except InputError as error:
            self._fusion.report_rejection(error)

    def _fuse_features(self, features: list[CameraFeatures]) -> None:
        start_s = time.monotonic()
        try:
            result = self._stage.process(features)
        except InputError as error:
            self._fusion.handle_fusion_error(error)
        else:
            self._fusion.publish_result(features, result, time.monotonic() - start_s, self._worker.is_stale)

    def _dispatch_sets(self, sets: list[list[CameraFeatures]]) -> None:
        for features in sets:
            if self._node.is_active:
                self._worker.submit_job(features)
            else:
                self._warm_up_features = {
                    camera_features.camera.name: camera_features
                    for camera_features in merge_feature_sets([*self._warm_up_features.values()], features)
                }


def merge_feature_sets(pending: list[CameraFeatures], newer: list[CameraFeatures]) -> list[CameraFeatures]:
    """Return each camera's newest features. Pending features stamped after `newer` predate a clock jump."""
    if any(features.after_jump for features in newer):
        return newer
    newest_ns = max(features.stamp_ns for features in newer)
    retained = [features for features in pending if features.stamp_ns <= newest_ns]
    merged = list({features.camera.name: features for features in (*retained, *newer)}.values())
    if any(features.after_jump for features in pending):
        return [replace(features, after_jump=True) for features in merged]
    return merged
