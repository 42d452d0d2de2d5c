import subprocess
import sys

import pytest

pytest.importorskip("rclpy")

from rclpy.lifecycle import LifecycleNode
from sensor_msgs.msg import CompressedImage

from bev_fusion.ros.fusion_node import FUSION_NODE
from delta_perception.geometry.transforms import get_stamp_ns
from delta_perception.ros.backbone_node import BACKBONE_NODE
from delta_perception.ros.transport import qos
from delta_tools.ros.perception_node import PERCEPTION_NODE
from delta_tools.ros.processes import get_lock_step_parameter_file
from test.support import graph
from test.support.recordings import make_recording

TOPIC = "/view001/image_raw/compressed"


def test_play_waits_for_the_nodes_and_keeps_the_recorded_rate(
    client, start_node, model_parameters, data_directory, tmp_path
):
    clip = make_recording(data_directory, "plaza", tmp_path / "bag", count=6)  # half a second
    publish_times_s = {}
    subscription = client.node.create_subscription(
        CompressedImage,
        TOPIC,
        lambda image, info: publish_times_s.update({get_stamp_ns(image): info["source_timestamp"] / 1e9}),
        qos.build_profile(len(clip.stamps_ns)),
    )
    grids = graph.collect_outputs(client)["bev/occupancy"]
    command = [sys.executable, "-m", "delta_tools", "play", clip.bag, "--no-lock-step", "--rate", "0.25"]
    player = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        # The player waits only for the node, so this subscription must be matched before the node starts.
        graph.wait_until(client, subscription.get_publisher_count)
        start_node(PERCEPTION_NODE, image_topics=[TOPIC], device="cpu", warm_up_wait_s=0, **model_parameters)
        graph.wait_until(
            client, lambda: player.poll() is not None and clip.stamps_ns[-1] in graph.get_stamps(grids)
        )
    finally:
        player.kill()
    assert (player.communicate()[0], player.returncode) == ("Played 6 images.\n", 0)
    graph.wait_until(client, lambda: clip.stamps_ns[-1] in publish_times_s)
    assert list(publish_times_s) == clip.stamps_ns
    # The expected span is 2 s, less the delay of the first image.
    assert max(publish_times_s.values()) - min(publish_times_s.values()) > 1


def test_lock_step_is_repeatable_and_does_not_deactivate_other_lifecycle_nodes(
    client, start_node, model_parameters, data_directory, tmp_path
):
    # Long enough that the repetition is detected as a clock jump.
    clip = make_recording(data_directory, "plaza", tmp_path / "bag", count=3, step=15)
    deactivated = []

    class Recorder(LifecycleNode):
        def on_deactivate(self, state):
            deactivated.append(state)
            return super().on_deactivate(state)

    recorder = Recorder("recorder", context=client.node.context)
    recorder.create_subscription(CompressedImage, TOPIC, lambda image: None, qos.OUTPUT)
    recorder.trigger_configure()
    recorder.trigger_activate()
    client.node.executor.add_node(recorder)
    parameters = {"image_topics": [TOPIC], "device": "cpu", **model_parameters}
    for program in (BACKBONE_NODE, FUSION_NODE):
        start_node(
            program,
            "--params-file",
            str(get_lock_step_parameter_file()),
            **program.filter_parameters(parameters),
        )
    graph.wait_until(client, lambda: graph.get_state_label(client, "/backbone_node") == "active")
    for _ in range(2):
        player = subprocess.Popen([sys.executable, "-m", "delta_tools", "play", clip.bag])
        try:
            graph.wait_until(client, lambda: player.poll() is not None)  # noqa: B023
        finally:
            player.kill()
        assert player.returncode == 0
    recorder.destroy_node()
    assert not deactivated
