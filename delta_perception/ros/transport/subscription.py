"""A subscription that adapts its type and QoS to the publishers of its topic."""

from collections.abc import Callable, Sequence
from typing import Any

from rclpy.callback_groups import CallbackGroup
from rclpy.event_handler import SubscriptionEventCallbacks
from rclpy.exceptions import InvalidTopicNameException
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.validate_topic_name import validate_topic_name
from rosbags.serde import SerdeError

from delta_perception.errors import InputError
from delta_perception.interfaces import load_typestore
from delta_perception.ros.conversion import get_type_name
from delta_perception.ros.transport.qos import build_profile
from delta_perception.ros.transport.serialized_take import MESSAGE_STRUCTURES, take_image

WARNING_PERIOD_S = 10.0


class _NonExecutingCallbackGroup(CallbackGroup):
    def can_execute(self, entity: object) -> bool:
        return False


class MatchingSubscription:
    """Matches the publishers' type and QoS. Without a publisher, it uses `message_types[0]` and `qos`.

    No fixed QoS works: a reliable subscription receives nothing from a best-effort publisher, a best-effort
    one loses large messages, and a volatile one misses a calibration that was published once. `reliable`
    overrides the reliability policy. Only `take_latched` requests messages from before the connection. A
    `receiver` subscribes on behalf of `node`, with the remappings of `node`.

    A WaitSetExecutor dispatches its messages. `callback` receives rosbags messages, whose arrays are views of
    the received bytes.
    """

    def __init__(
        self,
        node: Node,
        topic: str,
        message_types: Sequence[type],
        callback: Callable[[Any], None],
        qos: QoSProfile,
        *,
        reliable: bool | None = None,
        take_latched: bool = False,
        receiver: Node | None = None,
    ) -> None:
        self.topic, self.is_image = topic, get_type_name(message_types[0]) in MESSAGE_STRUCTURES
        self.publisher_count = 0
        self._has_matched = False
        self._node, self.callback, self._depth = node, callback, qos.depth
        self._receiver = receiver or node
        self._message_types = {get_type_name(message_type): message_type for message_type in message_types}
        self._reliable, self._take_latched = reliable, take_latched
        for type_name in self._message_types:
            load_typestore().get_msgdef(type_name)  # generates its parser
        latched = qos.durability == DurabilityPolicy.TRANSIENT_LOCAL
        self._config = (message_types[0], reliable is not False, latched)
        try:
            validate_topic_name(topic)
            self._config = self._select_config()
            self._subscription = self._create_subscription()
        except InvalidTopicNameException as error:
            raise InputError(
                f"{topic!r} is not a topic name. Use letters, digits, underscores and single slashes, and "
                "start no segment with a digit."
            ) from error

    @property
    def handle(self) -> Any:
        return self._subscription.handle

    def match_publishers(self) -> None:
        """Subscribe again if the publishers' type or QoS has changed."""
        graph_publisher_count = self._node.count_publishers(self._subscription.topic_name)
        if graph_publisher_count == self.publisher_count == self._subscription.get_publisher_count():
            return  # querying the publishers' endpoint info is much slower
        if (config := self._select_config()) != self._config:
            self.dispatch_pending_messages()
            self.close()
            self._config = config
            self._subscription = self._create_subscription()

    def take_message(self) -> Any:
        """Return the oldest queued message, or None. Different subscriptions may take concurrently."""
        if self.is_image:
            return take_image(self._subscription)
        with self.handle:
            taken = self.handle.take_message(self._config[0], True)
        type_name = get_type_name(self._config[0])
        try:
            return taken and load_typestore().deserialize_cdr(memoryview(taken[0]), type_name)
        except SerdeError:
            self._node.get_logger().warning(
                f"Dropped a message on {self.topic} that is not a valid {type_name}. Run the same version "
                "of its package everywhere.",
                throttle_duration_sec=WARNING_PERIOD_S,
            )
            return None

    def dispatch_pending_messages(self) -> None:
        for _ in range(self._depth):
            if (message := self.take_message()) is None:
                return
            self.callback(message)

    def close(self) -> None:
        self._receiver.destroy_subscription(self._subscription)

    def _select_config(self) -> tuple[type, bool, bool]:
        """Return the message type and QoS that match the publishers, as `(type, reliable, latched)`.

        `reliable` selects the reliability RELIABLE over BEST_EFFORT, and `latched` the durability
        TRANSIENT_LOCAL over VOLATILE.
        """
        publishers = self._node.get_publishers_info_by_topic(self.topic)
        compatible = [publisher for publisher in publishers if publisher.topic_type in self._message_types]
        self.publisher_count = len(compatible)
        if publishers and not (compatible or self._has_matched):
            raise InputError(
                f"{self.topic} carries {publishers[0].topic_type}, not {' or '.join(self._message_types)}. "
                "Check the topic's name."
            )
        if not compatible:
            return self._config
        self._has_matched = True
        profiles = [publisher.qos_profile for publisher in compatible]
        reliable = self._reliable
        if reliable is None:
            reliable = all(profile.reliability == ReliabilityPolicy.RELIABLE for profile in profiles)
        latched = self._take_latched and all(
            profile.durability == DurabilityPolicy.TRANSIENT_LOCAL for profile in profiles
        )
        return self._message_types[compatible[0].topic_type], reliable, latched

    def _create_subscription(self) -> Any:
        message_type, reliable, latched = self._config
        return self._receiver.create_subscription(
            message_type,
            self.topic if self._receiver is self._node else self._node.resolve_topic_name(self.topic),
            self.callback,
            build_profile(self._depth, reliable=reliable, latched=latched),
            callback_group=_NonExecutingCallbackGroup(),
            # A QoS mismatch is transient, so rclpy's warning is disabled.
            event_callbacks=SubscriptionEventCallbacks(use_default_callbacks=False),
        )
