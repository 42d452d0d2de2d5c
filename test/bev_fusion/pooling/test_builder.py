import itertools
import math

import pytest
import torch

from bev_fusion.pooling import VoxelGrid, map_from_points, map_from_rays
from delta_perception.errors import InputError
from test.bev_fusion.pooling.maps import make_camera_ring

GRID = VoxelGrid((-4.0, -3.0, -1.0), (0.5, 0.75, 2.0), (17, 7, 2))


@pytest.mark.parametrize(("rounding", "to_index"), [("floor", math.floor), ("truncate", math.trunc)])
def test_each_point_is_assigned_to_its_enclosing_cell(device, rounding, to_index):
    rays, poses = (tensor.double() for tensor in make_camera_ring(rows=3, columns=4))
    depths = torch.arange(1, 6, 0.7, dtype=torch.float64)
    expected = []
    frustum = itertools.product(range(2), range(3), depths, range(3), range(4))
    for rank, (batch, camera, depth, row, column) in enumerate(frustum):
        pose = poses[batch, camera]
        point = (pose[:3, :3] @ (rays[batch, camera, row, column] * depth) + pose[:3, 3]).tolist()
        x, y, z = (to_index((point[i] - GRID.corner_m[i]) / GRID.cell_size_m[i]) for i in range(3))
        if 0 <= x < 17 and 0 <= y < 7 and 0 <= z < 2:
            pixel = ((batch * 3 + camera) * 3 + row) * 4 + column
            expected.append((((batch * 2 + z) * 7 + y) * 17 + x, rank, pixel))

    scatter_map = map_from_rays(rays.to(device), poses, depths, GRID, rounding)
    actual = zip(
        scatter_map.ranks_bev.tolist(),
        scatter_map.ranks_depth.tolist(),
        scatter_map.ranks_feat.tolist(),
        strict=True,
    )
    assert len(expected) > 100
    assert list(actual) == sorted(expected)
    assert scatter_map.bev_shape == (2, 2, 7, 17)


def test_non_finite_and_out_of_range_points_are_excluded(device):
    points = torch.zeros(1, 1, 5, 1, 1, 3, device=device)
    points[0, 0, :4, 0, 0, 0] = torch.tensor([math.nan, math.inf, -math.inf, 1e30])
    assert map_from_points(points, GRID, "truncate").ranks_depth.tolist() == [4]


def test_depth_bins_can_differ_per_camera():
    rays, poses = make_camera_ring()
    depths = torch.tensor([1.0, 2.0]).repeat(2, 3, 1)
    depths[0, 1] = 500
    cameras = map_from_rays(rays, poses, depths, GRID).ranks_feat // (12 * 20)
    assert cameras.unique().tolist() == [0, 2, 3, 4, 5]


def test_frustum_too_large_for_int32_is_rejected_before_allocation():
    rays, poses = make_camera_ring(rows=256, columns=256)
    with pytest.raises(InputError, match="too large for int32"):
        map_from_rays(rays, poses, torch.ones(10_000), GRID)


def test_zero_cell_size_and_unknown_rounding_are_rejected():
    with pytest.raises(InputError, match="cell size"):
        VoxelGrid((0, 0, 0), (1, 0, 1), (1, 1, 1))
    with pytest.raises(InputError, match="floor or truncate"):
        map_from_points(torch.zeros(1, 1, 1, 1, 1, 3), GRID, "nearest")
