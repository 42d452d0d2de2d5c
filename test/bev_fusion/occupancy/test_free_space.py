import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

from delta_perception.cameras import Frame, load_rig
from delta_perception.cameras.body_mask import BodyMask
from delta_perception.cameras.frames import DepthImage
from delta_perception.errors import InputError
from test.support.reference_occupancy import compare_grid_with_reference, unproject_depth
from test.support.rooms import make_box, make_frame, render_depth
from test.support.scenes import INTRINSICS, make_camera, make_features, make_person
from test.support.tiny_model import get_model_source

SMALL_INTRINSICS = INTRINSICS.match_image_size(320, 240)
FRONT = make_camera(position=(0.2, 0, 1.2), pitch=30, intrinsics=SMALL_INTRINSICS)


def sample_occupancy(result, *positions):
    return result.occupancy.ravel()[result.grid.compute_cell_indices(np.array(positions))].tolist()


@pytest.mark.parametrize("view", range(3))
def test_real_room_floor_is_free_and_furniture_is_not(data_directory, runner_factory, view):
    directory = data_directory / "room_rgbd"
    camera = load_rig(directory / "calibration.json").calibrated()[view]
    colour, depth = (
        cv2.imread(str(directory / f"{camera.name}_{image_type}.png"), cv2.IMREAD_UNCHANGED)
        for image_type in ("color", "depth")
    )
    runner = runner_factory([camera.name], area=(), model=get_model_source(), classes=(), input_size=())
    result = runner(Frame(camera, 1, colour, "bgr8", DepthImage(depth)))
    entry = json.loads((directory / "calibration.json").read_text())["cameras"][view]
    counts = compare_grid_with_reference(result, unproject_depth(depth / 1000, entry))
    assert min(counts.obstacle_cells, counts.floor_cells) > 250
    assert counts.false_free_cells < 0.005 * counts.obstacle_cells
    assert counts.true_free_cells >= 0.85 * counts.floor_cells


@pytest.mark.parametrize(
    "camera",
    [
        FRONT,
        make_camera(position=(0.2, 0, 1.2), pitch=30, roll=180, intrinsics=SMALL_INTRINSICS),
        make_camera(
            position=(0.2, 0, 0.9),
            pitch=30,
            ground_z=-0.3,
            intrinsics=replace(SMALL_INTRINSICS, distortion=(-0.1, 0, 0.01, 0.01)),
        ),
    ],
)
def test_floor_is_free_box_is_occupied_and_occluded_ground_is_unknown(runner_factory, camera):
    result = runner_factory()(make_frame(camera, render_depth(camera, [make_box(2.5, 0.75, 0.5, 0.6)])))
    assert sample_occupancy(
        result, (2.55, -0.75), (1.55, 0.05), (2.27, 0.75), (3.55, 1.15), (0.35, 0.05)
    ) == [
        0,
        0,
        100,
        -1,
        -1,
    ]
    np.testing.assert_allclose(result.obstacles.mean(0), (2.5, 0.75, camera.ground_z + 0.3), atol=0.08)


@pytest.mark.parametrize("cell_size", [0.05, 0.1, 0.5])
def test_thin_obstacle_surrounded_by_floor_is_occupied(runner_factory, cell_size):
    legs = [(2.02, 0.43), (3.13, -0.61), (2.69, 0.91)]
    depth = render_depth(FRONT, [make_box(*leg, 0.015, 0.4) for leg in legs])
    result = runner_factory(fusion={"cell_size_m": cell_size})(make_frame(FRONT, depth))
    assert sample_occupancy(result, *legs) == [100] * 3
    assert (result.occupancy == 0).sum() > 10 * (result.occupancy == 100).sum()


def test_only_points_within_the_height_band_are_obstacles(runner_factory):
    camera = make_camera(position=(0, 0, 0.8), pitch=5, intrinsics=SMALL_INTRINSICS)
    depth = render_depth(camera, [make_box(3, 0.5, 0.4, 1.5, bottom=1.3), make_box(3, -0.5, 0.4, 0.06)])
    positions = (2.85, 0.45), (2.85, -0.45)
    assert sample_occupancy(runner_factory()(make_frame(camera, depth)), *positions) == [100, 0]
    low_band_runner = runner_factory(obstacle_min_height_m=0.03, obstacle_max_height_m=1.0)
    assert sample_occupancy(low_band_runner(make_frame(camera, depth)), *positions) == [0, 100]


@pytest.mark.parametrize("hole", [0, np.nan, np.inf, -np.inf, -1, "millimetres", "mask"])
def test_invalid_depth_and_body_mask_pixels_are_unknown(runner_factory, hole):
    camera, depth = FRONT, render_depth(FRONT)
    if hole == "millimetres":
        depth = np.where(depth < 60, depth * 1000, 0).astype(np.uint16)
        depth[:, :160] = 0
    elif hole == "mask":
        camera, depth[:, :160] = replace(FRONT, mask=BodyMask(np.indices((24, 32))[1] < 16)), 0.3
    else:
        depth[:, :160] = hole
    result = runner_factory()(make_frame(camera, depth))
    assert sample_occupancy(result, (2.05, -0.55)) == [0]
    assert (result.occupancy[31:] == -1).all()


def test_depth_resolution_may_differ_from_colour_and_between_frames(runner_factory):
    runner, large_camera = runner_factory(), replace(FRONT, intrinsics=INTRINSICS)
    for source in (FRONT, large_camera):
        result = runner(make_frame(large_camera, render_depth(source, [make_box(2.5, 0.75, 0.5, 0.6)])))
        assert sample_occupancy(result, (2.55, -0.75), (2.27, 0.75)) == [0, 100]


def test_obstacle_from_one_camera_overrides_floor_in_a_mixed_rig(runner_factory):
    left, colour_only = (
        make_camera("left", (2, 3, 1.2), -90, 30, intrinsics=SMALL_INTRINSICS),
        make_camera("plain", yaw=180, intrinsics=SMALL_INTRINSICS),
    )
    result = runner_factory(("front", "left", "plain"), area=(-5, 8, -3, 4))(
        make_frame(FRONT, render_depth(FRONT)),
        make_frame(left, render_depth(left, [make_box(2, 0.3, 0.2, 0.5)])),
        make_frame(colour_only, None),
    )
    assert result.cameras == ("front", "left", "plain")
    assert sample_occupancy(result, (2.05, 0.35), (3.05, -1.05), (2.05, 1.75), (-3.5, 0)) == [100, 0, 0, -1]


def test_detection_overrides_measured_floor(runner_factory):
    runner = runner_factory()
    runner(make_frame(FRONT, render_depth(FRONT)))
    [measured] = runner.features
    detected = make_features(measured.camera, [make_person(3, 0.5)])
    result = runner.fusion.process([replace(detected, range_layer=measured.range_layer)])
    assert sample_occupancy(result, (3.05, 0.55), (3.05, -0.55)) == [100, 0]


def test_bit_packed_range_layer_is_under_40_kb(runner_factory):
    runner, camera = runner_factory(), replace(FRONT, intrinsics=INTRINSICS)
    runner(make_frame(camera, render_depth(camera)))
    assert np.packbits(runner.features[0].range_layer.depth.numpy()).nbytes < 40_000


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda layer: replace(layer, name="thermal"), "thermal"),
        (
            lambda layer: replace(layer, depth=layer.depth * np.nan),
            r"range_layer.depth`: value=nan, expected \[0, 1\]",
        ),
        (lambda layer: replace(layer, context=layer.context[:, :1]), "range_layer.context`: shape="),
    ],
)
def test_corrupt_range_layer_is_rejected(runner_factory, corrupt, cause):
    runner = runner_factory()
    runner(make_frame(FRONT, render_depth(FRONT)))
    [valid_features] = runner.features
    with pytest.raises(InputError, match=cause):
        runner.fusion.process([replace(valid_features, range_layer=corrupt(valid_features.range_layer))])
