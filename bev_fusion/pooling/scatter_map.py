"""A validated scatter map: the depth value, feature row and grid cell of each point to pool.

On a GPU it also has a PoolingPlan, the partition of its points into tasks for the faster tiled kernels.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from bev_fusion.pooling.plan import PoolingPlan
from bev_fusion.pooling.points import ScatterPoints
from delta_perception.cuda import synchronize_stream
from delta_perception.errors import InputError

# Keyed by the address of each map's ranks_bev.
_live_maps: WeakValueDictionary[int, "ScatterMap"] = WeakValueDictionary()


class ScatterMap(ScatterPoints):
    """Points sorted by cell, as five int32 arrays. An interval is one cell's run of points.

    `ranks_depth` indexes the flattened `depth_shape`, [batch, camera, bin, row, column]; `ranks_feat` the
    flattened [batch, camera, row, column]; `ranks_bev` the flattened `bev_shape`, [batch, z, y, x].
    The map stores copies, under those names and as the tuple `arrays`. They must not be modified.
    """

    def __init__(
        self,
        ranks_depth: Tensor,
        ranks_feat: Tensor,
        ranks_bev: Tensor,
        interval_starts: Tensor,
        interval_lengths: Tensor,
        *,
        depth_shape: Sequence[int],
        bev_shape: Sequence[int],
    ) -> None:
        arrays = (ranks_depth, ranks_feat, ranks_bev, interval_starts, interval_lengths)
        points = ScatterPoints(arrays, depth_shape, bev_shape)
        if is_capturing(points.device):
            raise InputError("A map cannot be prepared inside a CUDA graph. Prepare it before the capture.")
        points.validate_values(arrays)
        # Create normal tensors even under inference_mode, so that the map can later be used for training.
        with torch.inference_mode(False):
            super().__init__([array.clone() for array in points.arrays], depth_shape, bev_shape)
        if self.device.type == "cuda":
            self.get_cached(PoolingPlan)
        _live_maps[self.ranks_bev.data_ptr()] = self

    @staticmethod
    def find_owner(
        arrays: Sequence[Tensor], depth_shape: Sequence[int], bev_shape: Sequence[int]
    ) -> "ScatterMap | None":
        """Return the live map that owns `arrays`, if any, for operators that take only tensors."""
        scatter_map = _live_maps.get(arrays[2].data_ptr()) if isinstance(arrays[2], Tensor) else None
        if scatter_map is None or (scatter_map.depth_shape, scatter_map.bev_shape) != (
            tuple(depth_shape),
            tuple(bev_shape),
        ):
            return None
        return scatter_map if all(map(_is_same_tensor, arrays, scatter_map.arrays)) else None

    def to(self, device: torch.device | str) -> "ScatterMap":
        arrays = [array.to(device) for array in self.arrays]
        if arrays[0].device == self.device:
            return self
        return ScatterMap(*arrays, depth_shape=self.depth_shape, bev_shape=self.bev_shape)

    def get_cached[Value](self, factory: Callable[[Any], Value]) -> Value:
        if factory in self._cache or self.device.type != "cuda":
            return super().get_cached(factory)
        if is_capturing(self.device):
            return factory(self)  # uninitialised until the graph is replayed, so it cannot be cached
        result = factory(self)
        synchronize_stream(self.device)  # any stream may use it after this
        self._cache[factory] = result
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(ScatterMap, depth_shape=self.depth_shape, bev_shape=self.bev_shape), self.arrays


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _is_same_tensor(array: Tensor, map_array: Tensor) -> bool:
    return array is map_array or (
        array.dtype == map_array.dtype and array.device == map_array.device and array.is_set_to(map_array)
    )
