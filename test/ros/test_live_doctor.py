"""The doctor on a live graph."""

import time
from types import SimpleNamespace
from unittest.mock import patch

import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import Image

from delta_perception.cameras import load_rig
from delta_perception.ros.transport import qos
from delta_perception.ros.transport.wait_set_executor import WaitSetExecutor
from delta_tools.ros import graph_recorder
from test.delta_tools.doctor.test_bags import run_doctor_command
from test.support import graph

PERIOD_NS = 100_000_000
PROCESS_DURATION_S = 0.02
BUILT_IN_TOPICS = ("/rosout", "/parameter_events")


def run_live_doctor(client, output_directory, publish_frame):
    """Run the doctor on a simulated clock, which advances by PERIOD_NS with each call of `publish_frame`.

    The clock is paused until the doctor has subscribed to every topic.
    """
    publishers = [
        publisher for publisher in client.node.publishers if publisher.topic_name not in BUILT_IN_TOPICS
    ]
    start_ns, frame_count, process_events = time.time_ns(), 0, WaitSetExecutor.process_events
    clock = SimpleNamespace(
        monotonic=lambda: frame_count * PERIOD_NS / 1e9, time_ns=lambda: start_ns + frame_count * PERIOD_NS
    )

    def publish_frames_and_spin(executor, _):
        nonlocal frame_count
        if all(publisher.get_subscription_count() for publisher in publishers):
            publish_frame(frame_count, clock.time_ns())
            frame_count += 1
        process_events(executor, PROCESS_DURATION_S)

    with (
        patch.object(graph_recorder, "time", clock),
        patch.object(WaitSetExecutor, process_events.__name__, publish_frames_and_spin),
    ):
        return run_doctor_command("--out", output_directory, "--seconds", "2")[:2]


def test_a_healthy_graph_yields_its_rig_and_the_launch_command(client, tmp_path):
    front = graph.SimulatedCamera(client, "front", reliable=False, depth=graph.render_front_depth())
    sources = graph.OdometryPublisher(client), front, graph.SimulatedCamera(client, "rear", compressed=True)
    graph.publish_extrinsics(client, front=graph.FORWARD_ROTATION, rear=graph.BACKWARD_ROTATION)
    exit_code, report = run_live_doctor(
        client, tmp_path, lambda _, stamp_ns: [source.publish_sample(stamp_ns) for source in sources]
    )
    assert exit_code == 0, report
    assert "There is odometry" in report
    assert f"perception.launch.py rviz:=true rig:={tmp_path}/rig.yaml" in report
    front_camera, rear_camera = load_rig(tmp_path / "rig.yaml").cameras
    assert (front_camera.depth_topic, front_camera.intrinsics, rear_camera.image_topic) == (
        front.depth_topic,
        graph.INTRINSICS,
        sources[-1].topic,
    )


def test_lost_large_images_and_mismatched_qos_are_reported(client, tmp_path):
    large = graph.SimulatedCamera(client, "large", reliable=False)
    silent = graph.SimulatedCamera(client, "silent")
    large.fixed_image = large.generate_noise(600, 400)
    client.node.create_subscription(Image, large.topic, len, qos.IMAGES, raw=True)
    graph.publish_extrinsics(client, large=graph.FORWARD_ROTATION)

    def publish_frame(frame_index, stamp_ns):
        for camera in (large, silent):
            camera.publish_camera_info(stamp_ns=stamp_ns)
        if frame_index % 3 == 0:
            large.publish_sample(stamp_ns)

    exit_code, report = run_live_doctor(client, tmp_path, publish_frame)
    fragments = (
        "Each is 0.7 MB",
        "export FASTRTPS_DEFAULT",
        "No image arrived on /silent/image_raw",
        "QoS does not match",
    )
    assert (exit_code, [fragment for fragment in fragments if fragment not in report]) == (1, []), report


def test_an_empty_graph_is_an_error(tmp_path):
    exit_code, report, _ = run_doctor_command("--out", tmp_path, "--seconds", "1")
    assert (exit_code, "Nothing publishes images" in report) == (1, True)
