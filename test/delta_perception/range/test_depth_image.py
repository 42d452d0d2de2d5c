import numpy as np
import pytest

from delta_perception.cameras import Intrinsics
from delta_perception.range.depth_image import compute_optical_rays, unproject_depth


def test_unprojected_points_project_to_their_pixels():
    intrinsics = Intrinsics(8, 6, 10.0, 11.0, 3.5, 2.5, distortion=(-0.1, 0.01, 0.002, -0.001, 0.0))
    depth = np.linspace(1, 5, 48).reshape(6, 8)
    points = unproject_depth(compute_optical_rays(intrinsics), depth[..., None])
    np.testing.assert_array_equal(points[..., 2], depth)
    np.testing.assert_allclose(intrinsics.project_points(points), np.mgrid[:8, :6].T, atol=1e-3)


@pytest.mark.parametrize("invalid_depth", [0, -1, np.nan, np.inf])
def test_invalid_depth_gives_nan_and_float32_is_preserved(invalid_depth):
    points = unproject_depth(np.ones((3, 2), np.float32), np.array([2, invalid_depth], np.float32))
    np.testing.assert_array_equal(points, np.array([[2, np.nan]] * 3, np.float32), strict=True)
