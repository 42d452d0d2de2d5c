"""The occupancy layer of range measurements."""

import cv2
import torch

from bev_fusion.grid import Grid
from bev_fusion.layout import LayerGeometry, PolarGridMap
from bev_fusion.occupancy.layers import OccupancyEvidence, OccupancyInput, RangeMeasurement
from bev_fusion.occupancy.warp import warp_mask


class RangeLayer:
    """Marks the obstacles and the free cells that depth images measure.

    A cell is free if it has floor points, at least as many as points without depth, and no edge point (a
    drop-off or a protrusion).
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._maps: dict[str, tuple[LayerGeometry, Grid, PolarGridMap]] = {}

    def update_evidence(self, evidence: OccupancyEvidence, inputs: OccupancyInput) -> None:
        grid, measurements = inputs.grid, inputs.range_measurements
        if not measurements:
            return
        # Pooled per sensor, so that one sensor's depth hole does not cancel another sensor's floor.
        pooled = [self._pool_surfaces(name, measurement, grid) for name, measurement in measurements.items()]
        floors, hits, holes, edges = torch.stack(pooled, 1).unbind()
        masks = torch.stack([(floors >= holes.clamp(min=1)) & (edges == 0), hits > 0], 1)
        host_masks = masks.contiguous().cpu().numpy()
        for measurement, (is_free, is_hit) in zip(measurements.values(), host_masks, strict=True):
            if (motion := measurement.current_from_previous) is not None:
                is_free = warp_mask(is_free, grid, motion, cv2.INTER_NEAREST)
                is_hit = warp_mask(is_hit, grid, motion, cv2.INTER_LINEAR)
            evidence.free.append(is_free)
            evidence.static.append(is_hit)

    def _pool_surfaces(self, name: str, measurement: RangeMeasurement, grid: Grid) -> torch.Tensor:
        """Return `[surface, row, column]`: the count of polar-grid points of each surface in each cell."""
        layer = measurement.layer
        geometry = measurement.camera, layer.frustum
        if name not in self._maps or self._maps[name][:2] != (geometry, grid):
            self._maps[name] = geometry, grid, PolarGridMap([geometry], grid, self._device)
        return self._maps[name][2].pool_layers({0: layer}, layer.context.numpy())
