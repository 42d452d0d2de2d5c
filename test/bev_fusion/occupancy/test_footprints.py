import math

import numpy as np

from bev_fusion.grid import Grid
from bev_fusion.occupancy.footprints import draw_footprints
from bev_fusion.result import Detection

GRID = Grid.from_area((-2, 6, 1, 5), 0.5)


def make_detection(x, y, length=2.0, width=0.8, yaw=0.0, score=0.8):
    return Detection("car", x, y, 0.5, length, width, 1.0, yaw, score)


def test_box_marks_every_cell_that_it_overlaps():
    expected = np.full((8, 16), -1)
    expected[1:3, 4:9] = 80
    assert (draw_footprints(GRID, [make_detection(1.2, 2.0)]) == expected).all()


def test_positive_yaw_rotates_anticlockwise():
    scores = draw_footprints(GRID, [make_detection(2, 3, length=4, width=0.2, yaw=math.radians(30))]).ravel()
    assert scores[GRID.compute_cell_indices(np.array([[3.4, 3.8], [3.4, 2.2]]))].tolist() == [80, -1]


def test_small_overlapping_and_out_of_grid_boxes_are_rasterized():
    boxes = [
        make_detection(0.1, 1.1, 0.05, 0.05, score=0.9),
        make_detection(0.2, 1.2, 0.05, 0.05),
        make_detection(-2.9, 4.7, 2, 0.1),
        make_detection(-9, -9),
    ]
    scores = draw_footprints(GRID, boxes)
    assert {tuple(cell): scores[tuple(cell)] for cell in np.argwhere(scores >= 0)} == {(0, 4): 90, (7, 0): 80}
