"""The released executables' parameters, topics and diagnostics, read from running nodes."""

import random
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest

from test.released.parameters import NODE_PARAMETERS
from test.released.support import (
    MODEL_PATH,
    REPOSITORY_ROOT,
    TIMEOUT_S,
    assert_contains,
    build_command,
)

rclpy = pytest.importorskip("rclpy")

FEATURES_TOPICS = {"features": "delta_perception/msg/Features"}
CAMERA_TOPICS = {
    "east/image_raw": "sensor_msgs/msg/Image",
    "east/camera_info": "sensor_msgs/msg/CameraInfo",
    "/tf": "tf2_msgs/msg/TFMessage",
    "/tf_static": "tf2_msgs/msg/TFMessage",
}
BACKBONE_TOPICS = {
    "/diagnostics": "diagnostic_msgs/msg/DiagnosticArray",
    "debug/changes": "sensor_msgs/msg/Image",
    "debug/east/levelled": "sensor_msgs/msg/Image",
    "debug/east/changed": "sensor_msgs/msg/Image",
}
FUSION_TOPICS = {
    "/diagnostics": "diagnostic_msgs/msg/DiagnosticArray",
    "bev/occupancy": "nav_msgs/msg/OccupancyGrid",
    "bev/obstacles": "sensor_msgs/msg/PointCloud2",
    "bev/scan": "sensor_msgs/msg/LaserScan",
    "bev/detection_map": "nav_msgs/msg/OccupancyGrid",
    "bev/detection_grid": "delta_perception/msg/DetectionGrid",
    "bev/detections": "vision_msgs/msg/Detection3DArray",
    "bev/markers": "visualization_msgs/msg/MarkerArray",
    "bev/voxels": "sensor_msgs/msg/PointCloud2",
    "debug/cameras": "visualization_msgs/msg/MarkerArray",
}
# Subscriptions and publishers.
NODE_TOPICS = {
    "backbone_node": (CAMERA_TOPICS, BACKBONE_TOPICS | FEATURES_TOPICS),
    "fusion_node": (FEATURES_TOPICS, FUSION_TOPICS),
    "perception_node": (CAMERA_TOPICS, BACKBONE_TOPICS | FUSION_TOPICS),
}
DIAGNOSTIC_KEYS = {
    "backbone_node: east": "rate_hz images dropped",
    "backbone_node: backbone": "frame_sets frame_sets_dropped frame_set_ms work_share threshold_scale device",
    "fusion_node: features": "messages_lost frame_sets_dropped",
    "fusion_node: fusion": "cameras rate_hz grids grid_ms",
}
NAMESPACE = "released"
# test_python_api.py checks the defaults of these two.
OVERRIDDEN_PARAMETERS = {"model", "rig"}


def find_unused_domain():
    """Return a domain ID whose first participant's port is unbound. Other tests use the IDs from 20 up."""
    for domain_id in random.sample(range(1, 20), 19):
        with socket.socket(type=socket.SOCK_DGRAM) as udp_socket, suppress(OSError):
            udp_socket.bind(("127.0.0.1", 7410 + 250 * domain_id))
            return domain_id
    pytest.fail("ROS domains 1 to 19 are all in use.")


def wait_until(executor, condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {TIMEOUT_S} s."
        executor.spin_once(timeout_sec=0.05)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """A node with an executor, in a private ROS domain."""
    from rclpy.executors import SingleThreadedExecutor

    environment = {
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
        "ROS_DOMAIN_ID": str(find_unused_domain()),
        "ROS_STATIC_PEERS": "",
        "ROS_DISCOVERY_SERVER": "",
        "ROS_HOME": str(tmp_path_factory.mktemp("ros")),
        # Fast DDS reads a profile once per process, so this one also applies to later tests.
        "FASTRTPS_DEFAULT_PROFILES_FILE": str(REPOSITORY_ROOT / "config/fastdds_large_messages.xml"),
        "FASTDDS_DEFAULT_PROFILES_FILE": str(REPOSITORY_ROOT / "config/fastdds3_large_messages.xml"),
    }
    with pytest.MonkeyPatch.context() as monkeypatch, ExitStack() as stack:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        context = rclpy.Context()
        context.init(args=[])
        stack.callback(context.shutdown)
        node = rclpy.create_node("client", namespace=NAMESPACE, context=context)
        stack.callback(node.destroy_node)
        executor = SingleThreadedExecutor(context=context)
        stack.callback(executor.shutdown)
        executor.add_node(node)
        yield node


@pytest.fixture(scope="module", autouse=True)
def diagnostics(client, tmp_path_factory):
    """Start the three nodes, wait until they are active, and yield their diagnostic keys by status name."""
    from diagnostic_msgs.msg import DiagnosticArray
    from sensor_msgs.msg import Image

    keys_by_status = {}

    def record_keys(message):
        for status in message.status:
            keys_by_status[status.name.removeprefix(f"{NAMESPACE}/")] = [pair.key for pair in status.values]

    def are_nodes_active():
        assert all(process.poll() is None for process in processes), "A node exited; see its output."
        return {name.partition(":")[0] for name in keys_by_status} >= NODE_PARAMETERS.keys()

    client.create_subscription(DiagnosticArray, "/diagnostics", record_keys, 10)
    client.create_publisher(Image, "east/image_raw", 1)
    rig_path = tmp_path_factory.mktemp("rig") / "rig.yaml"
    rig_path.write_text("cameras: [{name: east}]")
    arguments = ["--ros-args", "-r", f"__ns:=/{NAMESPACE}", "-p", f"model:={MODEL_PATH}"]
    processes = []
    with ExitStack() as stack:
        for executable in NODE_PARAMETERS:
            command = build_command(executable, *arguments, "-p", f"rig:={rig_path}")
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=REPOSITORY_ROOT)))
            stack.callback(processes[-1].terminate)
        wait_until(client.executor, are_nodes_active)
        yield keys_by_status


@pytest.mark.parametrize("node_name", NODE_PARAMETERS)
def test_node_has_released_parameters_and_defaults(client, node_name):
    from rcl_interfaces.srv import GetParameters
    from rclpy.parameter import parameter_value_to_python

    names = sorted(NODE_PARAMETERS[node_name].keys() - OVERRIDDEN_PARAMETERS)
    service = client.create_client(GetParameters, f"{node_name}/get_parameters")
    wait_until(client.executor, service.service_is_ready)
    future = service.call_async(GetParameters.Request(names=names))
    wait_until(client.executor, future.done)
    values = map(parameter_value_to_python, future.result().values)
    assert dict(zip(names, values, strict=True)) == {name: NODE_PARAMETERS[node_name][name] for name in names}


@pytest.mark.parametrize("node_name", NODE_TOPICS)
def test_node_has_released_topics(client, node_name):
    def find_missing_topics():
        queries = client.get_subscriber_names_and_types_by_node, client.get_publisher_names_and_types_by_node
        return [
            topic
            for query, topics in zip(queries, NODE_TOPICS[node_name], strict=True)
            for topic, message_type in topics.items()
            if message_type
            not in dict(query(node_name, f"/{NAMESPACE}")).get(client.resolve_topic_name(topic), ())
        ]

    with suppress(AssertionError):  # the next assertion names the topics
        wait_until(client.executor, lambda: not find_missing_topics())
    assert find_missing_topics() == []


@pytest.mark.parametrize("status_name", DIAGNOSTIC_KEYS)
def test_diagnostic_status_has_released_keys(diagnostics, status_name):
    assert_contains(diagnostics[status_name], DIAGNOSTIC_KEYS[status_name])
