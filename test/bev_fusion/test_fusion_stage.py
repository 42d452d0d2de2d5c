import math
from dataclasses import replace

import numpy as np
import pytest

from bev_fusion.fusion_stage import FusionStage
from bev_fusion.settings import FusionSettings
from delta_perception.errors import InputError
from delta_perception.features import CameraHealth
from delta_perception.geometry.odometry import Odometry
from test.support.scenes import SECOND_NS, make_car, make_features, make_person, make_rectified_camera

CAMERAS = (
    make_rectified_camera("west", (-3, 2, 2.6), yaw=5),
    make_rectified_camera("south", (5, -5, 2.2), yaw=100),
    make_rectified_camera("east", (12, 6, 3.0), yaw=-160),
)
WEST, SOUTH, EAST = CAMERAS
AREA = (-1, 11, -2, 7)


def make_stage(device="cpu", area=AREA, **settings):
    return FusionStage(FusionSettings(device=str(device), area=area, **settings))


def get_positions(result):
    return np.array(sorted((detection.x, detection.y) for detection in result.detections)).reshape(-1, 2)


def sample_layer(result, layer, x, y):
    return layer.reshape(*layer.shape[:-2], -1)[..., result.grid.compute_cell_indices(np.array([x, y]))]


@pytest.mark.parametrize("cell_size", [0.05, 0.1, 0.5])
def test_each_person_is_detected_once_at_the_correct_position(device, cell_size):
    ground_truth = [(2.5, 1.0), (4.0, 3.5), (4.6, 3.4), (6.5, 2.0)]
    people = [make_person(*position) for position in ground_truth]
    result = make_stage(device, cell_size_m=cell_size).process(
        [make_features(camera, people, device) for camera in CAMERAS]
    )
    np.testing.assert_allclose(get_positions(result), ground_truth, atol=0.1)
    assert all(
        detection.score > 0.9 and detection.z == pytest.approx(0.86, abs=0.05)
        for detection in result.detections
    )


def test_grids_contain_the_object_and_no_free_cells(device):
    result = make_stage(device).process(
        [make_features(camera, [make_person(6.0, 1.5)], device) for camera in CAMERAS]
    )
    assert result.occupancy.shape == (90, 120)
    assert set(np.unique(result.occupancy)) == {-1, 100}
    np.testing.assert_allclose(np.argwhere(result.occupancy > 0).mean(0), (34.5, 69.5), atol=1)
    assert ((result.detection_map > 90) == (result.occupancy > 0)).all()
    assert (result.detection_map[result.occupancy < 0] == -1).all()
    assert sample_layer(result, result.detection_grid, 6.0, 1.5).tolist() == [pytest.approx(90, abs=12), 0]
    assert sample_layer(result, result.detection_grid, 1.5, 6.0).tolist() == [0, 0]


@pytest.mark.parametrize("distance", [5, 15, 35])
def test_peak_score_is_independent_of_range(device, distance):
    camera = make_rectified_camera(position=(0, 0, 4), pitch=20, yaw=20)
    result = make_stage(device, (0, 40, -2, 16)).process(
        [make_features(camera, [make_person(distance, distance / 4)], device)]
    )
    assert 80 <= result.detection_grid.max() <= 100
    assert len(result.detections) == 1


@pytest.mark.parametrize("along_x", [True, False])
def test_car_detection_has_the_correct_centre_size_and_yaw(device, along_x):
    result = make_stage(device, (0, 30, -6, 8)).process(
        [make_features(make_rectified_camera(), [make_car(16, 0.5, along_x)], device)]
    )
    [detection] = result.detections
    assert (detection.label, detection.length) == ("car", 4.5)
    assert math.dist((detection.x, detection.y), (16, 0.5)) < 0.8
    assert abs(math.cos(detection.yaw)) == pytest.approx(float(along_x), abs=0.1)


def test_object_missed_by_unoccluded_cameras_scores_lower(device):
    single_camera_result = make_stage(device).process(
        [make_features(WEST, [make_person(5, 2)], device, probability=0.93)]
    )
    contradicted_features = [
        make_features(camera, [make_person(5, 2)] * (camera is WEST), device, probability=0.93)
        for camera in CAMERAS
    ]
    assert (
        len(single_camera_result.detections),
        len(make_stage(device).process(contradicted_features).detections),
    ) == (1, 0)


def test_high_confidence_observation_is_kept_despite_occluded_cameras(device):
    features = [make_features(camera, [make_person(5, 2)] * (camera is WEST), device) for camera in CAMERAS]
    np.testing.assert_allclose(get_positions(make_stage(device).process(features)), [(5, 2)], atol=0.2)


def test_camera_without_new_frames_expires_and_its_cells_become_unknown(device):
    fusion = make_stage(device)
    fusion.process(
        [
            make_features(WEST, [make_person(2, 4)], device),
            make_features(make_rectified_camera("away", (5, 0, 2)), [], device),
        ]
    )
    recent_result, expired_result = (
        fusion.process(
            [make_features(make_rectified_camera("away", (5, 0, 2)), [], device, stamp_ns=SECOND_NS + age_ns)]
        )
        for age_ns in (SECOND_NS // 10, SECOND_NS)
    )
    assert (
        recent_result.cameras,
        len(recent_result.detections),
        sample_layer(recent_result, recent_result.coverage, 2, 4),
    ) == (("away", "west"), 1, 1)
    assert (
        expired_result.cameras,
        expired_result.detections,
        sample_layer(expired_result, expired_result.coverage, 2, 4),
    ) == (("away",), (), 0)
    assert (expired_result.occupancy == -1).all()


def test_unhealthy_camera_is_excluded():
    result = make_stage().process(
        [replace(make_features(WEST, [make_person(5, 2)]), health=CameraHealth.COVERED)]
    )
    assert (result.cameras, result.detections, result.coverage.any()) == ((), (), False)


def test_changed_extrinsics_rebuild_the_scatter_map(device):
    fusion = make_stage(device)
    fusion.process([make_features(WEST, [make_person(5, 2)], device)])
    result = fusion.process([make_features(replace(EAST, name="west"), [make_person(5, 2)], device)])
    assert sample_layer(result, result.detection_grid[0], 5, 2) > 70


def test_default_area_contains_the_cameras_and_their_visible_ground():
    result = make_stage(area=()).process(
        [make_features(make_rectified_camera(position=(100, -50, 2), yaw=90), [make_person(103, -35)])]
    )
    np.testing.assert_allclose(get_positions(result), [(103, -35)], atol=0.4)
    assert result.grid.y_min == -50
    assert result.grid.y_max < -20


def test_unknown_result_keeps_the_grid_and_clears_all_values():
    fusion = make_stage()
    assert fusion.create_unknown_result(5) is None
    grid = fusion.process([make_features(WEST, [make_person(5, 2)])]).grid
    result = fusion.create_unknown_result(5)
    assert (result.grid, result.detections, result.detection_grid.any()) == (grid, (), False)
    assert (result.occupancy == -1).all()
    assert (result.detection_map == -1).all()


def replace_layer(features, **changes):
    [layer] = features.layers
    return replace(
        features,
        model_layer=replace(
            layer, **{key: transform(getattr(layer, key)) for key, transform in changes.items()}
        ),
    )


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda features: replace(features, model_hash="other"), "different models"),
        (
            lambda features: replace(features, camera=replace(features.camera, ground_frame="map")),
            "different ground planes",
        ),
        (lambda features: replace_layer(features, name=lambda _: "thermal"), "thermal"),
        (
            lambda features: replace_layer(features, pixels=lambda pixels: pixels + 10**6),
            r"pixels`: index=\d+, expected \[0, \d+\)",
        ),
        (
            lambda features: replace_layer(features, depth=lambda depth: depth[:, 1:]),
            "model_layer.depth`: shape=",
        ),
        (
            lambda features: replace_layer(features, context=lambda context: context * math.nan),
            "model_layer.context`: score=nan",
        ),
        (
            lambda features: replace_layer(features, context=lambda context: context * 2),
            r"score=1\.9\d*, expected \(0.001, 1\]",
        ),
        (
            lambda features: replace_layer(features, context=lambda context: context * 0),
            "range_sigma=0, expected more than",
        ),
        (lambda features: replace(features, camera=replace(features.camera, cx=math.nan)), "camera.cx`: nan"),
        (
            lambda features: replace_layer(features, frustum=lambda frustum: replace(frustum, bins=0)),
            "frustum.bins`: 0",
        ),
        (
            lambda features: replace_layer(features, frustum=lambda frustum: replace(frustum, rows=10**6)),
            "frustum`: rows .* expected at most",
        ),
    ],
)
def test_invalid_features_are_rejected_without_changing_state(corrupt, cause):
    fusion, valid_features = make_stage(), make_features(WEST, [make_person(5, 2)])
    expected = fusion.process([valid_features])
    with pytest.raises(InputError, match=cause):
        fusion.process([corrupt(make_features(SOUTH, [make_person(5, 2)]))])
    assert fusion.process([valid_features]).detections == expected.detections


@pytest.mark.parametrize(("after_jump", "expected"), [(False, ("south", "west")), (True, ("south",))])
def test_clock_jump_discards_features_within_max_age(after_jump, expected):
    fusion = make_stage()
    fusion.process([make_features(WEST, [make_person(5, 2)])])
    result = fusion.process([replace(make_features(SOUTH, []), after_jump=after_jump)])
    assert result.cameras == expected
    assert bool(result.detections) != after_jump


def test_oversized_grid_is_rejected_at_construction():
    with pytest.raises(InputError, match="cell_size_m"):
        make_stage(area=(0, 5000, 0, 5000))


def test_older_observation_is_motion_compensated_with_odometry(device):
    position = complex(5, 2.5) * np.exp(0.1j) + complex(0.8, -0.3)
    older = replace(
        make_features(WEST, [make_person(position.real, position.imag)]),
        odometry=Odometry("odom", 0, 0, 0, 0),
    )
    newer = make_features(SOUTH, [make_person(5, 2.5)], stamp_ns=SECOND_NS * 6 // 5)
    result = make_stage(device).process([older, replace(newer, odometry=Odometry("odom", 0.8, -0.3, 0, 0.1))])
    np.testing.assert_allclose(get_positions(result), [(5, 2.5)], atol=0.1)
    assert sample_layer(result, result.detection_grid[0], 5, 2.5) > 70


def test_area_setting_overrides_the_rig_file_area(tmp_path):
    (tmp_path / "rig.yaml").write_text("area: {x: [1, 9], y: [-1, 3]}\ncameras: [{name: west}]")
    for area, shape in (((), (40, 80)), (AREA, (90, 120))):
        fusion = make_stage(area=area, rig=str(tmp_path / "rig.yaml"))
        assert fusion.process([make_features(WEST, [])]).grid.shape == shape
