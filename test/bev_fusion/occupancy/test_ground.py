"""A wrong calibration, a drop-off or a surface without valid depth never produces free cells."""

from dataclasses import replace

import numpy as np
import pytest

from delta_perception.range.depth_image import compute_depth_rays
from test.bev_fusion.occupancy.test_free_space import SMALL_INTRINSICS, sample_occupancy
from test.support.rooms import make_box, make_frame, render_depth
from test.support.scenes import make_camera

CAMERA = make_camera(position=(0, 0, 1.0), pitch=30, intrinsics=SMALL_INTRINSICS)
FLOOR_DEPTH = render_depth(CAMERA)
X, Y, _ = (compute_depth_rays(CAMERA, 320, 240) * FLOOR_DEPTH.clip(max=100)[..., None]).transpose(2, 0, 1)
SCAN_SETTINGS = {"blind_radius_m": 1.2}


def get_scan_range(result, x, y):
    return result.scan.ranges[round((np.arctan2(y, x) - result.scan.angle_min) / result.scan.angle_increment)]


@pytest.mark.parametrize(
    ("camera", "scale", "cause"),
    [
        (replace(CAMERA, ground_z=0.2), 1, "1.00 m below it and tilted by 0.0°"),
        (make_camera(position=(0, 0, 1.0), pitch=33, intrinsics=SMALL_INTRINSICS), 1, "tilted by 3.0°"),
        (CAMERA, 1.25, "1.25 m below it"),
        (CAMERA, np.where(Y > 0, 1.3, 1).astype(np.float32), "Unless it faces a drop"),
        (CAMERA, 1000, "below the ground"),
        (CAMERA, 0.1, "nothing at ground level"),
        (CAMERA, np.nan, "almost no valid depth"),
    ],
)
def test_ground_inconsistent_with_the_calibration_is_reported_and_not_free(
    runner_factory, camera, scale, cause
):
    runner, depth = runner_factory(), render_depth(CAMERA, [make_box(2, 0, 1, 0.25)])
    assert not (runner(make_frame(camera, depth * scale)).occupancy == 0).any()
    assert cause in runner.depth_faults["front"]
    assert sample_occupancy(runner(make_frame(CAMERA, depth)), (2.05, 0.05), (1.25, 0.05)) == [100, 0]
    assert not runner.depth_faults


@pytest.mark.parametrize(("pitch", "ground_z", "x"), [(31, 0, 3.8), (32, 0, 1.8), (30, 0.07, 1.8)])
def test_small_calibration_error_does_not_classify_a_low_box_as_floor(runner_factory, pitch, ground_z, x):
    camera = replace(
        make_camera(position=(0, 0, 1.0), pitch=pitch, intrinsics=SMALL_INTRINSICS), ground_z=ground_z
    )
    result = runner_factory()(make_frame(camera, render_depth(CAMERA, [make_box(x, 0, 0.6, 0.15)])))
    assert 0 not in sample_occupancy(result, *((x + offset, 0.05) for offset in (-0.25, -0.15, -0.05, 0.05)))


def test_local_drop_off_makes_only_its_cells_unknown(runner_factory):
    runner = runner_factory()
    result = runner(make_frame(CAMERA, np.where((X > 1.52) & (Y > 0.32), FLOOR_DEPTH * 2, FLOOR_DEPTH)))
    assert sample_occupancy(result, (1.55, 0.55), (2.05, 0.35), (2.05, 0.15), (1.25, 0.45)) == [-1, -1, 0, 0]
    assert not runner.depth_faults


@pytest.mark.parametrize(
    "trench_depth", [FLOOR_DEPTH * 2, FLOOR_DEPTH * 1.68 / X], ids=["grating", "far wall"]
)
def test_trench_is_not_free_and_terminates_the_scan(runner_factory, trench_depth):
    depth = np.where((X > 1.52) & (X < 1.68), trench_depth, FLOOR_DEPTH).astype(np.float32)
    result = runner_factory(fusion=SCAN_SETTINGS)(make_frame(CAMERA, depth))
    assert sample_occupancy(result, (1.35, 0.05), (1.55, 0.05), (1.65, 0.05), (1.95, 0.05)) == [0, -1, -1, 0]
    assert get_scan_range(result, 1, 0) < 1.52


@pytest.mark.parametrize(
    ("x", "side", "width"), [(1.55, 0.1, 0.1), (2.55, 0.1, 0.1), (2.85, 0.03, 0.03), (2.09, 0.12, 6)]
)
def test_object_without_valid_depth_is_not_free_and_terminates_the_scan(runner_factory, x, side, width):
    depth = render_depth(CAMERA, [make_box(x, 0.05, side, 0.8, width=width)])
    result = runner_factory(fusion=SCAN_SETTINGS)(
        make_frame(CAMERA, np.where(depth == FLOOR_DEPTH, depth, 0))
    )
    assert sample_occupancy(result, (x, 0.05), (x - 0.3, 0.05)) == [-1, 0]
    assert get_scan_range(result, x, 0.05) < x - side / 2


def test_isolated_holes_and_holes_of_another_camera_do_not_remove_floor(runner_factory):
    sparse_holes = np.where(np.random.default_rng(0).random(FLOOR_DEPTH.shape) < 0.05, 0, FLOOR_DEPTH)
    other = replace(CAMERA, name="other")
    result = runner_factory(("front", "other"), fusion=SCAN_SETTINGS)(
        make_frame(CAMERA, sparse_holes), make_frame(other, np.where(X > 1.52, 0, FLOOR_DEPTH))
    )
    assert get_scan_range(result, 1, 0) > 3
