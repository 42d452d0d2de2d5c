"""Plays a bag's cameras to running nodes."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from nav_msgs.msg import OccupancyGrid
from rclpy.duration import Duration

from bev_fusion.outputs.messages import OCCUPANCY
from delta_perception.cameras import Rig
from delta_perception.errors import InputError
from delta_perception.geometry.transforms import get_stamp_ns
from delta_perception.ros.conversion import get_message_class
from delta_perception.ros.transport import qos
from delta_perception.ros.transport.participants import get_owner_name
from delta_perception.settings import BackboneSettings
from delta_perception.sync.assembler import AssembledSet, FrameSetAssembler
from delta_tools.bags import Bag, BagMessage
from delta_tools.ros.client import RosClient

TF_STATIC_TOPIC, TF_TOPIC = "/tf_static", "/tf"
# The first start may download the model, and the first frame may compile.
START_TIMEOUT_S = 600.0
RESPONSE_TIMEOUT_S = 120.0
DELIVERY_TIMEOUT = Duration(seconds=5)
POLL_PERIOD_S = 0.1
DISCOVERY_TIMEOUT_S = 2.0
IMAGE_QOS = qos.build_profile(8)


class BagPlayer:
    """Publishes the images, depth, camera_info and tf of a rig whose topics are in the bag."""

    def __init__(self, client: RosClient, bag: Bag, rig: Rig) -> None:
        self._client, self._bag = client, bag
        self._cameras_by_topic = {camera.image_topic: camera.name for camera in rig.cameras}
        self._depth_topics = {camera.depth_topic for camera in rig.cameras if camera.depth_topic}
        profiles = {
            TF_STATIC_TOPIC: qos.STATIC_TRANSFORMS,
            TF_TOPIC: qos.TRANSFORMS,
            **{camera.info_topic: qos.CAMERA_INFO for camera in rig.cameras},
            **dict.fromkeys([*self._depth_topics, *self._cameras_by_topic], IMAGE_QOS),
        }
        self._publishers = {
            topic: client.node.create_publisher(get_message_class(bag.topics[topic].type), topic, profile)
            for topic, profile in profiles.items()
            if topic in bag.topics
        }

    def play_bag_at_recorded_rate(self, rate: float = 1.0) -> Iterator[None]:
        """Publish at `rate` times the recorded speed, and yield after each image."""
        self._wait_for_nodes()
        time_offset_s = None
        with closing(self._bag.read_messages(self._publishers)) as messages:
            for message in messages:
                recorded_s = message.time_ns / 1e9 / rate
                time_offset_s = time_offset_s or time.monotonic() - recorded_s
                self._client.sleep(time_offset_s + recorded_s - time.monotonic())
                self._publish_message(message)
                if message.topic in self._cameras_by_topic:
                    yield
        self._wait_for_delivery(self._publishers)

    def play_bag_in_lock_step(self) -> Iterator[int]:
        """Yield each frame set's stamp once its grid has arrived, and only then publish the next set."""
        grid_stamps: list[int] = []
        subscription = self._client.node.create_subscription(
            OccupancyGrid, OCCUPANCY, lambda grid: grid_stamps.append(get_stamp_ns(grid)), qos.OUTPUT
        )
        self._wait_for_nodes()
        # A node that has received later stamps would need a second frame to confirm the clock jump.
        for name in filter(self._is_package_node, sorted(set.union(*self._find_active_nodes()))):
            self._client.reactivate_node(name)
        for frame_set in self._read_frame_sets():
            grid_stamps.clear()
            stamps = {
                stamp_ns
                for topic, (stamp_ns, _) in frame_set.frames.items()
                if topic in self._cameras_by_topic
            }
            for _, message in frame_set.frames.values():
                self._publish_message(message)
            if not stamps:  # depth at a higher rate than the colour images
                continue
            self._client.wait_until(
                lambda: stamps.intersection(grid_stamps) or not self._count_grid_publishers(),  # noqa: B023
                RESPONSE_TIMEOUT_S,
            )
            if not (matched_stamps := stamps.intersection(grid_stamps)):
                raise InputError(
                    f"No grid arrived on {subscription.topic_name} for the images stamped "
                    f"{frame_set.stamp_ns}. See the nodes' output and /diagnostics for the cause."
                )
            yield max(matched_stamps)

    def _read_frame_sets(self) -> Iterator[AssembledSet[str, tuple[int, BagMessage]]]:
        """Yield the images grouped as in replay. Publish all other messages as they are read."""
        streams = [*self._depth_topics, *self._cameras_by_topic]
        assembler: FrameSetAssembler[str, Any] = FrameSetAssembler(streams, BackboneSettings.max_wait_s)
        with closing(self._bag.read_messages(self._publishers)) as messages:
            for message in messages:
                if message.topic in streams:
                    stamp_ns = get_stamp_ns(message.parse_message())
                    yield from assembler.add_frame(
                        message.topic, stamp_ns, (stamp_ns, message), message.time_ns
                    )
                else:
                    self._publish_message(message)
        yield from assembler.flush()

    def _wait_for_nodes(self) -> None:
        """Wait for active nodes, then publish the first message of each calibration topic."""
        if not self._client.wait_until(lambda: all(self._find_active_nodes()), START_TIMEOUT_S):
            raise InputError(
                f"No active node subscribes to {', '.join(self._cameras_by_topic)} and publishes "
                f"{self._client.node.resolve_topic_name(OCCUPANCY)}. Start the nodes with these image "
                "topics, in this namespace and with the same ROS_DOMAIN_ID."
            )
        # Subscriptions are discovered incrementally. The nodes need not subscribe to every topic.
        publishers = self._publishers.values()
        self._client.wait_until(
            lambda: all(publisher.get_subscription_count() for publisher in publishers), DISCOVERY_TIMEOUT_S
        )
        # A bag may begin with an image, and a node drops images that arrive before their calibration.
        calibration_topics = [
            topic for topic in self._publishers if topic not in {*self._cameras_by_topic, *self._depth_topics}
        ]
        for topic in calibration_topics:
            with closing(self._bag.read_messages([topic])) as messages:
                if first_message := next(messages, None):
                    self._publish_message(first_message)
        self._wait_for_delivery(calibration_topics)

    def _find_active_nodes(self) -> list[set[str]]:
        """Return the active nodes that subscribe to the images, and those that publish the grid."""
        self._client.sleep(POLL_PERIOD_S)
        node = self._client.node
        subscribers = [
            endpoint
            for topic in self._cameras_by_topic
            if self._publishers[topic].get_subscription_count()
            for endpoint in node.get_subscriptions_info_by_topic(topic)
        ]
        return [
            set(filter(self._client.is_active, _get_node_names(endpoints)))
            for endpoints in (subscribers, node.get_publishers_info_by_topic(OCCUPANCY))
        ]

    def _is_package_node(self, full_name: str) -> bool:
        """Return whether the node publishes one of this package's types. Its name may be remapped."""
        namespace, _, name = full_name.rpartition("/")
        topics = self._client.node.get_publisher_names_and_types_by_node(name, namespace or "/")
        return any(
            type_name.startswith("delta_perception/") for _, type_names in topics for type_name in type_names
        )

    def _count_grid_publishers(self) -> int:
        node = self._client.node
        return int(node.count_publishers(node.resolve_topic_name(OCCUPANCY)))

    def _publish_message(self, message: BagMessage) -> None:
        self._publishers[message.topic].publish(bytes(message.data))

    def _wait_for_delivery(self, topics: Iterable[str]) -> None:
        for topic in topics:
            self._publishers[topic].wait_for_all_acked(DELIVERY_TIMEOUT)


def _get_node_names(endpoints: list[Any]) -> set[str]:
    """Return the full node names of `endpoints`, except those that are not discovered yet."""
    discovered = (endpoint for endpoint in endpoints if endpoint.node_namespace.startswith("/"))
    return {
        f"{endpoint.node_namespace.rstrip('/')}/{get_owner_name(endpoint.node_name)}"
        for endpoint in discovered
    }
