import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bev_fusion.grid import Grid
from bev_fusion.occupancy.scan import compute_scan

GRID = Grid.from_area((-2, 6, -3, 4), 0.1)


def get_scan_range(scan, degrees):
    return scan.ranges[round((np.radians(degrees) - scan.angle_min) / scan.angle_increment)]


def make_occupancy(*patches):
    """Return an unknown grid with `patches` filled in. Each is a value, x_min, x_max, y_min and y_max."""
    occupancy = np.full(GRID.shape, -1, np.int8)
    x, y = GRID.compute_cell_centres(np.arange(occupancy.size)).T
    for value, x_min, x_max, y_min, y_max in patches:
        occupancy.ravel()[(x_min < x) & (x < x_max) & (y_min < y) & (y < y_max)] = value
    return occupancy


def test_ray_terminates_at_an_obstacle_an_unknown_cell_or_the_grid_boundary():
    scan = compute_scan(
        GRID, make_occupancy((0, -0.3, 9, -9, 9), (100, 3, 3.2, -0.3, 0.3), (-1, -0.3, 0.3, 2, 2.1)), 0.5
    )
    ranges = [get_scan_range(scan, degrees) for degrees in (0, 90, -90)]
    assert ranges == pytest.approx([2.97, 1.97, 2.97], abs=0.04)
    assert np.isnan(get_scan_range(scan, 170))
    assert scan.range_min == 0.5 < np.nanmin(scan.ranges) <= np.nanmax(scan.ranges) < scan.range_max


def test_scan_requires_free_cells_at_the_blind_radius():
    floor = make_occupancy((0, 1.5, 5, -1, 1))
    assert compute_scan(GRID, floor, 1.0) is None
    assert get_scan_range(compute_scan(GRID, floor, 1.6), 0) == pytest.approx(4.97, abs=0.04)
    assert compute_scan(GRID, floor, 19.0) is None


def test_scan_needs_free_cells_and_a_blind_zone_obstacle_invalidates_its_ray():
    assert compute_scan(GRID, make_occupancy((100, 2, 3, -1, 1)), 1.0) is None
    assert np.isnan(
        get_scan_range(
            compute_scan(GRID, make_occupancy((0, -9, 9, -9, 9), (100, 0.4, 0.5, -0.1, 0.1)), 1.0), 0
        )
    )


@given(st.integers(0, 1000), st.floats(0, 2))
def test_no_ray_crosses_a_cell_that_is_not_free(seed, blind_radius):
    occupancy = np.random.default_rng(seed).choice(
        np.array([0, -1, 100], np.int8), GRID.shape, p=[0.98, 0.01, 0.01]
    )
    occupancy[28:32, 18:22] = 0
    scan = compute_scan(GRID, occupancy, blind_radius)
    valid_bearings = np.flatnonzero(np.isfinite(scan.ranges))
    distances = blind_radius + np.linspace(0, 1, 400)[:, None] * (
        scan.ranges[valid_bearings] - 1e-4 - blind_radius
    )
    angles = scan.angle_min + valid_bearings * scan.angle_increment + 1e-9
    cells = GRID.compute_cell_indices(np.stack([distances * np.cos(angles), distances * np.sin(angles)], -1))
    assert (cells >= 0).all()
    assert (occupancy.ravel()[cells] == 0).all()
