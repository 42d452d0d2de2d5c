import gc

import numpy as np
import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import CompressedImage, Image

from delta_perception.interfaces import build_bag_message, build_header_fields
from delta_perception.ros.conversion import build_ros_message, get_type_name
from delta_perception.ros.transport import qos
from delta_perception.ros.transport.subscription import MatchingSubscription
from test.support import graph

HEADER = {"header": build_header_fields(7 * 10**9 + 8, "kamera_ä")}
LAYOUT = {"height": 300, "width": 200, "encoding": "mono16", "is_bigendian": 1, "step": 408}
DATA = np.random.default_rng(0).integers(0, 256, 300 * 408, np.uint8)


@pytest.mark.parametrize(
    ("message_type", "fields"),
    [(Image, LAYOUT | {"data": DATA}), (CompressedImage, {"format": "jpeg", "data": DATA}), (Image, {})],
)
def test_a_taken_image_equals_the_published_one_and_its_pixels_outlive_the_message(
    client, message_type, fields
):
    publisher, received = client.node.create_publisher(message_type, "image", qos.IMAGES), []
    subscription = MatchingSubscription(client.node, "image", [message_type], received.append, qos.IMAGES)
    assert subscription.take_message() is None
    graph.wait_until(client, publisher.get_subscription_count)
    publisher.publish(build_ros_message(message_type, HEADER | fields))
    graph.wait_until(client, lambda: subscription.dispatch_pending_messages() or received)
    assert repr(received[0]) == repr(build_bag_message(get_type_name(message_type), HEADER | fields))

    pixels = np.frombuffer(received.pop().data, np.uint8)
    gc.collect()
    publisher.publish(build_ros_message(message_type, {"data": np.zeros_like(DATA)}))
    graph.wait_until(client, lambda: subscription.dispatch_pending_messages() or received)
    assert np.array_equal(pixels, fields.get("data", []))


@pytest.mark.parametrize(("reliable", "expected"), [(None, "RELIABLE"), (False, "BEST_EFFORT")])
def test_a_subscription_matches_its_publisher_reliability_unless_overridden(client, reliable, expected):
    client.node.create_publisher(Image, "image", qos.IMAGES)
    MatchingSubscription(client.node, "image", [Image], print, qos.IMAGES, reliable=reliable)
    (subscriber,) = client.node.get_subscriptions_info_by_topic("image")
    assert subscriber.qos_profile.reliability.name == expected
