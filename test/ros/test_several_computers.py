"""Two backbones, each in a network namespace with private shared memory, publish to a fusion in a third.

The test runs this file in a network namespace that is connected to nothing else, so its multicast stays
there.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy")

from bev_fusion.outputs.messages import OCCUPANCY
from bev_fusion.ros.fusion_node import FUSION_NODE
from delta_perception.ros.backbone_node import BACKBONE_NODE
from delta_tools.ros.client import open_ros_client
from delta_tools.ros.perception_node import PERCEPTION_NODE
from delta_tools.ros.processes import NodeProcess
from test.support import graph, rooms
from test.support.lift_splat_models import write_tiny_lift_splat

PRIVATE_SHM_PREFIX = ["sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
CAPABILITY_PROBE = (
    "mount -t tmpfs tmpfs /dev/shm && ip link add name wire type veth && ip link add name hub type bridge"
)


def test_two_remote_backbones_produce_the_same_grid_as_one_node(tmp_path):
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-nm", "sh", "-c", CAPABILITY_PROBE], check=False).returncode
    ):
        pytest.skip("needs root, unshare and iproute2, for network namespaces")
    model = write_tiny_lift_splat(tmp_path / "model.safetensors")
    command = ["unshare", "-nm", *PRIVATE_SHM_PREFIX, sys.executable, "-m", __name__, model, tmp_path]
    subprocess.run(command, env=os.environ | {"ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET"}, check=True)
    distributed_cells, single_node_cells = np.load(tmp_path / "grids.npy")
    assert set(np.unique(single_node_cells)) == {-1, 0, 100}
    assert all((half == 100).any() for half in np.hsplit(single_node_cells, 2))
    assert np.array_equal(distributed_cells, single_node_cells)


def run_ip_commands(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def create_host(host_index):
    """Create a network namespace, and return the command prefix that runs a program in it."""
    name = f"computer{host_index}"
    run_ip_commands(
        f"netns add {name}", f"link add name wire{host_index} type veth peer name eth netns {name}"
    )
    run_ip_commands(f"link set wire{host_index} master hub up")
    for command in ("link set lo up", f"addr add 10.0.0.{host_index}/24 dev eth", "link set eth up"):
        subprocess.run(["ip", "-n", name, *command.split()], check=True)
    return ["ip", "netns", "exec", name, *PRIVATE_SHM_PREFIX]


def collect_final_grids(model, log_directory):
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)  # where ip keeps its namespaces
    run_ip_commands(
        "link set lo up", "link add name hub type bridge mcast_snooping 0", "addr add 10.0.0.1/24 dev hub"
    )
    run_ip_commands("link set hub up")
    host_prefixes, nodes = [create_host(2), create_host(3)], []
    while b"state UP" not in subprocess.check_output(["ip", "link", "show", "hub"]):
        time.sleep(0.1)  # DDS uses only the interfaces that are up when it starts
    with (
        open_ros_client("test", check=lambda: [node.raise_if_exited() for node in nodes]) as client,
        ExitStack() as stack,
    ):
        front = graph.SimulatedCamera(
            client, "front", depth=graph.render_front_depth(rooms.make_box(3, 1, 0.4, 0.5))
        )
        rear = graph.SimulatedCamera(client, "rear", compressed=True)
        graph.publish_extrinsics(client, front=graph.FORWARD_ROTATION, rear=graph.BACKWARD_ROTATION)
        grid_lists = [graph.collect_outputs(client, namespace)[OCCUPANCY] for namespace in ("/two", "/one")]

        def start_node(program, cameras, *arguments, prefix=()):
            topics = {
                "image_topics": [camera.topic for camera in cameras],
                "depth_topics": [camera.depth_topic for camera in cameras],
            }
            parameters = program.filter_parameters(
                {"model": model, "device": "cpu", "frozen_after_s": 0, **topics}
            )
            log = log_directory / f"{len(nodes)}.log"
            nodes.append(
                stack.enter_context(NodeProcess(program, parameters, log, *arguments, prefix=prefix))
            )

        for camera, prefix in zip((front, rear), host_prefixes, strict=True):
            start_node(
                BACKBONE_NODE, [camera], "-r", "__ns:=/two", "-r", f"__node:={camera.frame_id}", prefix=prefix
            )
        start_node(FUSION_NODE, [], "-r", "__ns:=/two")
        start_node(PERCEPTION_NODE, [front, rear], "-r", "__ns:=/one")
        diagnostics = graph.collect_diagnostics(client)

        def has_both_cameras_active():
            statuses = (
                diagnostics.get(f"{node}: fusion") for node in ("two/fusion_node", "one/perception_node")
            )
            return all(status and status.values[0].value == "front, rear" for status in statuses)

        graph.publish_frames_until(client, [front, rear], has_both_cameras_active)
        front.fixed_image, rear.fixed_image = front.generate_noise(), rear.generate_noise()
        for grids in grid_lists:
            grids.clear()

        def select_complete_grids(grids):
            """Return the cells of the grids in which both cameras are active. Load can delay either."""
            all_cells = map(graph.get_cells, grids)
            return [cells for cells in all_cells if all((half == 100).any() for half in np.hsplit(cells, 2))]

        graph.publish_frames_until(
            client, [front, rear], lambda: all(len(select_complete_grids(grids)) > 15 for grids in grid_lists)
        )
        return [select_complete_grids(grids)[-1] for grids in grid_lists]


if __name__ == "__main__":
    np.save(Path(sys.argv[2], "grids.npy"), collect_final_grids(sys.argv[1], Path(sys.argv[2])))
