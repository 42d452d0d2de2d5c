"""The lifecycle node of all three programs, which differ only in their components."""

import gc
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.msg import SetParametersResult
from rclpy.executors import SingleThreadedExecutor
from rclpy.lifecycle import LifecycleNode, LifecycleState, TransitionCallbackReturn
from rclpy.parameter import Parameter
from rclpy.qos import QoSProfile
from rclpy.signals import SignalHandlerOptions

from delta_perception.errors import InputError
from delta_perception.interfaces import build_header_fields
from delta_perception.ros.conversion import build_ros_message
from delta_perception.ros.diagnostics import ComponentStatus, merge_statuses
from delta_perception.ros.parameters import declare_settings, read_settings
from delta_perception.ros.settings import NodeSettings
from delta_perception.ros.transport import qos
from delta_perception.ros.transport.subscription import WARNING_PERIOD_S, MatchingSubscription
from delta_perception.ros.transport.wait_set_executor import WaitSetExecutor
from delta_perception.settings import Setting, Settings
from delta_perception.shutdown import StopRequest

DIAGNOSTICS_PERIOD_S = 1.0
DISCOVERY_PERIOD_S = 0.25
# The period at which inputs check whether the deadline for a late camera has expired.
DEADLINE_PERIOD_S = 0.01
SERVICE_PERIOD_S = 0.05
DYNAMIC_SETTINGS = ("threshold_scale",)


class NodeComponent(Protocol):
    """A stage that follows its node's lifecycle and reports diagnostic statuses."""

    def activate(self) -> None:
        """Discard the state of all earlier frames."""

    def deactivate(self) -> None:
        """Block until no computation is in progress."""

    def get_statuses(self) -> list[ComponentStatus]: ...


class NodeDefinition(Protocol):
    """The name, settings classes and component factory from which a StageNode is built."""

    @property
    def name(self) -> str: ...

    @property
    def settings_classes(self) -> tuple[type[Settings], ...]: ...

    @property
    def add_components(self) -> Callable[["StageNode"], None]: ...

    def get_declared_settings(self) -> dict[str, Setting]: ...


class StageNode(LifecycleNode):
    """A lifecycle node that runs NodeComponents.

    The configure transition adds them, upstream first. Cleanup releases what they created through the node.
    """

    def __init__(self, program: NodeDefinition, stop: StopRequest) -> None:
        super().__init__(program.name, automatically_declare_parameters_from_overrides=True)
        self.is_active = False
        self.failure: Exception | None = None
        self.components: list[NodeComponent] = []
        self.resources = ExitStack()
        self._program, self._stop = program, stop
        self.wait_set_executor = WaitSetExecutor(self.context)
        self._setting_callbacks: list[tuple[str, Callable[[Any], None]]] = []
        self._warning_times_s: dict[str, float] = {}
        declare_settings(self, program.get_declared_settings())
        for settings_class in program.settings_classes:
            self.get_settings(settings_class)
        self.add_on_set_parameters_callback(self._validate_setting_changes)
        self.add_post_set_parameters_callback(self._apply_setting_changes)

    def get_settings[SettingsT: Settings](self, settings_class: type[SettingsT]) -> SettingsT:
        return read_settings(self, settings_class)

    def add_publisher(self, message_type: type, topic: str, profile: QoSProfile = qos.OUTPUT) -> Any:
        """Create a lifecycle publisher, which publishes only while the node is active."""
        publisher = self.create_lifecycle_publisher(message_type, topic, profile)
        self.resources.callback(self.destroy_lifecycle_publisher, publisher)
        return publisher

    def add_subscription(self, *arguments: Any, **options: Any) -> MatchingSubscription:
        subscription = MatchingSubscription(self, *arguments, **options)
        self.wait_set_executor.add_subscription(subscription)
        return subscription

    def add_timer(self, period_s: float, callback: Callable[[], None]) -> None:
        """Call `callback` periodically while the node is active.

        The timer uses the steady clock, because simulated time stops when the input does.
        """
        self.wait_set_executor.add_timer(period_s, lambda: callback() if self.is_active else None)

    def add_parameter_callback(self, name: str, callback: Callable[[Any], None]) -> None:
        """Call `callback` with each new value of the parameter `name`, one of DYNAMIC_SETTINGS."""
        self._setting_callbacks.append((name, callback))

    def wait_for_warm_up_input(self, is_ready: Callable[[], bool]) -> None:
        """Process input until `is_ready()` is true, for at most `warm_up_wait_s`."""
        deadline_s = time.monotonic() + self.get_settings(NodeSettings).warm_up_wait_s
        while True:
            self.wait_set_executor.match_publishers()
            self.wait_set_executor.process_events(SERVICE_PERIOD_S)
            if is_ready() or time.monotonic() >= deadline_s:
                return

    def log_throttled_warning(self, key: str, message: str) -> None:
        """Log `message`, at most once per WARNING_PERIOD_S for each `key`."""
        now_s = time.monotonic()
        if now_s - self._warning_times_s.get(key, -WARNING_PERIOD_S) >= WARNING_PERIOD_S:
            self._warning_times_s[key] = now_s
            self.get_logger().warning(message)

    def report_failure(self, error: Exception) -> None:
        """Terminate the program with `error`, from any thread.

        rclpy would suppress an exception raised in a lifecycle transition.
        """
        self.failure = self.failure or error

    def on_configure(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._run_transition(self._configure_components)

    def on_activate(self, state: LifecycleState) -> TransitionCallbackReturn:
        super().on_activate(state)
        return self._run_transition(self._activate_components)

    def on_deactivate(self, state: LifecycleState) -> TransitionCallbackReturn:
        result = self._run_transition(self._deactivate_components)
        super().on_deactivate(state)
        return result

    def on_cleanup(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._run_transition(self.release_resources)

    def on_shutdown(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._run_transition(self.release_resources)

    def release_resources(self) -> None:
        try:
            self._deactivate_components()
        finally:
            self.wait_set_executor.clear()
            self.resources.close()
            self.components.clear()
            self._setting_callbacks.clear()
            gc.unfreeze()

    def _run_transition(self, step: Callable[[], None]) -> TransitionCallbackReturn:
        try:
            step()
        except Exception as error:
            self.report_failure(error)
            return TransitionCallbackReturn.FAILURE
        return TransitionCallbackReturn.SUCCESS

    def _configure_components(self) -> None:
        with self._stop.allow_interrupts():  # a download or a compilation can take minutes
            self._program.add_components(self)
        self._diagnostics_publisher = self.add_publisher(DiagnosticArray, "/diagnostics", qos.DIAGNOSTICS)
        self.add_timer(DIAGNOSTICS_PERIOD_S, self._publish_diagnostics)
        self.add_timer(DISCOVERY_PERIOD_S, self.wait_set_executor.match_publishers)
        # A full collection would traverse all of torch's objects, and take longer than a frame.
        gc.collect()
        gc.freeze()

    def _activate_components(self) -> None:
        self.wait_set_executor.match_publishers()
        for component in self.components:
            component.activate()
        self.is_active = True
        self.get_logger().info("Active.")

    def _deactivate_components(self) -> None:
        if self.is_active:
            self.is_active = False
            for component in self.components:
                component.deactivate()

    def _publish_diagnostics(self) -> None:
        name = self.get_fully_qualified_name().lstrip("/")
        statuses = merge_statuses(
            status for component in self.components for status in component.get_statuses()
        )
        fields = {
            "header": build_header_fields(self.get_clock().now().nanoseconds, ""),
            "status": [status.to_fields(name) for status in statuses],
        }
        self._diagnostics_publisher.publish(build_ros_message(DiagnosticArray, fields))

    def _validate_setting_changes(self, parameters: list[Parameter]) -> SetParametersResult:
        declared = self._program.get_declared_settings()
        for parameter in (parameter for parameter in parameters if parameter.name in declared):
            if self.components and parameter.name not in DYNAMIC_SETTINGS:
                reason = f"{parameter.name} is read in configure. Deactivate and clean up the node first."
                return SetParametersResult(successful=False, reason=reason)
            try:
                declared[parameter.name].validate_value(parameter.value)
            except InputError as error:
                return SetParametersResult(successful=False, reason=str(error))
        return SetParametersResult(successful=True)

    def _apply_setting_changes(self, parameters: list[Parameter]) -> None:
        for parameter in parameters:
            for name, callback in self._setting_callbacks:
                if name == parameter.name:
                    callback(parameter.value)


def spin_node(program: NodeDefinition, stop: StopRequest) -> None:
    """Run the node until it is interrupted, or raise the exception that made it fail."""
    with ExitStack() as stack:
        _start_ros()
        stack.callback(rclpy.shutdown)
        node = StageNode(program, stop)
        stack.callback(node.destroy_node)
        stack.callback(node.release_resources)
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        if node.get_settings(NodeSettings).autostart:
            node.trigger_configure()
            if node.failure is None:
                node.trigger_activate()
        while node.failure is None:
            stop.raise_if_requested()
            node.wait_set_executor.process_events(SERVICE_PERIOD_S)
            executor.spin_once(0)
        raise node.failure


def _start_ros() -> None:
    try:
        # With rclpy's own handlers, Ctrl-C would shut ROS down while the worker thread publishes.
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        raise InputError(
            f"ROS cannot read its arguments ({error}). Check them and the parameter file. In a list, "
            "ROS requires numbers of one type: [-5.0, 2.5], not [-5, 2.5]."
        ) from error
