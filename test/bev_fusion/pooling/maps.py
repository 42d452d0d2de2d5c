"""Random scatter maps, and the float64 reference that every pooling path is compared with."""

import math

import torch

from bev_fusion.pooling import ScatterMap, VoxelGrid, map_from_rays
from bev_fusion.pooling.points import compute_intervals

DEPTH_SHAPE = (2, 3, 7, 5, 6)
BEV_SHAPE = (2, 2, 9, 11)


def make_random_map(point_count, cell_count=None, seed=0, depth_shape=DEPTH_SHAPE, bev_shape=BEV_SHAPE):
    """Return a map of independent random ranks, with duplicates, in `cell_count` of the grid's cells."""
    generator = torch.Generator().manual_seed(seed)

    def sample_indices(limit):
        return torch.randint(limit, (point_count,), generator=generator)

    occupied_cells = torch.randperm(math.prod(bev_shape), generator=generator)[:cell_count]
    ranks_bev = occupied_cells[sample_indices(len(occupied_cells))].sort().values
    depth_count = math.prod(depth_shape)
    arrays = (
        sample_indices(depth_count),
        sample_indices(depth_count // depth_shape[2]),
        ranks_bev,
        *compute_intervals(ranks_bev),
    )
    return ScatterMap(*arrays, depth_shape=depth_shape, bev_shape=bev_shape)


def make_camera_ring(batch=2, cameras=3, rows=12, columns=20):
    """Return the rays and poses of outward-facing pinhole cameras 1.5 m above the ground."""
    ray_y, ray_x = torch.meshgrid(
        torch.linspace(-0.3, 0.4, rows), torch.linspace(-0.7, 0.7, columns), indexing="ij"
    )
    rays = torch.stack([ray_x, ray_y, torch.ones_like(ray_y)], -1).expand(batch, cameras, -1, -1, -1)
    poses = []
    for yaw in torch.linspace(0.1, 5, batch * cameras).tolist():
        sin, cos = math.sin(yaw), math.cos(yaw)
        poses.append([[sin, 0, cos, 0.3], [-cos, 0, sin, -0.2], [0, -1, 0, 1.5], [0, 0, 0, 1]])
    return rays, torch.tensor(poses).view(batch, cameras, 4, 4)


def make_camera_map(bins=23, **sizes):
    grid = VoxelGrid((-9.0, -7.0, -1.0), (0.5, 0.5, 2.0), (37, 29, 2))
    return map_from_rays(*make_camera_ring(**sizes), torch.linspace(1, 10, bins), grid)


def make_mixed_map():
    """Return a map with every type of tile: single-warp, multi-warp, and split across blocks."""
    lengths = torch.tensor([2] * 150 + [6] * 32 + [12] * 32 + [40] * 16 + [3000, 1, 1, 1500])
    ranks_bev = torch.arange(len(lengths)).repeat_interleave(lengths)
    generator = torch.Generator().manual_seed(0)
    ranks_depth = torch.randint(math.prod(DEPTH_SHAPE), ranks_bev.shape, generator=generator)
    ranks_feat = ranks_bev // 16 * 12  # an image column for each tile
    arrays = (ranks_depth, ranks_feat, ranks_bev, *compute_intervals(ranks_bev))
    return ScatterMap(*arrays, depth_shape=DEPTH_SHAPE, bev_shape=BEV_SHAPE)


MAP_FACTORIES = {
    "empty": lambda: make_random_map(0),
    "one point": lambda: make_random_map(1, bev_shape=(2, 2, 30, 31)),
    "one long interval": lambda: make_random_map(20_000, cell_count=1),
    "random": lambda: make_random_map(3000, cell_count=250),
    "mixed": make_mixed_map,
    "many bins": lambda: make_camera_map(bins=600, batch=1, cameras=1, rows=3, columns=5),
    "cameras": make_camera_map,
}


def make_random_inputs(scatter_map, channels, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    depth = torch.randn(scatter_map.depth_shape, generator=generator).softmax(2)
    feat = torch.randn(*scatter_map.pixel_shape, channels, generator=generator)
    return depth.to(scatter_map.device, dtype), feat.to(scatter_map.device, dtype)


def compute_reference_pool(scatter_map, depth, feat):
    ranks_depth, ranks_feat, ranks_bev = (array.cpu().long() for array in scatter_map.arrays[:3])
    terms = depth.cpu().double().flatten()[ranks_depth, None] * feat.cpu().double().flatten(0, 3)[ranks_feat]
    out = terms.new_zeros(scatter_map.cell_count, feat.shape[-1]).index_add(0, ranks_bev, terms)
    return out.view(*scatter_map.bev_shape, -1)


def make_bare_arguments(scatter_map, channels):
    """Return `bev_pool`'s arguments after `feat`, as copies that no `ScatterMap` owns."""
    arrays = [array.clone() for array in scatter_map.arrays]
    return *arrays[:3], (*scatter_map.bev_shape, channels), *arrays[3:]


def assert_matches_reference(out, expected):
    """Assert that each value is within 1e-2 plus 1 ULP, and the error norm within the dtype's precision."""
    epsilon = torch.finfo(out.dtype).eps
    out = out.cpu().double()
    torch.testing.assert_close(out, expected, atol=1e-2, rtol=epsilon)
    assert (out - expected).norm() <= max(epsilon, 2e-5) * expected.norm()
