"""Users record these messages and other programs read them, so their definitions must never change."""

import pytest

pytest.importorskip("rclpy")

from rclpy.serialization import deserialize_message, serialize_message

from bev_fusion.outputs.messages import OUTPUTS
from delta_perception.interfaces import build_bag_message, load_typestore
from delta_perception.ros.conversion import build_ros_message, get_message_class
from test.ros.test_output_messages import build_output_fields
from test.support import graph

TYPE_HASHES = {
    "tf2_msgs/msg/TFMessage": "e369d0f05a23ae52508854b66f6aa0437f3449d652e8cbf22d5abe85d020f087",
    "vision_msgs/msg/Detection3DArray": "793f5eab9595ac1c0da07873cc859db42eae51f0ee76056db8562515d830e018",
    "delta_perception/msg/Features": "e0ae5134885ffcb674cef1a29a0eb657f07347d9d3a8b1c4be4c9806312dab09",
    "delta_perception/msg/DetectionGrid": "b2f352a52d5fd68dcd039ffc862f2ad07ea095d1692d74101fdff22c20884a2a",
}


@pytest.mark.parametrize("name", TYPE_HASHES)
def test_publishers_and_bags_have_the_published_type_hash(client, name):
    client.node.create_publisher(get_message_class(name), "sample", 1)
    graph.wait_until(client, lambda: client.node.get_publishers_info_by_topic("sample"))
    (publisher,) = client.node.get_publishers_info_by_topic("sample")
    assert (
        str(publisher.topic_type_hash) == load_typestore().hash_rihs01(name) == f"RIHS01_{TYPE_HASHES[name]}"
    )


@pytest.mark.parametrize("topic", OUTPUTS)
def test_bag_messages_equal_published_messages(topic):
    name, fields = OUTPUTS[topic].message_type, build_output_fields(topic)
    bag_bytes = bytes(load_typestore().serialize_cdr(build_bag_message(name, fields), name))
    published_bytes = serialize_message(build_ros_message(get_message_class(name), fields))
    bag_message, published_message = (
        deserialize_message(data, get_message_class(name)) for data in (bag_bytes, published_bytes)
    )
    assert repr(bag_message) == repr(published_message)  # a scan's NaN does not equal itself
