"""Converts synthetic voxels to the occupancy grid. Levels are 0.5 m high, and level 1 ends at the ground."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from bev_fusion.decoders.lift_splat.views import GridVisibility
from bev_fusion.decoders.lift_splat.voxels import VoxelPostprocessor
from bev_fusion.result import FREE, OCCUPIED, UNKNOWN
from bev_fusion.settings import FusionSettings
from test.support.lift_splat_models import TINY_VOXELS
from test.support.scenes import make_rectified_camera

CAR, ROAD, EMPTY = range(3)
CONFIG = replace(TINY_VOXELS, heights_m=(-1.0, 5.0), head_settings={"levels": 12, "floor_classes": ["road"]})
VOXEL_COLUMNS = {
    (6, 0): {2: CAR},
    (7, 2.5): {10: CAR},  # a branch, 4 m up
    (7, -2.5): {1: EMPTY},  # a hole
    (9, -3.5): {4: ROAD},  # an embankment
    (0, 6): {2: CAR},  # out of view
}


@pytest.fixture
def voxel_decoder(device):
    visibility = GridVisibility(
        CONFIG, [make_rectified_camera("front"), make_rectified_camera("back", yaw=180)], device
    )
    postprocessor, labels = (
        VoxelPostprocessor(CONFIG, visibility, FusionSettings()),
        torch.full((40 * 48, 12), EMPTY),
    )
    labels[:, 1] = ROAD
    for position, column in VOXEL_COLUMNS.items():
        labels[int(visibility.grid.compute_cell_indices(np.array(position))), list(column)] = torch.tensor(
            list(column.values())
        )
    output = F.one_hot(labels).view(1, 40, 48, -1).permute(0, 3, 1, 2).to(device, torch.half)

    def run_postprocessor(cameras=(0, 1), first_masked_row=16):
        depth = torch.zeros(2, 12, 16, 24, device=device, dtype=torch.half)
        depth[list(cameras), 3, :first_masked_row] = 1
        return postprocessor(output, depth, cameras)

    return run_postprocessor


def sample_layer(output, layer, *positions):
    return layer.reshape(*layer.shape[:-2], -1)[
        ..., output.grid.compute_cell_indices(np.array(positions))
    ].tolist()


def test_only_visible_unobstructed_floor_is_free(voxel_decoder):
    output = voxel_decoder()
    assert sample_layer(output, output.occupancy, (4, 0), (-8, 0), (7, 2.5)) == [FREE] * 3
    assert sample_layer(output, output.occupancy, (6, 0), (9, -3.5)) == [OCCUPIED] * 2
    occluded_by_car, below_the_image = (9, 0.3), (1.5, 0)
    assert (
        sample_layer(output, output.occupancy, occluded_by_car, below_the_image, (7, -2.5), (0, 6))
        == [UNKNOWN] * 4
    )
    assert sample_layer(output, output.voxels.labels[:4], (6, 0), (0, 6)) == [
        [EMPTY, -1],
        [ROAD, -1],
        [CAR, -1],
        [EMPTY, -1],
    ]
    assert sample_layer(output, output.detection_grid[CAR], (6, 0), (4, 0), (0, 6)) == [100, 0, 0]


def test_cells_of_an_inactive_camera_or_masked_pixel_are_unknown(voxel_decoder):
    output = voxel_decoder(cameras=(1,))
    assert sample_layer(output, output.occupancy, (4, 0), (6, 0), (-8, 0)) == [UNKNOWN, UNKNOWN, FREE]
    assert (output.voxels.labels[..., 24:] == UNKNOWN).all()
    assert (voxel_decoder(cameras=()).occupancy == UNKNOWN).all()
    output = voxel_decoder(first_masked_row=11)
    assert sample_layer(output, output.occupancy, (-4, 0), (-10, 0)) == [UNKNOWN, FREE]
