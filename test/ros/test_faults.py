"""Faults on two real node processes. The tests share them, and each starts from a healthy robot."""

import math
import signal
import time
from collections import deque
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import Image
from visualization_msgs.msg import Marker, MarkerArray

from bev_fusion.outputs.messages import (
    DETECTION_GRID,
    DETECTION_MAP,
    DETECTIONS,
    MARKERS,
    OBSTACLES,
    OCCUPANCY,
    SCAN,
)
from bev_fusion.ros.fusion_node import FUSION_NODE
from bev_fusion.settings import FusionSettings
from delta_perception.geometry.transforms import get_stamp_ns
from delta_perception.interfaces import load_typestore
from delta_perception.ros.backbone_node import BACKBONE_NODE
from delta_perception.ros.diagnostics import DiagnosticLevel
from delta_perception.ros.features_message import FEATURES_TYPE
from delta_perception.ros.transport.subscription import WARNING_PERIOD_S
from delta_tools.bags.geometry import parse_point_cloud
from test.ros.robot import BOX_POSITION, PERIOD_NS, SimulatedRobot, has_rear_obstacle, is_floor_free
from test.support import graph
from test.support.graph import is_unknown, wait_until

SETS_PER_SECOND = 10**9 // PERIOD_NS
MAX_AGE_SET_COUNT = math.ceil(FusionSettings.max_age_s * SETS_PER_SECOND)


@pytest.fixture(scope="module")
def running_robot(isolated_graph, tmp_path_factory, model_parameters):
    with SimulatedRobot(tmp_path_factory.mktemp("robot"), **model_parameters) as robot:
        yield robot
        for node in robot.nodes.values():
            node.process.send_signal(signal.SIGINT)  # launch forwards the terminal's signal
            assert node.stop() == 0
            assert "Traceback" not in node.read_output()


@pytest.fixture
def robot(running_robot):
    running_robot.clear_faults()
    yield running_robot
    running_robot.assert_no_stale_or_false_free_output()


def is_complete_within_a_second(robot):
    """Return whether both cameras contribute to a grid within a second of stamp time, whatever the load."""
    grids = (robot.request_grid() for _ in range(SETS_PER_SECOND))
    return any(grid and is_floor_free(grid) and has_rear_obstacle(grid) for grid in grids)


def test_every_output_represents_the_scene_in_the_robot_frame(robot):
    topics = (OCCUPANCY, OBSTACLES, SCAN, DETECTIONS, DETECTION_MAP, DETECTION_GRID, MARKERS)
    grid = robot.publish_frames_until(
        lambda grid: is_floor_free(grid) and all(robot.outputs[topic] for topic in topics)
    )
    assert (grid.header.frame_id, graph.get_cell(grid, *BOX_POSITION)) == ("base_link", 100)
    assert (
        np.linalg.norm(parse_point_cloud(robot.outputs[OBSTACLES][-1])[:, :2] - BOX_POSITION, axis=1).min()
        < 0.1
    )
    scan = robot.outputs[SCAN][-1]
    towards_box, behind = (
        round((angle - scan.angle_min) / scan.angle_increment) for angle in (np.arctan2(1, 3), -3)
    )
    assert 2.7 < scan.ranges[towards_box] < 3.0
    assert np.isnan(scan.ranges[behind])


def test_debug_topics_publish_the_camera_frustums_and_change_masks(robot):
    changes = graph.collect_messages(robot.client, Image, "debug/changes")
    cameras = graph.collect_messages(robot.client, MarkerArray, "debug/cameras")
    robot.publish_frames_until(lambda _: changes and cameras and len(cameras[-1].markers) == 5)
    _, front, _, rear, label = cameras[-1].markers
    assert min(point.x for point in front.points) == 0 == max(point.x for point in rear.points)
    assert label.text == "rear"
    red, _, blue = np.reshape(changes[-1].data, (-1, 3)).mean(0)
    assert red > 2 * blue  # noise changes everywhere


def test_threshold_scale_is_dynamic_and_validated(robot):
    for node in ("/robot/backbone_node", "/robot/fusion_node"):
        assert "at most" in graph.set_parameter(robot.client, node, "threshold_scale", 99.0).reason
        assert graph.set_parameter(robot.client, node, "threshold_scale", 2).successful
    robot.publish_frames_until(
        lambda _: robot.get_diagnostic_value("backbone_node: backbone", "threshold_scale") == 2
    )


def test_a_lost_camera_leaves_unknown_cells_and_recovers_within_a_second(robot):
    robot.wait_for_grids(MAX_AGE_SET_COUNT, [robot.rear])
    robot.publish_frames_until(
        lambda _: robot.get_status("backbone_node: front")[0] == DiagnosticLevel.ERROR, [robot.rear]
    )
    grid = robot.publish_frames_until(
        lambda _: robot.get_status("fusion_node: front")[0] == DiagnosticLevel.ERROR, [robot.rear]
    )
    assert (is_floor_free(grid), has_rear_obstacle(grid)) == (False, True)
    assert is_complete_within_a_second(robot)


@pytest.mark.parametrize("fault", ["frozen", "covered"])
def test_a_frozen_or_covered_camera_is_reported_and_excluded(robot, fault):
    robot.wait_for_grids(4)
    robot.front.fixed_image = (
        robot.front.generate_noise() if fault == "frozen" else robot.front.generate_noise() // 128
    )
    grid = robot.publish_frames_until(lambda _: fault in robot.get_status("backbone_node: front")[1])
    assert (graph.get_cell(grid, *BOX_POSITION), is_floor_free(grid), has_rear_obstacle(grid)) == (
        -1,
        False,
        True,
    )


def test_depth_in_a_wrong_unit_is_reported_and_yields_no_free_space(robot):
    original_depth, robot.front.depth = robot.front.depth, robot.front.depth * 2
    try:
        grid = robot.publish_frames_until(
            lambda _: "no free space" in robot.get_status("backbone_node: front")[1]
        )
    finally:
        robot.front.depth = original_depth
    assert (robot.get_status("backbone_node: front")[0], is_floor_free(grid)) == (
        DiagnosticLevel.ERROR,
        False,
    )
    assert is_complete_within_a_second(robot)


def test_corrupt_frames_are_dropped_with_a_throttled_warning(robot):
    dropped_count, start_s = robot.get_diagnostic_value("backbone_node: rear", "dropped"), time.monotonic()
    for _ in range(3):
        robot.rear.publish_sample(robot.stamp_ns + PERIOD_NS, corrupt=True)
        robot.request_grid([robot.front])
    assert is_complete_within_a_second(robot)
    robot.publish_frames_until(
        lambda _: robot.get_diagnostic_value("backbone_node: rear", "dropped") > dropped_count
    )
    warning_count = robot.nodes[BACKBONE_NODE].read_output().count("Dropped a frame. Camera rear")
    assert warning_count <= 1 + (time.monotonic() - start_s) // WARNING_PERIOD_S


def test_a_new_size_and_calibration_rebuild_the_geometry(robot):
    focal_lengths = []

    def record_focal_length(data):
        if (camera := load_typestore().deserialize_cdr(data, FEATURES_TYPE).camera).name == "rear":
            focal_lengths.append(camera.fx)
        return [data]

    robot.link_filter = record_focal_length
    robot.publish_frames_until(lambda _: focal_lengths)
    robot.rear.publish_camera_info(replace(graph.INTRINSICS, fx=180.0, fy=180.0).scale_axes(2, 2, 384, 256))
    robot.rear.fixed_image = robot.rear.generate_noise(384, 256)
    robot.publish_frames_until(
        lambda grid: has_rear_obstacle(grid) and focal_lengths[-1] > 1.15 * focal_lengths[0]
    )
    robot.rear.publish_camera_info()


def test_both_cameras_stay_active_with_ten_percent_of_the_features_lost(robot):
    random, frame_set_count = np.random.default_rng(0), 100
    sent_stamps, forwarded_stamps = [], []

    def drop_random_messages(data):
        sent_stamps.append(get_stamp_ns(load_typestore().deserialize_cdr(data, FEATURES_TYPE)))
        if random.random() < 0.1:
            return []
        forwarded_stamps.append(sent_stamps[-1])
        return [data]

    def is_processed():
        if robot.stamp_ns in forwarded_stamps:
            return robot.stamp_ns in graph.get_stamps(robot.grids)
        return robot.stamp_ns in sent_stamps

    robot.link_filter = drop_random_messages
    robot.grids.clear()
    for _ in range(frame_set_count):  # at the nodes' own rate, so that none is dropped for overload
        robot.publish_frame_set()
        # Not asserted: features whose key frame was lost produce no grid.
        robot.client.wait_until(is_processed, graph.MAX_RETRY_TIMEOUT_S)
    for is_camera_active in (is_floor_free, has_rear_obstacle):
        assert sum(map(is_camera_active, robot.grids)) >= 0.85 * frame_set_count


def test_duplicate_and_late_features_keep_the_grid_stamps_monotonic(robot):
    history = deque(maxlen=7)

    def duplicate_messages(data):
        history.append(data)
        return [data, data, history[0]]

    robot.link_filter = duplicate_messages
    robot.wait_for_grids(20)
    stamps = graph.get_stamps(grid for grid in robot.grids if not is_unknown(grid))
    assert stamps == sorted(stamps)
    assert is_complete_within_a_second(robot)


def test_features_of_another_model_are_rejected(robot):
    def change_model_hash(data):
        message = load_typestore().deserialize_cdr(data, FEATURES_TYPE)
        message.model_hash += "x" * (message.camera.name == "rear")
        return [bytes(load_typestore().serialize_cdr(message, FEATURES_TYPE))]

    robot.link_filter = change_model_hash

    def is_rejected():
        return "different models" in robot.get_status("fusion_node: fusion")[1] and is_unknown(
            robot.grids[-1]
        )

    robot.publish_until(is_rejected)


def test_nodes_recover_from_a_bag_loop_and_outlier_stamps_within_a_second(robot):
    for bad_ns in (0, robot.stamp_ns + 3600 * 10**9):
        robot.front.publish_sample(bad_ns)
        assert is_complete_within_a_second(robot)
        assert bad_ns not in graph.get_stamps(robot.grids)
    robot.stamp_ns -= 600 * 10**9
    # The front camera misses the loop's start, so that any stale state of it would be detected.
    robot.publish_frames_until(has_rear_obstacle, [robot.rear])
    assert is_complete_within_a_second(robot)


def test_a_killed_backbone_yields_unknown_grids_and_no_other_output_until_it_restarts(robot):
    robot.kill_node(BACKBONE_NODE)
    last_ns, outputs = robot.stamp_ns, robot.outputs
    wait_until(robot.client, lambda: robot.get_status("fusion_node: fusion")[0] == DiagnosticLevel.ERROR)
    wait_until(
        robot.client,
        lambda: all(
            outputs[topic] and is_unknown(outputs[topic][-1])
            for topic in (OCCUPANCY, DETECTION_MAP, DETECTION_GRID)
        ),
    )
    wait_until(
        robot.client,
        lambda: (
            outputs[MARKERS]
            and [marker.action for marker in outputs[MARKERS][-1].markers] == [Marker.DELETEALL]
        ),
    )
    assert (
        max(get_stamp_ns(message) for topic in (OBSTACLES, SCAN, DETECTIONS) for message in outputs[topic])
        <= last_ns
    )
    restart_node(robot, BACKBONE_NODE)


def test_a_killed_fusion_recovers_after_a_restart(robot):
    robot.kill_node(FUSION_NODE)
    restart_node(robot, FUSION_NODE)


def restart_node(robot, program):
    robot.start_node(program)
    robot.publish_until(lambda: "Active." in robot.nodes[program].read_output())
    robot.diagnostics.clear()

    def has_discovered_its_inputs():
        names = ("front", "rear") if program is BACKBONE_NODE else ("fusion",)
        messages = [robot.get_status(f"{program.name}: {name}")[1] for name in names]
        return all(message and "nothing publishes" not in message for message in messages)

    wait_until(robot.client, has_discovered_its_inputs)
    assert is_complete_within_a_second(robot)
