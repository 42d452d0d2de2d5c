import shutil
from contextlib import ExitStack

import pytest

pytest.importorskip("rclpy")

from bev_fusion.outputs.messages import DETECTIONS
from delta_perception.ros.transport import participants
from delta_perception.ros.transport.participants import CONSECUTIVE_TOPIC_COUNT, get_owner_name
from delta_tools.ros.perception_node import PERCEPTION_NODE
from test.support import graph

NODE = "/robot/perception_node"


def test_low_shared_memory_creates_no_additional_participant(client, monkeypatch):
    monkeypatch.setattr(participants, "MIN_FREE_BYTES", 1 << 60)
    with ExitStack() as resources:
        pool = participants.ReceiverPool(client.node, resources)
        assert {pool.assign_receiver() for _ in range(20)} == {client.node}


@pytest.mark.skipif(
    shutil.disk_usage(participants.SHARED_MEMORY_DIRECTORY).free < 2 * participants.MIN_FREE_BYTES,
    reason="needs more /dev/shm",
)
def test_topics_on_an_additional_participant_follow_remappings_and_the_lifecycle(
    client, start_node, model_parameters
):
    names = [f"c{index}" for index in range(CONSECUTIVE_TOPIC_COUNT + 2)]
    cameras = [graph.SimulatedCamera(client, f"robot/{name}") for name in names[:-1]]
    cameras.append(graph.SimulatedCamera(client, "elsewhere", reliable=False))
    graph.publish_extrinsics(
        client, **{camera.frame_id.removesuffix("_optical"): graph.FORWARD_ROTATION for camera in cameras}
    )
    diagnostics = graph.collect_diagnostics(client)
    detections = graph.collect_outputs(client, "/robot")[DETECTIONS]
    remappings = [f"{names[-1]}/{topic}:=/elsewhere/{topic}" for topic in ("image_raw", "camera_info")]
    node = start_node(
        PERCEPTION_NODE,
        *(token for rule in ("__ns:=/robot", *remappings) for token in ("-r", rule)),
        image_topics=[f"{name}/image_raw" for name in names],
        warm_up_wait_s=0,
        device="cpu",
        **model_parameters,
    )

    def has_all_cameras_active():
        status = diagnostics.get(f"{NODE[1:]}: fusion")
        return detections and status and ", ".join(names) in [pair.value for pair in status.values]

    def get_subscriber_names(camera):
        return [endpoint.node_name for endpoint in client.node.get_subscriptions_info_by_topic(camera.topic)]

    graph.publish_frames_until(client, cameras, has_all_cameras_active)
    graph.wait_until(
        client, lambda: len(get_subscriber_names(cameras[0])) == len(get_subscriber_names(cameras[-1])) == 1
    )
    [first], [last] = get_subscriber_names(cameras[0]), get_subscriber_names(cameras[-1])
    assert first == get_owner_name(first) == get_owner_name(last) != last

    for transition in ("deactivate", "cleanup"):
        graph.change_state(client, NODE, transition)
    graph.wait_until(
        client, lambda: last not in client.node.get_node_names() and not get_subscriber_names(cameras[-1])
    )
    diagnostics.clear()
    for transition in ("configure", "activate"):
        graph.change_state(client, NODE, transition)
    graph.publish_frames_until(client, cameras, has_all_cameras_active)
    assert node.stop() == 0
