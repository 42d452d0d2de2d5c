"""Pooling that recomputes only the cells that changed pixels contribute to."""

import torch
from torch import Tensor

from bev_fusion.pooling import cpu
from bev_fusion.pooling.forward import promote_dtypes
from bev_fusion.pooling.operators import validate_layer
from bev_fusion.pooling.points import is_ray_aligned
from bev_fusion.pooling.scatter_map import ScatterMap
from bev_fusion.pooling.tiles import ChangeMasks, KernelChoice, TiledPass
from bev_fusion.pooling.variants import get_output_dtype
from delta_perception.errors import InputError


class IncrementalPool:
    """Pools one layer and retains its grid. Each result is bit-identical to `pool` on the same inputs.

    For inference only. After two calls it can be captured in a CUDA graph.
    """

    def __init__(self, scatter_map: ScatterMap, *, kernel: KernelChoice = "auto") -> None:
        if not scatter_map.get_cached(is_ray_aligned):
            raise InputError(
                "This map has points whose depth and features come from different pixels, so a pixel mask "
                "cannot identify the changed cells. Use pool()."
            )
        self._map = scatter_map
        self._kernel = kernel
        self._layout: tuple[torch.dtype, int] | None = None
        self._scale: float | None = None

    def reset(self) -> None:
        """Make the next call recompute every cell, in the same buffers."""
        self._scale = None

    @torch.no_grad()
    def __call__(
        self,
        depth: Tensor,
        feat: Tensor,
        changed: Tensor,
        *,
        depth_scale: float = 1.0,
        feat_scale: float = 1.0,
        copy: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Return the grid, [batch, z, y, x, channel], and its recomputed cells, bool [batch, z, y, x].

        depth, feat: the full layer, as for `pool`.
        changed: bool [batch, camera, row, column], or [batch * camera, row, column] as the engine returns it.
            It must include every pixel whose depth or features differ from the previous call's.
        copy: False returns views of the state, which must not be modified and are valid until the next call.
        The first call computes every cell, as does a call with a different dtype, channel count or scale.
        """
        depth, feat = promote_dtypes(depth, feat)
        validate_layer(self._map, depth, feat, self._kernel)
        self._validate_mask(changed)
        if self._layout != (feat.dtype, feat.shape[-1]):
            self._allocate_buffers(feat.dtype, feat.shape[-1])
        scale = float(depth_scale * feat_scale)
        if scale == self._scale:
            changed_cells = self._pool_changed_cells(depth, feat, scale, changed)
        else:
            changed_cells = self._pool_all_cells(depth, feat, scale)
        self._scale = scale
        return (self._grid.clone(), changed_cells.clone()) if copy else (self._grid, changed_cells)

    def _allocate_buffers(self, dtype: torch.dtype, channels: int) -> None:
        shape, device = self._map.bev_shape, self._map.device
        with torch.inference_mode(False):
            self._grid = torch.empty((*shape, channels), dtype=get_output_dtype(dtype), device=device)
            if self._grid.is_cuda:
                self._change_masks = ChangeMasks(self._map)
                self._partial_sums = self._map.get_cached(TiledPass).allocate_partial_sums(channels)
        self._layout, self._scale = (dtype, channels), None

    def _pool_all_cells(self, depth: Tensor, feat: Tensor, scale: float) -> Tensor:
        if feat.is_cuda:
            self._map.get_cached(TiledPass).pool_all_cells(
                depth, feat, self._grid, self._partial_sums, scale, self._kernel
            )
        else:
            self._grid.copy_(cpu.pool_all_cells(self._map, depth, feat, scale))
        return torch.ones(self._map.bev_shape, dtype=torch.bool, device=feat.device)

    def _pool_changed_cells(self, depth: Tensor, feat: Tensor, scale: float, changed: Tensor) -> Tensor:
        if not feat.is_cuda:
            return cpu.pool_changed_cells(self._map, depth, feat, scale, changed, self._grid)
        tiled_pass = self._map.get_cached(TiledPass)
        tiled_pass.pool_changed_cells(
            depth, feat, self._grid, self._partial_sums, scale, self._kernel, changed, self._change_masks
        )
        return self._change_masks.cells

    def _validate_mask(self, changed: Tensor) -> None:
        batch, cameras, rows, columns = self._map.pixel_shape
        has_valid_shape = changed.shape in (self._map.pixel_shape, (batch * cameras, rows, columns))
        if not has_valid_shape or changed.dtype != torch.bool or changed.device != self._map.device:
            raise InputError(
                f"The change mask is {changed.dtype} {tuple(changed.shape)} on {changed.device}. "
                f"Give torch.bool {self._map.pixel_shape} on {self._map.device}."
            )
