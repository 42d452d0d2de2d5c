"""Publishes the fusion stage's outputs and diagnostics from a node."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from visualization_msgs.msg import MarkerArray

from bev_fusion.fusion_stage import FusionStage
from bev_fusion.outputs.markers import build_camera_markers
from bev_fusion.outputs.messages import OUTPUTS, OUTPUTS_IN_ODOM
from bev_fusion.result import FusionResult
from bev_fusion.ros.settings import OutputSettings
from delta_perception.cameras import RectifiedCamera
from delta_perception.errors import InputError
from delta_perception.features import CameraFeatures
from delta_perception.ros.conversion import build_ros_message, get_message_class
from delta_perception.ros.diagnostics import ComponentStatus, DiagnosticLevel, DurationTracker
from delta_perception.ros.node import StageNode
from delta_perception.ros.settings import NodeSettings
from delta_perception.ros.watchdog import Watchdog

CAMERA_MARKERS_TOPIC = "debug/cameras"
WATCHDOG_PERIOD_S = 0.05
UNKNOWN_GRID_PERIOD_S = 1.0


class FusionComponent:
    """Publishes the results of `stage`, and an unknown grid while there are none."""

    def __init__(self, node: StageNode, stage: FusionStage) -> None:
        self._node = node
        self._stage = stage
        self._stage.warm_up()
        self._grid_in_odom = node.get_settings(OutputSettings).grid_in_odom
        self._outputs = [
            (node.add_publisher(get_message_class(output.message_type), topic), output.build_fields)
            for topic, output in (OUTPUTS_IN_ODOM if self._grid_in_odom else OUTPUTS).items()
        ]
        self._cameras: dict[str, RectifiedCamera] = {}
        build_markers = partial(build_camera_markers, cameras=self._cameras.values())
        self._outputs.append((node.add_publisher(MarkerArray, CAMERA_MARKERS_TOPIC), build_markers))
        timeout_s = node.get_settings(NodeSettings).input_timeout_s
        self._watchdog, self._durations = Watchdog(timeout_s), DurationTracker()
        self._camera_watchdogs: dict[str, Watchdog] = defaultdict(lambda: Watchdog(timeout_s))
        self._publish_lock = (
            threading.Lock()
        )  # so that an unknown grid is never published after a newer result
        self._last_result: FusionResult | None = None
        self._rejection: InputError | None = None
        self._last_unknown_s = -UNKNOWN_GRID_PERIOD_S
        node.add_timer(WATCHDOG_PERIOD_S, self._check_watchdog)
        node.add_parameter_callback("threshold_scale", self._stage.scale_thresholds)

    def publish_result(
        self,
        features: list[CameraFeatures],
        result: FusionResult,
        duration_s: float,
        is_stale: Callable[[], bool],
    ) -> None:
        """Publish `result`, which was fused from `features`, unless `is_stale()`. Call it from one thread."""
        self._durations.add_duration(duration_s)
        if is_stale():
            return
        with self._publish_lock:
            self._cameras.update(
                {camera_features.camera.name: camera_features.camera for camera_features in features}
            )
            self._publish_outputs(result)
            self._watchdog.record_tick()
            for camera_features in features:
                self._camera_watchdogs[camera_features.camera.name].record_tick()
            self._last_result, self._last_unknown_s = result, -UNKNOWN_GRID_PERIOD_S

    def handle_fusion_error(self, error: InputError) -> None:
        """Report features that the stage rejected.

        Before the first result, raise `error` instead, since it then indicates a misconfiguration.
        """
        if self._last_result is None:
            raise error
        self.report_rejection(error)

    def report_rejection(self, error: InputError) -> None:
        """Log `error` for dropped features, and include it in the next status."""
        self._rejection = error
        self._node.log_throttled_warning("features", f"Dropped features. {error}")

    def activate(self) -> None:
        """Do nothing: the component that runs the stage also resets it."""

    def deactivate(self) -> None:
        self._publish_unknown_result()

    def get_statuses(self) -> list[ComponentStatus]:
        with self._publish_lock:
            result = self._last_result if self._watchdog.is_alive else None
            camera_statuses = [
                _build_camera_status(name, watchdog, result)
                for name, watchdog in self._camera_watchdogs.items()
            ]
        level, message = DiagnosticLevel.ERROR, "No input arrives, so the grid is unknown."
        if self._rejection:
            message, self._rejection = str(self._rejection), None
        elif result and not result.cameras:
            message = "No camera is healthy, so the grid is unknown."
        elif result and self._grid_in_odom and result.odometry is None:
            message = (
                "grid_in_odom is set and there is no odometry, so the grid is unknown. Publish odom to "
                f"{result.ground_frame} on /tf, or set the backbone's odom_frame."
            )
            self._node.log_throttled_warning("odometry", message)
        elif result:
            level, message = DiagnosticLevel.OK, "Publishing."
        values = {
            "cameras": ", ".join(result.cameras if result else ()),
            "rate_hz": self._watchdog.rate_hz,
            "grids": self._watchdog.tick_count,
            "grid_ms": self._durations.median_ms,
        }
        return [*camera_statuses, ComponentStatus("fusion", level, message, values)]

    def _check_watchdog(self) -> None:
        if self._watchdog.is_alive:  # checked without the lock, which would block inputs during publishing
            return
        with self._publish_lock:
            if (
                not self._watchdog.is_alive
                and time.monotonic() - self._last_unknown_s >= UNKNOWN_GRID_PERIOD_S
            ):
                self._last_unknown_s = time.monotonic()
                self._publish_unknown_result()

    def _publish_unknown_result(self) -> None:
        # The grid is not derived from any image, so it is stamped with the current time.
        if (
            result := self._stage.create_unknown_result(self._node.get_clock().now().nanoseconds)
        ) is not None:
            self._publish_outputs(result)

    def _publish_outputs(self, result: FusionResult) -> None:
        for publisher, build_fields in self._outputs:
            if publisher.get_subscription_count() and (fields := build_fields(result)) is not None:
                publisher.publish(build_ros_message(publisher.msg_type, fields))


def _build_camera_status(name: str, watchdog: Watchdog, result: FusionResult | None) -> ComponentStatus:
    level, message = (
        DiagnosticLevel.ERROR,
        "No features arrive. Cells that only this camera sees are unknown.",
    )
    if result and name in result.cameras:
        level, message = DiagnosticLevel.OK, "Contributes to the grid."
    elif result and watchdog.is_alive:
        message = result.left_out.get(name, message)
    return ComponentStatus(name, level, message, {"rate_hz": watchdog.rate_hz, "frames": watchdog.tick_count})
