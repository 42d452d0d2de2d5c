"""The positions of the camera tiles and the map. The image size adapts to its contents."""

import math
from dataclasses import dataclass

MAX_WIDTH, MAX_BODY_HEIGHT = 1600, 760
MIN_WIDTH = 960
MARGIN, GAP = 20, 8
HEADER_HEIGHT, FOOTER_HEIGHT = 64, 48
MAP_ASPECT_RANGE = (0.7, 1.3)


@dataclass(frozen=True)
class Rectangle:
    """A region of the preview image, in pixels."""

    left: int
    top: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


@dataclass(frozen=True)
class PreviewLayout:
    """The size of the preview image in pixels, and its regions."""

    width: int
    height: int
    tiles: list[Rectangle]
    map_panel: Rectangle


def compute_layout(camera_count: int, tile_aspect: float, map_aspect: float) -> PreviewLayout:
    """Lay out tiles on the left, in the column count that maximizes their size, and the map on the right."""
    map_aspect = min(max(map_aspect, MAP_ASPECT_RANGE[0]), MAP_ASPECT_RANGE[1])

    def compute_tile_height(columns: int) -> int:
        rows = math.ceil(camera_count / columns)
        vertical_gaps = GAP * (rows - 1)
        available_width = MAX_WIDTH - 3 * MARGIN - GAP * (columns - 1) - vertical_gaps * map_aspect
        width_limited_height = available_width / (columns * tile_aspect + rows * map_aspect)
        return int(min(width_limited_height, (MAX_BODY_HEIGHT - vertical_gaps) / rows))

    columns = max(range(1, camera_count + 1), key=compute_tile_height)
    height = compute_tile_height(columns)
    width = int(height * tile_aspect)
    tiles = [
        Rectangle(
            MARGIN + index % columns * (width + GAP),
            HEADER_HEIGHT + index // columns * (height + GAP),
            width,
            height,
        )
        for index in range(camera_count)
    ]
    body_height = tiles[-1].top + height - HEADER_HEIGHT
    map_left = tiles[columns - 1].left + width + MARGIN
    total_width = _round_up_to_even(max(map_left + int(body_height * map_aspect) + MARGIN, MIN_WIDTH))
    map_box = Rectangle(map_left, HEADER_HEIGHT, total_width - MARGIN - map_left, body_height)
    return PreviewLayout(
        total_width, _round_up_to_even(HEADER_HEIGHT + body_height + FOOTER_HEIGHT), tiles, map_box
    )


def _round_up_to_even(size: int) -> int:
    """Round `size` up to an even number, as the width and height of 4:2:0 video must be."""
    return size + size % 2
