import pytest
import torch

from bev_fusion.pooling import ScatterMap
from delta_perception.errors import InputError

VALID_ARRAYS = {
    "ranks_depth": [0, 4, 1, 6],
    "ranks_feat": [0, 0, 1, 2],
    "ranks_bev": [0, 0, 3, 3],
    "interval_starts": [0, 2],
    "interval_lengths": [2, 2],
}


def build_map(device="cpu", depth_shape=(1, 1, 2, 2, 2), bev_shape=(1, 1, 2, 2), **overrides):
    arrays = {
        name: torch.as_tensor(values, device=device) for name, values in (VALID_ARRAYS | overrides).items()
    }
    return ScatterMap(**arrays, depth_shape=depth_shape, bev_shape=bev_shape)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ranks_depth": [0, 8, 1, 6]}, "ranks_depth holds 8, outside 0 to 7"),
        ({"ranks_depth": [0, 2**32, 1, 6]}, "ranks_depth holds 4294967296"),
        ({"ranks_feat": [0, -1, 1, 2]}, "ranks_feat holds -1"),
        ({"ranks_feat": [0, 4, 1, 2]}, "ranks_feat holds 4"),
        ({"ranks_bev": [0, 0, 4, 4]}, "ranks_bev holds 4"),
        ({"ranks_bev": [3, 3, 0, 0]}, "ascending"),
        ({"ranks_bev": [0, 0, 0, 0]}, "do not match"),
        ({"ranks_bev": [0, 1, 3, 3]}, "do not match"),
        ({"interval_starts": [0, 1]}, "do not match"),
        ({"interval_starts": [0, 4]}, "interval_starts holds 4"),
        ({"interval_lengths": [2, 3]}, "do not match"),
        ({"interval_lengths": [2]}, "do not match"),
        ({"ranks_feat": [0, 0, 1]}, "one entry per point"),
        ({"ranks_feat": [0.0, 0, 1, 2]}, "int32 or int64"),
        ({"depth_shape": (64, 6, 512, 128, 128)}, "too large for int32"),
        ({"bev_shape": (1, 1, 2**16, 2**15)}, "too large for int32"),
        ({"bev_shape": (2, 2)}, "batch, z, y, x"),
    ],
)
def test_invalid_map_is_rejected_with_specific_message(device, overrides, message):
    with pytest.raises(InputError, match=message):
        build_map(device, **overrides)


def test_map_is_unaffected_by_later_writes_to_input_arrays():
    ranks = torch.tensor(VALID_ARRAYS["ranks_depth"], dtype=torch.int32)
    scatter_map = build_map(ranks_depth=ranks)
    ranks += 1000
    assert scatter_map.ranks_depth.tolist() == VALID_ARRAYS["ranks_depth"]
