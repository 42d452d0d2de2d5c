import copy
import math
import subprocess
import sys

import pytest
import torch

import bev_fusion
from bev_fusion.pooling import pool, pool_pixels
from delta_perception.errors import InputError
from test.bev_fusion.pooling.maps import (
    MAP_FACTORIES,
    assert_matches_reference,
    compute_reference_pool,
    make_bare_arguments,
    make_camera_map,
    make_random_inputs,
    make_random_map,
)

FP8 = torch.float8_e4m3fn
LAYERS = [
    *((torch.float16, channels) for channels in (1, 13, 32, 80, 81, 256)),
    *((torch.float32, channels) for channels in (13, 80)),
    (torch.bfloat16, 80),
]


@pytest.mark.parametrize(("dtype", "channels"), LAYERS, ids=str)
@pytest.mark.parametrize("name", MAP_FACTORIES)
def test_pooling_matches_float64_reference(device, name, channels, dtype):
    scatter_map = MAP_FACTORIES[name]().to(device)
    depth, feat = make_random_inputs(scatter_map, channels, dtype)
    expected = compute_reference_pool(scatter_map, depth, feat)
    out = pool(scatter_map, depth, feat)
    assert out.dtype == dtype
    assert_matches_reference(out, expected)
    assert not out.cpu()[expected == 0].any()
    bare_out = bev_fusion.bev_pool(depth, feat, *make_bare_arguments(scatter_map, channels))
    assert_matches_reference(bare_out, expected.permute(0, 4, 1, 2, 3))


@pytest.mark.parametrize("channels", [13, 80])
@pytest.mark.parametrize("name", ["cameras", "mixed"])
def test_fp8_matches_reference_on_dequantised_inputs(device, name, channels):
    scatter_map = MAP_FACTORIES[name]().to(device)
    depth, feat = make_random_inputs(scatter_map, channels)
    depth_scale, feat_scale = float(depth.max()) / 448, float(feat.abs().max()) / 448
    depth, feat = (depth / depth_scale).to(FP8), (feat / feat_scale).to(FP8)
    out = pool(scatter_map, depth, feat, depth_scale=depth_scale, feat_scale=feat_scale)
    assert out.dtype == torch.float16
    assert_matches_reference(out, compute_reference_pool(scatter_map, depth, feat) * depth_scale * feat_scale)


def test_every_fp8_value_is_read_exactly(device):
    scatter_map = make_random_map(1, depth_shape=(1, 1, 1, 1, 1), bev_shape=(1, 1, 1, 1)).to(device)
    feat = torch.arange(256, dtype=torch.uint8, device=device).view(FP8).view(1, 1, 1, 1, -1)
    out = pool(scatter_map, torch.ones(1, 1, 1, 1, 1, device=device).to(FP8), feat)
    torch.testing.assert_close(out, feat.half(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["cameras", "mixed"])
def test_results_are_bit_identical_across_runs_and_kernels(device, name):
    scatter_map = MAP_FACTORIES[name]().to(device)
    depth, feat = make_random_inputs(scatter_map, 80, torch.float16)
    resident_out = pool(scatter_map, depth, feat, kernel="resident")
    assert torch.equal(resident_out, pool(scatter_map, depth, feat, kernel="streaming"))
    assert torch.equal(resident_out, pool(scatter_map, depth, feat, kernel="general"))
    assert torch.equal(resident_out, pool(copy.deepcopy(scatter_map), depth, feat))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_non_finite_value_propagates_only_to_its_cells(device, dtype):
    scatter_map = make_camera_map().to(device)
    depth, feat = make_random_inputs(scatter_map, 80, dtype)
    finite_out = pool(scatter_map, depth, feat)
    feat[0, 0, 0, 0, 3], feat[0, 1, 5, 7], feat[1, 2, 6, 9, 70] = math.nan, math.inf, -math.inf
    depth[1, 0, 4, 5, 5] = math.nan
    finite = compute_reference_pool(scatter_map, depth, feat).isfinite().to(device)
    out = pool(scatter_map, depth, feat)
    assert not finite.all()
    assert torch.equal(out.isfinite(), finite)
    assert torch.equal(out[finite], finite_out[finite])


def test_unaligned_inputs_are_supported(device):
    scatter_map = make_camera_map().to(device)
    depth, feat = make_random_inputs(scatter_map, 80, torch.float16)
    unaligned_feat = torch.cat([feat.new_zeros(1), feat.flatten()])[1:].view_as(feat)
    assert_matches_reference(
        pool(scatter_map, depth, unaligned_feat), compute_reference_pool(scatter_map, depth, feat)
    )


@pytest.mark.parametrize("count", [0, 1, 40])
@pytest.mark.parametrize("name", MAP_FACTORIES)
def test_pool_pixels_matches_zero_filled_dense_layer(device, name, count):
    scatter_map = MAP_FACTORIES[name]().to(device)
    depth, feat = make_random_inputs(scatter_map, 5)
    pixels = torch.randperm(scatter_map.pixel_count, generator=torch.Generator().manual_seed(1))[:count]
    pixel_mask = torch.zeros(scatter_map.pixel_count).index_fill(0, pixels, 1).view(scatter_map.pixel_shape)
    out = pool_pixels(
        scatter_map, pixels, depth.movedim(2, -1).flatten(0, 3)[pixels], feat.flatten(0, 3)[pixels]
    )
    assert_matches_reference(
        out,
        compute_reference_pool(
            scatter_map, depth.cpu() * pixel_mask[:, :, None], feat.cpu() * pixel_mask[..., None]
        ),
    )


@pytest.mark.parametrize(
    ("pixels", "message"), [([3, 3], "twice"), ([-1, 2], "from -1"), ([0, 180], "has 180")]
)
def test_duplicate_or_out_of_range_pixels_are_rejected(pixels, message):
    with pytest.raises(InputError, match=message):
        pool_pixels(make_random_map(10), torch.tensor(pixels), torch.ones(2, 7), torch.ones(2, 4))


def test_bev_pool_returns_channels_first_like_bev_pool_v2(device):
    scatter_map = make_camera_map().to(device)
    depth, feat = make_random_inputs(scatter_map, 6)
    feat = feat.movedim(-1, 2).contiguous().movedim(2, -1)  # BEVDet passes a permuted view
    arrays = scatter_map.arrays
    out = bev_fusion.bev_pool(depth, feat, *arrays[:3], (*scatter_map.bev_shape, 6), *arrays[3:])
    assert out.is_contiguous()
    assert_matches_reference(out, compute_reference_pool(scatter_map, depth, feat).permute(0, 4, 1, 2, 3))


def test_invalid_shape_dtype_or_kernel_is_rejected():
    scatter_map = make_random_map(10)
    depth, feat = make_random_inputs(scatter_map, 4)
    with pytest.raises(InputError, match="Rebuild the map"):
        pool(scatter_map, depth[:, :, 1:], feat)
    with pytest.raises(InputError, match="Rebuild the map"):
        pool(scatter_map, depth, feat.movedim(-1, 2))
    with pytest.raises(InputError, match="floating-point"):
        pool(scatter_map, depth, feat.long())
    with pytest.raises(InputError, match="e4m3fn"):
        pool(scatter_map, depth.to(torch.float8_e5m2), feat.to(torch.float8_e5m2))
    with pytest.raises(InputError, match="resident, streaming"):
        pool(scatter_map, depth, feat, kernel="fastest")


def test_bev_pool_is_imported_lazily_and_without_ros_or_cupy():
    program = (
        "import sys, bev_fusion; assert 'torch' not in sys.modules; bev_fusion.bev_pool;"
        "assert not {'rclpy', 'cupy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
