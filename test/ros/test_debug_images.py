from unittest.mock import Mock

import pytest

pytest.importorskip("rclpy")

from delta_perception.ros.debug_images import DebugImagePublisher
from test.support.scenes import make_features, make_rectified_camera


def test_no_image_is_copied_from_the_device_without_a_subscriber(client):
    node, stage = Mock(), Mock()
    node.add_publisher = lambda message_type, topic: client.node.create_publisher(message_type, topic, 1)
    DebugImagePublisher(node, ["front"]).publish(stage, [make_features(make_rectified_camera("front"), [])])
    assert stage.mock_calls == []
