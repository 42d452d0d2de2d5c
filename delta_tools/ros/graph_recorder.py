"""Samples a live ROS graph for the doctor: records a small bag, and runs the checks that need a graph."""

import os
import shlex
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSCompatibility, qos_check_compatible

from bev_fusion.outputs.messages import OUTPUTS
from delta_perception.geometry.transforms import get_stamp_ns
from delta_perception.ros.conversion import get_message_class
from delta_perception.ros.diagnostics import DiagnosticLevel
from delta_perception.ros.features_message import FEATURES_TOPIC
from delta_perception.ros.transport import qos
from delta_perception.ros.transport.dds_profile import enable_large_message_profile
from delta_perception.ros.transport.participants import get_owner_name
from delta_perception.ros.transport.subscription import MatchingSubscription
from delta_perception.ros.transport.wait_set_executor import WaitSetExecutor
from delta_perception.sync.sensor_input import CAMERA_INFO, COMPRESSED_IMAGE, IMAGE, TF_MESSAGE
from delta_tools.bags import BagWriter
from delta_tools.doctor.check_results import CheckResult, MessageTiming, TopicStatistics
from delta_tools.doctor.timing import build_large_message_result
from delta_tools.ros.client import open_ros_client

DIAGNOSTICS_TYPE = "diagnostic_msgs/msg/DiagnosticArray"
QOS_PROFILES = {
    TF_MESSAGE: qos.TRANSFORMS,
    CAMERA_INFO: qos.CAMERA_INFO,
    IMAGE: qos.IMAGES,
    COMPRESSED_IMAGE: qos.IMAGES,
    DIAGNOSTICS_TYPE: qos.DIAGNOSTICS,
}
PACKAGE_NODE_NAMES = ("backbone_node", "fusion_node", "perception_node")
DISCOVERY_DURATION_S, MATCH_PERIOD_S = 2.0, 0.25


def record_graph(bag_directory: Path, duration_s: float, statistics: TopicStatistics) -> bool:
    """Record tf and the last message of each image and camera_info topic to `bag_directory`.

    Listen for `duration_s`, and add the timings and check results to `statistics`. Return whether any image
    was received.
    """
    enable_large_message_profile()
    with open_ros_client("doctor") as client:
        listener = _GraphListener(client.node, statistics)
        listener.receive_messages(DISCOVERY_DURATION_S)
        statistics.timings.clear()  # messages are also lost while publishers are being matched
        listener.receive_messages(duration_s)
        statistics.check_results += listener.run_checks()
    with BagWriter(bag_directory) as bag:
        for topic, message in [*listener.transforms, *listener.last_messages.items()]:
            bag.write(topic, 1, message)
    return any(listener.message_types[topic] != CAMERA_INFO for topic in listener.last_messages)


class _GraphListener:
    def __init__(self, node: Node, statistics: TopicStatistics) -> None:
        self.message_types: dict[str, str] = {}
        self.last_messages: dict[str, Any] = {}
        self.transforms: list[tuple[str, Any]] = []
        self._node, self._statistics, self._executor = node, statistics, WaitSetExecutor(node.context)
        self._statuses: dict[str, Any] = {}

    def receive_messages(self, duration_s: float) -> None:
        end_s = time.monotonic() + duration_s
        while time.monotonic() < end_s:
            for topic, _ in self._node.get_topic_names_and_types():
                if topic not in self.message_types and "/debug/" not in topic:
                    self._add_topic_subscription(topic)
            self._executor.match_publishers()
            self._executor.process_events(MATCH_PERIOD_S)

    def run_checks(self) -> Iterator[CheckResult]:
        if not {IMAGE, COMPRESSED_IMAGE}.intersection(self.message_types.values()):
            yield CheckResult(
                DiagnosticLevel.ERROR,
                f"Nothing publishes images in ROS domain {os.environ.get('ROS_DOMAIN_ID', 0)}. Start the "
                "cameras, with the same ROS_DOMAIN_ID and RMW_IMPLEMENTATION as here, and for those on other "
                "computers check ROS_AUTOMATIC_DISCOVERY_RANGE.",
                "ros2 topic list -t",
            )
        for topic, _ in self._node.get_topic_names_and_types():
            if topic in self.message_types or topic.endswith(
                tuple(f"/{name}" for name in (FEATURES_TOPIC, *OUTPUTS))
            ):
                yield from self._check_topic(topic)
        for name, status in self._statuses.items():
            if status.level and name.partition(":")[0].endswith(PACKAGE_NODE_NAMES):
                yield CheckResult(DiagnosticLevel.WARN, f"The running {name} reports: {status.message}")

    def _add_topic_subscription(self, topic: str) -> None:
        publishers = self._node.get_publishers_info_by_topic(topic)
        if message_type := next(
            (publisher.topic_type for publisher in publishers if publisher.topic_type in QOS_PROFILES), None
        ):
            self.message_types[topic], latched = message_type, message_type in (CAMERA_INFO, TF_MESSAGE)
            callback = partial(self._on_message, topic, message_type)
            self._executor.add_subscription(
                MatchingSubscription(
                    self._node,
                    topic,
                    [get_message_class(message_type)],
                    callback,
                    QOS_PROFILES[message_type],
                    take_latched=latched,
                )
            )

    def _on_message(self, topic: str, message_type: str, message: Any) -> None:
        if message_type == DIAGNOSTICS_TYPE:
            self._statuses |= {status.name: status for status in message.status}
        elif message_type == TF_MESSAGE:
            self.transforms.append((topic, message))
        else:
            self.last_messages[topic] = message
            self._statistics.timings[topic].append(MessageTiming(get_stamp_ns(message), time.time_ns()))
            self._statistics.message_bytes[topic] = len(getattr(message, "data", ()))

    def _check_topic(self, topic: str) -> Iterator[CheckResult]:
        message_type, info_command = (
            self.message_types.get(topic),
            shlex.join(["ros2", "topic", "info", "--verbose", topic]),
        )
        publishers = self._node.get_publishers_info_by_topic(topic)
        subscribers = self._node.get_subscriptions_info_by_topic(topic)
        other_subscribers = [
            subscriber for subscriber in subscribers if subscriber.node_name != self._node.get_name()
        ]
        for publisher, subscriber in product(publishers, other_subscribers):
            compatibility, reason = qos_check_compatible(publisher.qos_profile, subscriber.qos_profile)
            if compatibility == QoSCompatibility.ERROR:
                is_package_node = get_owner_name(subscriber.node_name) in PACKAGE_NODE_NAMES
                yield CheckResult(
                    DiagnosticLevel.ERROR if is_package_node else DiagnosticLevel.WARN,
                    f"{subscriber.node_name} receives nothing from {publisher.node_name} on {topic}: "
                    f"their QoS does not match ({reason.replace('ERROR: ', '').strip('; ')}). "
                    + (
                        "Set its reliability parameter to auto."
                        if is_package_node
                        else "Give both the same QoS."
                    ),
                    info_command,
                )
        volatile = [
            publisher
            for publisher in publishers
            if publisher.qos_profile.durability == DurabilityPolicy.VOLATILE
        ]
        if volatile and topic.endswith("/tf_static"):
            text = f"{volatile[0].node_name} publishes {topic} as volatile, so a node that starts later"
            yield CheckResult(
                DiagnosticLevel.WARN, f"{text} misses it. Make it transient local.", info_command
            )
        if message_type == CAMERA_INFO and volatile and topic not in self.last_messages:
            text = f"No message arrived on {topic}. If it is sent only once, make it transient local."
            yield CheckResult(DiagnosticLevel.WARN, text, info_command)
        if message_type in (IMAGE, COMPRESSED_IMAGE):
            yield from self._check_image_topic(topic, len(publishers), info_command)

    def _check_image_topic(
        self, topic: str, publisher_count: int, info_command: str
    ) -> Iterator[CheckResult]:
        if publisher_count > 1:
            text = (
                f"{topic} has {publisher_count} publishers, whose images would mix. Give each its own topic."
            )
            yield CheckResult(DiagnosticLevel.ERROR, text, info_command)
        info_topic = f"{topic.rpartition('/')[0]}/camera_info"
        # image_transport advertises every transport, also those that cannot carry this image.
        if self._statistics.timings[topic] or topic.rpartition("/")[0] in self.last_messages:
            return
        if len(self._statistics.timings[info_topic]) > 1:
            yield build_large_message_result(
                f"No image arrived on {topic}, though {info_topic} is published."
            )
        else:
            text = f"{topic} has a publisher, but no image arrived. Check that its camera runs. If it does:"
            yield build_large_message_result(text)._replace(level=DiagnosticLevel.WARN)
