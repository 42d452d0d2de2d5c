"""The backbone stage inside a node."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from delta_perception.backbone_stage import BackboneOutput, BackboneStage
from delta_perception.cameras import Frame, FrameSet
from delta_perception.ros.camera_input import CameraSubscriber
from delta_perception.ros.debug_images import DebugImagePublisher
from delta_perception.ros.diagnostics import ComponentStatus, DiagnosticLevel, DurationTracker
from delta_perception.ros.node import StageNode
from delta_perception.ros.worker import Worker
from delta_perception.sync.synchronizer import MessageSet

MAX_PAUSE_S = 0.02


class FrameSetProcessor(Protocol):
    """Runs the backbone stage and any later stage of this node, and publishes the output."""

    backbone: BackboneStage

    def warm_up(self, frame_set: FrameSet[Frame]) -> None:
        """Process `frame_set` without publishing, to compile and allocate for frames of its geometry."""

    def process(
        self, frame_set: FrameSet[Frame], is_stale: Callable[[], bool]
    ) -> tuple[BackboneOutput, float]:
        """Publish the output unless `is_stale()`. Return the backbone's output and duration in seconds."""

    def reset(self) -> None: ...


class BackboneComponent:
    """Passes the cameras' frame sets to a FrameSetProcessor on a worker thread.

    `create_processor` takes the camera names, which are known once the input is configured.
    """

    def __init__(
        self, node: StageNode, create_processor: Callable[[Sequence[str]], FrameSetProcessor]
    ) -> None:
        self._input = CameraSubscriber(node, self._submit_messages)
        self._processor = create_processor(self._input.rig.names)
        self._stage, self._work_share = self._processor.backbone, 1.0
        for warning in self._stage.warnings:
            node.get_logger().warning(warning)
        self._input.set_upload_function(self._stage.upload)
        self._debug_images = DebugImagePublisher(node, self._input.rig.names)
        self._durations, self._reported_superseded_count = DurationTracker(), 0
        if (frame_set := self._input.collect_warm_up_frames()).frames:
            self._processor.warm_up(frame_set)
        self._worker: Worker[MessageSet] = Worker(
            self._process_messages, merge_message_sets, node.report_failure
        )
        node.resources.callback(self._worker.close)
        node.add_parameter_callback("threshold_scale", self._stage.scale_thresholds)

    def activate(self) -> None:
        self._input.activate()
        self._processor.reset()

    def deactivate(self) -> None:
        self._worker.cancel_pending_and_wait()

    def get_statuses(self) -> list[ComponentStatus]:
        superseded_count, device = self._worker.superseded_count, self._stage.device
        is_overloaded = superseded_count > self._reported_superseded_count
        self._reported_superseded_count = superseded_count
        values = {
            "device": device,
            "frame_sets": self._durations.count,
            "frame_sets_dropped": superseded_count,
            "frame_set_ms": self._durations.median_ms,
            "work_share": float(self._work_share),
            "threshold_scale": self._stage.settings.threshold_scale,
        }
        if device.type == "cuda":
            values["gpu_mib"] = torch.cuda.memory_reserved(device) >> 20
        status = ComponentStatus("backbone", DiagnosticLevel.OK, "Processing at the input rate.", values)
        if is_overloaded:
            message = "Images arrive faster than they are processed, so only the newest are used."
            status = ComponentStatus("backbone", DiagnosticLevel.WARN, message, values)
        return [*self._input.get_statuses(), status]

    def _submit_messages(self, messages: MessageSet) -> None:
        self._worker.submit_job(messages)
        if self._stage.device.type == "cuda":
            # Two threads that contend for the GIL are far slower than running in sequence, and a large rig
            # would never clear its backlog. DDS queues the next images during this wait.
            self._worker.wait_until_idle(MAX_PAUSE_S)

    def _process_messages(self, messages: MessageSet) -> None:
        start_s = time.monotonic()
        frame_set = self._input.decode_messages(messages)
        decode_s = time.monotonic() - start_s
        if not frame_set.frames:
            if frame_set.after_jump:
                self._processor.reset()
            return
        output, backbone_s = self._processor.process(frame_set, self._worker.is_stale)
        self._durations.add_duration(decode_s + backbone_s)
        self._work_share = output.work_share
        self._input.record_health(output.features, output.depth_faults)
        self._debug_images.publish(self._stage, output.features)


def merge_message_sets(pending: MessageSet, newer: MessageSet) -> MessageSet:
    """Keep each camera's newest frame, so that a fast camera does not starve a slow one."""
    if newer.after_jump:
        return newer
    frames, cameras = pending.frames | newer.frames, pending.cameras | newer.cameras
    return MessageSet(newer.stamp_ns, frames, pending.after_jump, cameras)
