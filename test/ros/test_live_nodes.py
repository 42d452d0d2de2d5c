"""Real node processes on simulated cameras."""

import math
import signal
import time

import cv2
import numpy as np
import pytest

pytest.importorskip("rclpy")


from bev_fusion.outputs.messages import DETECTIONS, OCCUPANCY
from delta_perception.ros.backbone_node import BACKBONE_NODE
from delta_perception.ros.transport import qos
from delta_tools.ros.perception_node import PERCEPTION_NODE
from test.ros import faulty_node, interrupted_node
from test.support import graph, rooms
from test.support.graph import SimulatedCamera, get_stamps, is_unknown, publish_frames_until, wait_until


def stall_backbone(client, camera, node):
    """Block the worker of a `faulty_node` process. Return the stamp of the frame set that it holds."""
    node.process.send_signal(signal.SIGUSR2)
    publish_frames_until(client, [camera], lambda: faulty_node.get_stalled_stamp_ns(node))
    return faulty_node.get_stalled_stamp_ns(node)


def get_dropped_count(diagnostics):
    """Return the backbone's latest `frame_sets_dropped`, or None before its first report."""
    status = diagnostics.get("perception_node: backbone")
    return status and int({pair.key: pair.value for pair in status.values}["frame_sets_dropped"])


def test_newest_frames_supersede_older_ones_and_the_lifecycle_is_controlled_by_services(
    client, start_node, model_parameters
):
    camera = SimulatedCamera(client, "front")
    graph.publish_extrinsics(client, front=graph.FORWARD_ROTATION)
    outputs, diagnostics = graph.collect_outputs(client), graph.collect_diagnostics(client)
    grids, detections = outputs[OCCUPANCY], outputs[DETECTIONS]
    node = start_node(
        faulty_node.PROGRAM,
        image_topics=[camera.topic],
        autostart=False,
        device="cpu",
        warm_up_wait_s=0,
        **model_parameters,
    )

    def set_area(area):
        return graph.set_parameter(client, "/perception_node", "area", area)

    assert set_area([0, 8, -2, 2]).successful
    assert graph.get_state_label(client, "/perception_node") == "unconfigured"
    for transition in ("configure", "activate"):
        graph.change_state(client, "/perception_node", transition)
    publish_frames_until(client, [camera], lambda: detections and grids)
    assert (grids[0].info.width, grids[0].info.height) == (80, 40)
    assert "clean up" in set_area([0, 4, -2, 2]).reason

    stall_backbone(client, camera, node)
    burst = [time.time_ns() + 1_000_000 * index for index in range(200)]
    for stamp_ns in burst:
        camera.publish_sample(stamp_ns)
    graph.wait_for_delivery(client, camera.image_publisher)
    wait_until(client, lambda: get_dropped_count(diagnostics))
    node.process.send_signal(faulty_node.RESUME_SIGNAL)
    wait_until(client, lambda: get_stamps(detections[-1:]) == burst[-1:])
    # At most the worker's pending job, one image in the callback, and the subscription's queue remain.
    assert len(set(burst).intersection(get_stamps(detections))) <= 2 + qos.IMAGES.depth
    assert get_stamps(detections) == sorted(get_stamps(detections))

    graph.change_state(client, "/perception_node", "deactivate")
    wait_until(client, lambda: is_unknown(grids[-1]))
    graph.change_state(client, "/perception_node", "cleanup")
    assert set_area([0, 4, -2, 2]).successful
    for transition in ("configure", "activate"):
        graph.change_state(client, "/perception_node", transition)
    publish_frames_until(client, [camera], lambda: grids[-1].info.width == 40)


def test_sigint_during_configure_exits_cleanly(client, start_node, model_parameters):
    node = start_node(
        BACKBONE_NODE, image_topics=["/front/image_raw"], warm_up_wait_s=600, device="cpu", **model_parameters
    )
    wait_until(client, lambda: client.node.count_subscribers("/front/image_raw"))
    assert (node.stop(), node.read_output()) == (0, "")


@pytest.mark.parametrize("library", interrupted_node.LIBRARIES)
def test_sigint_exits_cleanly_however_a_library_handles_the_exception(start_node, monkeypatch, library):
    monkeypatch.setenv("LIBRARY", library)
    node = start_node(interrupted_node.PROGRAM)
    assert (node.process.wait(graph.TIMEOUT_S), node.read_output()) == (0, "cleaned up")


def test_a_rig_file_replaces_camera_info_and_tf_and_the_grid_can_be_fixed_in_odom(
    client, start_node, model_parameters, tmp_path
):
    camera = SimulatedCamera(
        client, "front", calibrated=False, depth=graph.render_front_depth(rooms.make_box(3, 1, 0.4, 0.5))
    )
    mask = np.full((graph.HEIGHT, graph.WIDTH), 255, np.uint8)
    mask[:, -60:] = 0
    cv2.imwrite(str(tmp_path / "body.png"), mask)
    rig = tmp_path / "rig.yaml"
    rig.write_text(
        "ground_frame: base_link\ncameras:\n"
        "  - {name: front, width: 192, height: 128, K: [150, 0, 96, 0, 150, 64, 0, 0, 1], mask: body.png,\n"
        f"     position: [0, 0, 1.5], roll_pitch_yaw_deg: [0, 30, 0], depth_topic: {camera.depth_topic}}}\n"
    )
    grids, diagnostics = (
        graph.collect_outputs(client)[OCCUPANCY],
        graph.collect_diagnostics(client),
    )
    start_node(
        PERCEPTION_NODE,
        rig=str(rig),
        ground_height_m=-0.5,
        grid_in_odom=True,
        warm_up_wait_s=0,
        device="cpu",
        **model_parameters,
    )
    publish_frames_until(
        client, [camera], lambda: any("no odometry" in status.message for status in diagnostics.values())
    )
    assert all(map(is_unknown, grids))

    odometry = graph.OdometryPublisher(client, x=10.0, y=20.0, z=0.5, yaw=math.pi / 2)
    publish_frames_until(
        client,
        [odometry, camera],
        lambda: grids and grids[-1].header.frame_id == "odom" and 0 in grids[-1].data,
    )
    grid = grids[-1]
    assert (grid.info.origin.position.z, grid.info.origin.orientation.w) == (0, 1)
    box, floor, masked = (graph.get_cell(grid, 10 - y, 20 + x) for x, y in ((3, 1), (2.2, 0.4), (2.5, -1.2)))
    assert (box, floor, masked) == (100, 0, -1)


def test_a_cuda_error_terminates_the_node_with_an_unknown_grid(
    client, start_node, running_nodes, model_parameters
):
    camera = SimulatedCamera(client, "front")
    graph.publish_extrinsics(client, front=graph.FORWARD_ROTATION)
    grids = graph.collect_outputs(client)[OCCUPANCY]
    node = start_node(
        faulty_node.PROGRAM, image_topics=[camera.topic], warm_up_wait_s=0, device="cpu", **model_parameters
    )
    publish_frames_until(client, [camera], lambda: grids and not is_unknown(grids[-1]))
    running_nodes.clear()
    node.process.send_signal(signal.SIGUSR1)
    publish_frames_until(client, [camera], node.process.poll)
    wait_until(client, lambda: is_unknown(grids[-1]))
    assert (node.process.returncode, "CUDA error" in node.read_output()) == (1, True)


def test_a_frame_set_that_stalled_is_not_published_after_the_unknown_grids(
    client, start_node, model_parameters
):
    camera = SimulatedCamera(client, "front")
    graph.publish_extrinsics(client, front=graph.FORWARD_ROTATION)
    grids = graph.collect_outputs(client)[OCCUPANCY]
    node = start_node(
        faulty_node.PROGRAM, image_topics=[camera.topic], warm_up_wait_s=0, device="cpu", **model_parameters
    )
    publish_frames_until(client, [camera], lambda: sum(not is_unknown(grid) for grid in grids) > 10)
    stalled_ns, diagnostics = stall_backbone(client, camera, node), graph.collect_diagnostics(client)
    publish_frames_until(client, [camera], lambda: get_dropped_count(diagnostics) is not None)
    dropped_count, newer_ns = get_dropped_count(diagnostics), time.time_ns()
    # A further dropped frame set implies that a newer one is pending.
    publish_frames_until(client, [camera], lambda: get_dropped_count(diagnostics) > dropped_count)
    wait_until(client, lambda: is_unknown(grids[-1]) and get_stamps(grids)[-1] > newer_ns)
    grids.clear()
    node.process.send_signal(faulty_node.RESUME_SIGNAL)
    wait_until(client, lambda: not all(map(is_unknown, grids)))
    assert min(get_stamps(grids)) > stalled_ns
