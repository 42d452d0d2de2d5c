import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bev_fusion.grid import Grid
from bev_fusion.occupancy.warp import warp_grid_to_odom
from bev_fusion.outputs.messages import (
    DETECTION_GRID,
    DETECTIONS,
    MARKERS,
    OBSTACLES,
    OCCUPANCY,
    OUTPUTS,
    SCAN,
    VOXELS,
    build_output_messages,
)
from bev_fusion.result import Detection, FusionResult, Voxels
from delta_perception.geometry.odometry import Odometry
from delta_perception.interfaces import build_bag_message, to_nanoseconds
from delta_tools.bags.geometry import parse_point_cloud


def make_asymmetric_result():
    """Return a result of 5 columns by 3 rows, with a car in column 3 of row 1 and no coverage in column 0."""
    occupancy, scores, coverage = np.full((3, 5), -1, np.int8), np.zeros((2, 3, 5), np.uint8), np.ones((3, 5))
    occupancy[1, 3], scores[1, 1, 3], coverage[:, 0] = 100, 90, 0
    car = Detection("car", 2.75, -1.25, 0.5, 4.0, 2.0, 1.5, math.pi / 3, 0.9)
    grid = Grid(1.0, -2.0, 0.5, columns=5, rows=3, z=-0.25)
    arrays = (occupancy, np.minimum(occupancy, 90), scores, coverage.astype(np.uint8))
    return FusionResult(
        1_700_000_000_123_456_789, "floor", grid, ("front",), ("person", "car"), (car,), *arrays
    )


def make_free_space_result():
    """Return a result with free space up to 2 m left of the robot, and a road voxel at (1.05, -0.45)."""
    grid = Grid(-3.0, -2.5, 0.1, columns=60, rows=50)
    occupancy, labels = np.full(grid.shape, -1, np.int8), np.full((4, *grid.shape), 2, np.int8)
    occupancy[30:45, 25:35], labels[1, 20, 40], labels[:, :5] = 0, 1, -1
    voxels = Voxels(("car", "road", "free"), labels, -1.0, 0.4)
    return replace(RESULT, grid=grid, occupancy=occupancy, voxels=voxels, blind_radius_m=1.0)


RESULT = make_asymmetric_result()


def build_output_fields(topic):
    return build_output_messages(make_free_space_result() if topic in (SCAN, VOXELS) else RESULT, [topic])[
        topic
    ]


def build_message(topic):
    return build_bag_message(OUTPUTS[topic].message_type, build_output_fields(topic))


def test_the_occupied_cell_is_at_the_detection_position():
    grid = build_message(OCCUPANCY)
    (index,) = np.flatnonzero(grid.data == 100)
    y, x = divmod(index, grid.info.width)
    origin, size = grid.info.origin.position, grid.info.resolution
    assert (origin.x + (x + 0.5) * size, origin.y + (y + 0.5) * size, origin.z) == (2.75, -1.25, -0.25)
    assert (to_nanoseconds(grid.header.stamp), grid.header.frame_id) == (RESULT.stamp_ns, "floor")


def test_uncovered_cells_of_the_detection_grid_are_unknown_for_every_class():
    grid = build_message(DETECTION_GRID)
    scores = grid.data.reshape(len(grid.classes), grid.info.height, grid.info.width)
    assert (scores[:, :, 0] == -1).all()
    assert scores[grid.classes.index("car"), 1, 3] == scores[:, :, 1:].sum() == 90


def test_a_box_and_its_marker_have_the_detection_yaw():
    (box,) = build_message(DETECTIONS).detections
    clear, cube, label = build_message(MARKERS).markers
    orientation = box.bbox.center.orientation
    assert (orientation.x, orientation.y, 2 * math.atan2(orientation.z, orientation.w)) == pytest.approx(
        (0, 0, math.pi / 3)
    )
    assert (box.bbox.size.x, box.bbox.size.y, box.bbox.size.z) == (4.0, 2.0, 1.5)
    assert (box.results[0].hypothesis.class_id, box.results[0].hypothesis.score) == ("car", 0.9)
    assert (cube.type, cube.pose, cube.scale) == (cube.CUBE, box.bbox.center, box.bbox.size)
    assert (clear.action, label.type, label.text) == (clear.DELETEALL, label.TEXT_VIEW_FACING, "car 0.90")


def test_no_empty_detections_or_clouds_are_published_without_an_active_camera():
    assert set(OUTPUTS) - set(build_output_messages(replace(RESULT, cameras=(), detections=()))) == {
        DETECTIONS,
        OBSTACLES,
        SCAN,
        VOXELS,
    }


def test_point_clouds_contain_the_occupied_cell_and_the_non_empty_voxel():
    assert parse_point_cloud(build_message(OBSTACLES)) == pytest.approx(np.array([[2.75, -1.25, 0.05]]))
    assert build_message(VOXELS).data.view("<f4") == pytest.approx([1.05, -0.45, -0.4, 1])


def test_the_scan_has_ranges_only_over_observed_free_space():
    scan = build_message(SCAN)
    angles = np.linspace(scan.angle_min, scan.angle_max, len(scan.ranges))
    assert np.diff(angles) == pytest.approx(scan.angle_increment, rel=1e-4)
    has_range = np.isfinite(scan.ranges)
    x, y = (scan.ranges[has_range] * function(angles[has_range]) for function in (np.cos, np.sin))
    assert (abs(x).max() <= 0.501, y.min() > 0.5, y.max()) == (True, True, pytest.approx(2, abs=0.06))
    assert SCAN not in build_output_messages(RESULT)


@given(st.floats(-1000, 1000), st.floats(-1000, 1000), st.floats(-math.pi, math.pi))
def test_warping_to_odom_loses_no_obstacle_and_frees_no_unknown_cell(x, y, yaw):
    grid, odometry = Grid(-1.0, -2.0, 0.1, columns=50, rows=30), Odometry("odom", x, y, 0.0, yaw)
    cells = np.random.default_rng(0).choice(np.int8([-1, 0, 100]), grid.shape, p=[0.03, 0.95, 0.02])
    odom_grid, warped = warp_grid_to_odom(grid, cells, odometry)
    assert odom_grid.shape == (61, 61)
    assert odom_grid.x_min / 0.1 == pytest.approx(round(odom_grid.x_min / 0.1))
    rotation, translation = odometry.fixed_from_ground[:2, :2], (x, y)
    obstacles = grid.compute_cell_centres(np.flatnonzero(cells == 100)) @ rotation.T + translation
    assert (warped.ravel()[odom_grid.compute_cell_indices(obstacles)] == 100).all()
    sources = grid.compute_cell_indices(
        (odom_grid.compute_cell_centres(np.flatnonzero(warped == 0)) - translation) @ rotation
    )
    assert len(sources) > 0.6 * cells.size
    assert (np.append(cells, np.int8(-1))[sources] == 0).all()
