import numpy as np
import pytest
import torch

from bev_fusion.decoders.detection2d.observations import Observations
from test.support.scenes import (
    make_box_features,
    make_car,
    make_features,
    make_person,
    make_rectified_camera,
    project_box,
)

CAMERA = make_rectified_camera(position=(1, -2, 2.5), yaw=30)


def extract_observations(features):
    context = features.model_layer.context.cpu().numpy()
    return Observations.from_context(context, np.zeros(len(context), int), [features.camera])


@pytest.mark.parametrize(
    ("camera", "expected_position", "tolerance"),
    [
        (CAMERA, (5, 2), 0.15),
        (CAMERA, (21, 3), 0.5),
        (make_rectified_camera(position=(0, 0, 0.4), pitch=0), (5, -1), 0.2),
        (make_rectified_camera(position=(0, 0, 7), pitch=45, yaw=-120), (-6, -5), 0.2),
        (make_rectified_camera(position=(0, 0, 6), pitch=90, yaw=10), (-0.9, 1.3), 0.2),
        (make_rectified_camera(position=(0, 0, 1), ground_z=-0.6, pitch=5), (7, 2), 0.2),
    ],
)
def test_person_is_projected_to_the_ground_truth_position(device, camera, expected_position, tolerance):
    [position] = extract_observations(
        make_features(camera, [make_person(*expected_position)], device)
    ).position
    assert np.linalg.norm(position - expected_position) < tolerance


def test_depth_distribution_is_centred_on_the_object_and_widens_with_range(device):
    [layer] = make_features(CAMERA, [make_person(6, 0), make_person(18, 12)], device).layers
    depth, ranges = layer.depth.cpu().numpy(), layer.frustum.compute_depths()
    np.testing.assert_allclose(depth.sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(depth @ ranges, [np.hypot(5, 2), np.hypot(17, 14)], rtol=0.03)
    assert (depth[1] > 0).sum() > 2 * (depth[0] > 0).sum()


@pytest.mark.parametrize("height", [1.0, 2.0])
def test_height_outlier_is_located_by_its_ground_contact(device, height):
    observations = extract_observations(make_features(CAMERA, [make_person(6, 1, height)], device))
    assert np.linalg.norm(observations.position[0] - (6, 1)) < 0.3
    assert observations.size[0, 2] == pytest.approx(height, abs=0.15)


def test_truncated_ground_contact_falls_back_to_the_size_prior(device):
    assert project_box(CAMERA, make_person(2.5, -1))[3] > 1.2
    [position] = extract_observations(make_features(CAMERA, [make_person(2.5, -1)], device)).position
    assert np.linalg.norm(position - (2.5, -1)) < 0.3


def test_occluded_ground_contact_falls_back_to_the_size_prior(device):
    camera = make_rectified_camera(position=(0, 0, 5), pitch=20)
    occluder, box = (
        project_box(camera, make_car(10, 0, along_x=False)),
        project_box(camera, make_person(13, 0.5)),
    )
    assert box[1] < occluder[1] < box[3]
    box[3] = occluder[1] + 0.005
    observations = extract_observations(
        make_box_features(camera, [("car", occluder), ("person", box)], device)
    )
    assert np.linalg.norm(observations.position[observations.class_id == 0] - (13, 0.5)) < 1.0


def test_ego_vehicle_box_is_discarded(device):
    camera = make_rectified_camera(position=(0, 0, 1.5), pitch=0)
    assert not len(extract_observations(make_box_features(camera, [("car", (0.0, 0.93, 1.0, 1.0))], device)))


def test_box_above_the_horizon_is_discarded(device):
    assert not len(
        extract_observations(make_box_features(CAMERA, [("person", (0.5, 0.02, 0.53, 0.12))], device))
    )


@pytest.mark.parametrize("left", [0.0, 0.5, 0.996])
def test_objects_at_the_same_bearing_get_distinct_pixels(device, left):
    camera = make_rectified_camera(pitch=0)
    boxes = [project_box(camera, make_person(x, 0)) for x in (6, 9, 13, 19, 28)]
    boxes = [("person", (left, top, left + 0.004, bottom)) for _, top, _, bottom in boxes]
    [layer] = make_box_features(camera, boxes, device).layers
    assert len(layer.pixels.unique()) == len(layer.pixels) == 5
    assert 0 <= layer.pixels.min() <= layer.pixels.max() < layer.frustum.rows * layer.frustum.columns
    assert layer.pixels.dtype == torch.int32
