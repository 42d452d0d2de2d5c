"""Invalid input terminates a real node process with one message that names the cause and the fix."""

import pytest

pytest.importorskip("rclpy")

from std_msgs.msg import String

from bev_fusion.ros.fusion_node import FUSION_NODE
from delta_perception.ros.backbone_node import BACKBONE_NODE
from delta_tools.ros.perception_node import PERCEPTION_NODE
from test.support import graph

FRONT = {"image_topics": ["/front/image_raw"]}


def wait_for_error_message(node):
    assert node.process.wait(graph.TIMEOUT_S) == 1
    assert "Traceback" not in node.read_output()
    return node.read_output().splitlines()[-1]


@pytest.mark.parametrize(
    ("program", "parameters", "message"),
    [
        (FUSION_NODE, {"min_scor": 0.7}, "Unknown parameter 'min_scor'. Did you mean 'min_score'?"),
        (FUSION_NODE, {"area": [5, -5, 0, 1]}, "each minimum below its maximum"),
        (FUSION_NODE, {"area": [-5, 2.5, 0, 1]}, "requires numbers of one type"),
        (PERCEPTION_NODE, {"dense": "maybe"}, "dense takes bool values"),
        (BACKBONE_NODE, {"image_reliability": "besteffort"}, "Did you mean 'best_effort'?"),
        (BACKBONE_NODE, FRONT | {"depth_topics": ["/a", "/b"]}, "2 depth_topics for 1 image_topics"),
        (FUSION_NODE, {"device": "cuda:99"}, "cuda:99"),
        (BACKBONE_NODE, {}, "Set the parameter image_topics"),
        (BACKBONE_NODE, {"rig": "missing.yaml"}, "missing.yaml cannot be read"),
        (BACKBONE_NODE, {"image_topics": ["/front camera/image"]}, "is not a topic name"),
        (BACKBONE_NODE, FRONT | {"model": "/missing"}, "Give a model file, a directory"),
    ],
)
def test_an_invalid_parameter_is_named_in_the_error(start_node, program, parameters, message):
    assert message in wait_for_error_message(start_node(program, **parameters))


@pytest.mark.parametrize(
    ("camera", "has_extrinsics", "message"),
    [
        ({"calibrated": False}, True, "no calibration has arrived on /front/camera_info"),
        ({}, False, "front_optical"),
        ({"encoding": "rgb9"}, True, "rgb9"),
    ],
)
def test_a_misconfigured_camera_is_named_in_the_error(
    client, start_node, running_nodes, model_parameters, camera, has_extrinsics, message
):
    front = graph.SimulatedCamera(client, "front", **camera)
    extrinsics_publisher = (
        graph.publish_extrinsics(client, front=graph.FORWARD_ROTATION) if has_extrinsics else None
    )
    node = start_node(
        BACKBONE_NODE, **FRONT, **model_parameters, device="cpu", calibration_timeout_s=1, warm_up_wait_s=0
    )
    # The first image starts calibration_timeout_s, so the valid inputs are delivered before it.
    if extrinsics_publisher:
        graph.wait_for_delivery(client, extrinsics_publisher)
    if camera.get("calibrated", True):
        graph.wait_until(client, front.info_publisher.get_subscription_count)
        front.publish_camera_info()
        graph.wait_for_delivery(client, front.info_publisher)
    running_nodes.clear()
    graph.publish_frames_until(client, [front], node.process.poll)
    assert "Camera front" in wait_for_error_message(node)
    assert message in wait_for_error_message(node)


def test_a_non_image_topic_is_named_in_the_error(client, start_node, model_parameters):
    client.node.create_publisher(String, "/front/image_raw", 1)
    assert "carries std_msgs/msg/String" in wait_for_error_message(
        start_node(BACKBONE_NODE, **FRONT, **model_parameters, device="cpu")
    )
