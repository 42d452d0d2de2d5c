from dataclasses import replace

import cv2
import numpy as np
import pytest

from delta_perception.errors import InputError
from test.support.scenes import INTRINSICS

POINTS = np.random.default_rng(0).uniform((-1.5, -1, 3), (1.5, 1, 5), (50, 3))


@pytest.mark.parametrize(
    ("model", "distortion"),
    [
        ("plumb_bob", (-0.23, 0.15, 0.002, -0.004, -0.08)),
        ("rational_polynomial", (0.5, -0.1, 0.001, 0.003, 0.02, 0.8, -0.05, 0.01)),
        ("equidistant", (-0.02, 0.05, -0.04, 0.01)),
    ],
)
def test_projection_equals_opencv(model, distortion):
    project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    expected, _ = project(POINTS[None], np.zeros(3), np.zeros(3), INTRINSICS.matrix, np.array(distortion))
    intrinsics = replace(INTRINSICS, model=model, distortion=distortion)
    np.testing.assert_allclose(intrinsics.project_points(POINTS), expected.reshape(-1, 2), atol=1e-6)


def test_points_outside_the_distortion_domain_project_to_nan():
    intrinsics = replace(INTRINSICS, distortion=(-0.232, 0.152, 0, 0, -0.088))
    outside_point = np.array([[1.55, 0, 1.0]])
    opencv_pixels, _ = cv2.projectPoints(
        outside_point, np.zeros(3), np.zeros(3), intrinsics.matrix, np.array(intrinsics.distortion)
    )
    assert 0 < opencv_pixels[0, 0, 0] < intrinsics.width
    assert np.isnan(intrinsics.project_points(np.array([outside_point[0], [0.1, 0, -1]]))).all()


def test_scaled_intrinsics_scale_the_projection():
    np.testing.assert_allclose(
        INTRINSICS.match_image_size(320, 240).project_points(POINTS) + 0.5,
        (INTRINSICS.project_points(POINTS) + 0.5) / 2,
    )


def test_different_aspect_ratio_is_rejected():
    with pytest.raises(InputError, match=r"640x360.*640x480"):
        INTRINSICS.match_image_size(640, 360)
