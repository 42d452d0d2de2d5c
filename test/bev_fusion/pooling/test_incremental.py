import math

import pytest
import torch

from bev_fusion.pooling import IncrementalPool, ScatterMap, pool
from delta_perception.errors import InputError
from test.bev_fusion.pooling.maps import MAP_FACTORIES, make_camera_map, make_random_inputs, make_random_map


def make_ray_aligned(scatter_map):
    """Return a map with the same cells, pixels and bins, with each depth read from the point's pixel."""
    image_size, pixels = scatter_map.bin_stride, scatter_map.ranks_feat
    planes = pixels // image_size * scatter_map.bin_count + scatter_map.compute_bin_indices(
        scatter_map.ranks_depth
    )
    shapes = {"depth_shape": scatter_map.depth_shape, "bev_shape": scatter_map.bev_shape}
    return ScatterMap(planes * image_size + pixels % image_size, *scatter_map.arrays[1:], **shapes)


def compute_changed_cells(scatter_map, changed):
    cells = torch.zeros(scatter_map.cell_count, dtype=torch.bool, device=changed.device)
    cells[scatter_map.ranks_bev[changed.flatten()[scatter_map.ranks_feat]]] = True
    return cells.view(scatter_map.bev_shape)


def make_random_mask(scatter_map, changed_fraction, seed):
    noise = torch.rand(scatter_map.pixel_shape, generator=torch.Generator().manual_seed(seed))
    return (noise < changed_fraction).to(scatter_map.device)


@pytest.mark.parametrize(("dtype", "channels"), [(torch.float16, 80), (torch.float32, 83)], ids=str)
@pytest.mark.parametrize("name", MAP_FACTORIES)
def test_each_frame_is_bit_identical_to_full_pass_and_reports_changed_cells(device, name, dtype, channels):
    scatter_map = make_ray_aligned(MAP_FACTORIES[name]()).to(device)
    depth, feat = make_random_inputs(scatter_map, channels, dtype)
    incremental = IncrementalPool(scatter_map)
    assert incremental(depth, feat, make_random_mask(scatter_map, 0, 0))[1].all()
    for seed, changed_fraction in enumerate([0.02, 0.5, 0, 1, 0.1], start=1):
        changed = make_random_mask(scatter_map, changed_fraction, seed)
        new_depth, new_feat = make_random_inputs(scatter_map, channels, dtype, seed)
        feat = torch.where(changed[..., None], new_feat, feat)
        depth = torch.where(changed[:, :, None], new_depth, depth)
        grid, cells = incremental(depth, feat, changed.flatten(0, 1))
        assert torch.equal(grid, pool(scatter_map, depth, feat))
        assert torch.equal(cells, compute_changed_cells(scatter_map, changed))


@pytest.mark.parametrize("name", ["cameras", "mixed"])
def test_unchanged_cells_are_not_recomputed_until_reset(device, name):
    scatter_map = make_ray_aligned(MAP_FACTORIES[name]()).to(device)
    depth, feat = make_random_inputs(scatter_map, 80, torch.float16)
    changed = make_random_mask(scatter_map, 0.1, 0)
    incremental = IncrementalPool(scatter_map, kernel="streaming")
    before, _ = incremental(depth, feat, changed)
    after, cells = incremental(depth, -feat, changed)
    assert torch.equal(after[~cells], before[~cells])
    assert not torch.equal(after, before)
    incremental.reset()
    assert torch.equal(incremental(depth, -feat, changed)[0], pool(scatter_map, depth, -feat))


def test_nan_does_not_persist_into_next_frame(device):
    scatter_map = make_camera_map().to(device)
    depth, feat = make_random_inputs(scatter_map, 80, torch.float16)
    changed = make_random_mask(scatter_map, 0.01, 0)
    incremental = IncrementalPool(scatter_map)
    finite_grid, _ = incremental(depth, feat, changed)
    non_finite_grid, cells = incremental(depth, feat.masked_fill(changed[..., None], math.nan), changed)
    assert torch.equal(non_finite_grid.isnan().any(-1), cells)
    assert torch.equal(incremental(depth, feat, changed)[0], finite_grid)


def test_new_scale_or_channel_count_recomputes_every_cell(device):
    scatter_map = make_camera_map().to(device)
    incremental, empty_mask = IncrementalPool(scatter_map), make_random_mask(scatter_map, 0, 0)
    for channels, scale in [(13, 1.0), (13, 0.5), (80, 0.5)]:
        depth, feat = make_random_inputs(scatter_map, channels)
        grid, _ = incremental(depth, feat, empty_mask, feat_scale=scale)
        assert torch.equal(grid, pool(scatter_map, depth, feat, feat_scale=scale))


def test_map_that_is_not_ray_aligned_is_rejected():
    with pytest.raises(InputError, match="different pixels"):
        IncrementalPool(make_random_map(100))


def test_mask_with_wrong_shape_is_rejected():
    scatter_map = make_camera_map()
    with pytest.raises(InputError, match="change mask"):
        IncrementalPool(scatter_map)(
            *make_random_inputs(scatter_map, 4), make_random_mask(scatter_map, 1, 0).mT
        )


@pytest.mark.gpu
def test_cuda_graph_replay_uses_updated_mask():
    scatter_map = make_camera_map().to("cuda")
    depth, feat = make_random_inputs(scatter_map, 80, torch.float16)
    incremental, changed = IncrementalPool(scatter_map), make_random_mask(scatter_map, 0, 0)
    for _ in range(2):
        incremental(depth, feat, changed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        grid, cells = incremental(depth, feat, changed, copy=False)
    for seed in range(3):
        changed.copy_(make_random_mask(scatter_map, 0.05, seed))
        feat[changed] += 1
        graph.replay()
        assert torch.equal(grid, pool(scatter_map, depth, feat))
        assert torch.equal(cells, compute_changed_cells(scatter_map, changed))


@pytest.mark.gpu
def test_changed_tasks_beyond_resident_block_limit_are_recomputed():
    sizes = {"depth_shape": (1, 2, 4, 40, 50), "bev_shape": (1, 1, 500, 500)}
    scatter_map = make_ray_aligned(make_random_map(400_000, **sizes)).to("cuda")
    depth, feat = make_random_inputs(scatter_map, 80, torch.float16)
    incremental = IncrementalPool(scatter_map)
    for seed, changed_fraction in enumerate([0, 0.001, 0.02, 1]):
        changed = make_random_mask(scatter_map, changed_fraction, seed)
        feat[changed] += 1
        assert torch.equal(incremental(depth, feat, changed)[0], pool(scatter_map, depth, feat))
