import numpy as np

from bev_fusion.decoders.detection2d.association import associate_observations
from bev_fusion.decoders.detection2d.observations import Observations
from test.support.scenes import make_rectified_camera

CAMERAS = make_rectified_camera(position=(-10, 0, 2)), make_rectified_camera(position=(0, -10, 2), yaw=90)


def make_observations(*entries):
    """Each entry is a camera index, a class id, x and y. The range sigma is large, the lateral one small."""
    rows = []
    for camera, class_id, *position in entries:
        x, y = position - CAMERAS[camera].position[:2]
        bearing = np.arctan2(y, x) - CAMERAS[camera].heading_rad
        rows.append([*np.eye(2)[class_id], bearing, np.hypot(x, y), 2.0, 0.1, 0.5, 0.5, 1.7, 0])
    return Observations.from_context(np.array(rows), np.array([entry[0] for entry in entries]), CAMERAS)


def group_observations(observations, peaks):
    members = associate_observations(
        observations, np.array(peaks, float).reshape(-1, 2), np.zeros(len(peaks), int)
    )
    return sorted(np.flatnonzero(row).tolist() for row in members)


def test_peak_associates_observations_with_large_range_errors():
    observations = make_observations((0, 0, 1.5, 0), (1, 0, 0, -1))
    assert group_observations(observations, [(0, 0)]) == [[0, 1]]
    np.testing.assert_allclose(observations.fuse_positions(np.ones((1, 2))), [(0, 0)], atol=0.01)


def test_intersection_of_rays_of_different_objects_is_not_an_object():
    observations = make_observations((0, 0, 0, 0), (0, 0, 2, 1.5), (1, 0, 0, 0), (1, 0, 2, 1.5))
    assert group_observations(observations, [(1.74, 0), (0, 1.25), (0, 0), (2, 1.5)]) == [[0, 2], [1, 3]]


def test_observations_of_one_camera_or_different_classes_are_not_merged():
    assert group_observations(
        make_observations((0, 0, 0.05, 0.05), (0, 0, 0.1, 0.1), (1, 1, 0.1, 0.1)), []
    ) == [[0], [1], [2]]
