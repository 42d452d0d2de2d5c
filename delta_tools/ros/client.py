"""A client node for the tools that communicate with running nodes."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import rclpy
from lifecycle_msgs.msg import State, Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rclpy.context import Context
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from delta_perception.errors import InputError

MAX_SPIN_WAIT_S = 0.02
SERVICE_TIMEOUT_S, TRANSITION_TIMEOUT_S = 0.5, 30.0


class RosClient:
    """Waits for conditions and service responses while spinning `node`.

    Every wait calls `check` repeatedly, and `check` may raise to abort the wait.
    """

    def __init__(self, node: Node, check: Callable[[], None]) -> None:
        self.node, self._check = node, check
        self._executor = SingleThreadedExecutor(context=node.context)
        self._executor.add_node(node)
        self._service_clients: dict[str, Any] = {}

    def wait_until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Run callbacks until `condition()` is true. Return False if `timeout_s` expires first."""
        deadline_s = time.monotonic() + timeout_s
        while not condition():
            self._check()
            if (remaining_s := deadline_s - time.monotonic()) <= 0:
                return False
            self._executor.spin_once(min(remaining_s, MAX_SPIN_WAIT_S))
        return True

    def sleep(self, duration_s: float) -> None:
        self.wait_until(lambda: False, duration_s)

    def is_active(self, node_name: str) -> bool:
        """Return whether `node_name` is a lifecycle node in the active state."""
        return self._is_in_state(node_name, State.PRIMARY_STATE_ACTIVE)

    def reactivate_node(self, node_name: str) -> None:
        """Deactivate and activate a lifecycle node, which discards the state of all earlier frames."""
        for transition, state in (
            (Transition.TRANSITION_DEACTIVATE, State.PRIMARY_STATE_INACTIVE),
            (Transition.TRANSITION_ACTIVATE, State.PRIMARY_STATE_ACTIVE),
        ):
            request = ChangeState.Request(transition=Transition(id=transition))
            self._call_service(ChangeState, f"{node_name}/change_state", request, TRANSITION_TIMEOUT_S)
            # Poll the state, since the first response to a new client can be lost.
            if not self.wait_until(partial(self._is_in_state, node_name, state), TRANSITION_TIMEOUT_S):
                raise InputError(
                    f"{node_name} did not reach lifecycle state {state} within {TRANSITION_TIMEOUT_S:g} s. "
                    "See its output for the cause."
                )

    def _is_in_state(self, node_name: str, state: int) -> bool:
        response = self._call_service(
            GetState, f"{node_name}/get_state", GetState.Request(), SERVICE_TIMEOUT_S
        )
        return response is not None and response.current_state.id == state

    def _call_service(self, service_type: type, name: str, request: Any, discovery_timeout_s: float) -> Any:
        """Call the service `name`, and return its response or None on a timeout."""
        # Cached, since a node that is busy configuring stalls when it responds to a destroyed client.
        if name not in self._service_clients:
            self._service_clients[name] = self.node.create_client(service_type, name)
        if not self.wait_until(self._service_clients[name].service_is_ready, discovery_timeout_s):
            return None
        future = self._service_clients[name].call_async(request)
        return future.result() if self.wait_until(future.done, SERVICE_TIMEOUT_S) else None


@contextmanager
def open_ros_client(
    name: str, namespace: str = "", check: Callable[[], None] = lambda: None
) -> Iterator[RosClient]:
    context = Context()
    rclpy.init(args=[], context=context, signal_handler_options=SignalHandlerOptions.NO)
    try:
        try:
            node = Node(
                f"{name}_{os.getpid()}", context=context, namespace=namespace, start_parameter_services=False
            )
        except rclpy.exceptions.InvalidNamespaceException as error:
            raise InputError(
                f"{namespace!r} is not a ROS namespace. Use letters, digits, underscores and slashes."
            ) from error
        try:
            yield RosClient(node, check)
        finally:
            node.destroy_node()
    finally:
        context.try_shutdown()
