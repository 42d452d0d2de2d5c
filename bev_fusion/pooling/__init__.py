"""BEVPoolV3: `out[ranks_bev[p]] += depth[ranks_depth[p]] * feat[ranks_feat[p]]` over a map's points."""

from bev_fusion.pooling.builder import Rounding, VoxelGrid, map_from_points, map_from_rays
from bev_fusion.pooling.camera_map import map_from_cameras
from bev_fusion.pooling.forward import bev_pool, pool
from bev_fusion.pooling.incremental import IncrementalPool
from bev_fusion.pooling.pixels import pool_pixels
from bev_fusion.pooling.scatter_map import ScatterMap

__all__ = [
    "IncrementalPool",
    "Rounding",
    "ScatterMap",
    "VoxelGrid",
    "bev_pool",
    "map_from_cameras",
    "map_from_points",
    "map_from_rays",
    "pool",
    "pool_pixels",
]
