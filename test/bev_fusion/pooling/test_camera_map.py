import cv2
import numpy as np
import pytest
import torch

from bev_fusion.pooling import VoxelGrid, map_from_cameras
from delta_perception.cameras import Camera, Intrinsics
from delta_perception.cameras.camera import to_pose

GROUND_FROM_CAMERA = np.array([[0, 0, 1, 0.2], [-1, 0, 0, 0.1], [0, -1, 0, 1.0], [0, 0, 0, 1]])
PINHOLE = Intrinsics(640, 480, 500, 510, 325, 236, "plumb_bob", (-0.2, 0.05, 0.01, -0.008, 0))
FISHEYE = Intrinsics(640, 480, 290, 295, 318, 243, "equidistant", (0.02, -0.01, 0.003, 0))
COARSE_GRID = VoxelGrid((-6.0, -6.0, -6.0), (1, 1, 12), (12, 12, 1))


def build_map(intrinsics, grid, device="cpu", **options):
    camera = Camera(
        name="front",
        intrinsics=intrinsics,
        ground_from_camera=to_pose(GROUND_FROM_CAMERA),
        ground_frame="map",
    )
    return map_from_cameras([camera], (6, 8), torch.tensor([2.0, 4.0], device=device), grid, **options)


@pytest.mark.parametrize(("intrinsics", "depth_along"), [(PINHOLE, "axis"), (FISHEYE, "ray")])
def test_opencv_reprojects_each_cell_onto_its_pixel(device, intrinsics, depth_along):
    grid = VoxelGrid((-1.0, -5.0, -4.0), (0.025, 0.025, 0.025), (240, 400, 400))
    scatter_map = build_map(intrinsics, grid, device, depth_along=depth_along)
    assert scatter_map.device.type == device.type
    assert scatter_map.point_count == 2 * 6 * 8
    ranks_depth, _, ranks_bev = (array.cpu().numpy() for array in scatter_map.arrays[:3])
    cells = np.stack(np.unravel_index(ranks_bev, scatter_map.bev_shape[1:])[::-1], -1)
    points = ((cells + 0.5) * 0.025 + grid.corner_m - GROUND_FROM_CAMERA[:3, 3]) @ GROUND_FROM_CAMERA[:3, :3]
    project = cv2.fisheye.projectPoints if intrinsics is FISHEYE else cv2.projectPoints
    pixels = project(
        points[None],
        np.zeros(3),
        np.zeros(3),
        intrinsics.matrix.astype(float),
        np.array(intrinsics.distortion),
    )[0]
    bins, rows, columns = np.unravel_index(ranks_depth, (2, 6, 8))
    residuals = pixels.reshape(-1, 2) - (np.stack([columns, rows], -1) * 80 + 39.5)
    assert abs(residuals[bins == 1]).max() < 2.5
    depths = points[:, 2] if depth_along == "axis" else np.linalg.norm(points, axis=-1)
    np.testing.assert_allclose(depths, 2 + 2 * bins, atol=0.025)


def test_points_behind_fisheye_require_depth_along_ray():
    wide_fisheye = Intrinsics(640, 480, 170, 170, 320, 240, "equidistant")
    has_points_behind = [
        bool((build_map(wide_fisheye, COARSE_GRID, depth_along=depth_along).ranks_bev % 12 < 6).any())
        for depth_along in ("axis", "ray")
    ]
    assert has_points_behind == [False, True]


def test_pixels_with_non_invertible_distortion_are_excluded():
    non_monotonic = Intrinsics(640, 480, 400, 400, 320, 240, "plumb_bob", (-0.4,))
    pixels = build_map(non_monotonic, COARSE_GRID).ranks_feat.unique().tolist()
    assert 3 * 8 + 4 in pixels
    assert 0 not in pixels
