"""The top view of the grid, with x to the right and y up: cells, cameras and detections."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from bev_fusion.grid import Grid
from bev_fusion.result import Detection
from delta_perception.cameras import RectifiedCamera
from delta_tools.preview import style
from delta_tools.preview.scene import PreviewScene

PADDING = 36
CAMERA_MARGIN_FRACTION = 0.35  # cameras within this fraction of the grid's size are kept in view
MIN_GRIDLINE_SPACING = 48  # pixels
TRAIL_S = 2.0
MAX_LABELS, LABEL_SIZE = 12, 13

Extent = tuple[np.ndarray, np.ndarray]  # minimum and maximum (x, y), in pixels


class GroundMap:
    """Draws the top view. Caches the background, which is constant for one grid and set of cameras."""

    def __init__(self, width: int, height: int, grid: Grid, cameras: Sequence[RectifiedCamera]) -> None:
        self.grid, self.cameras = grid, cameras
        low, high = np.array([grid.x_min, grid.y_min]), np.array([grid.x_max, grid.y_max])
        margin_m = CAMERA_MARGIN_FRACTION * (high - low).max()
        camera_positions = [camera.position[:2] for camera in cameras]
        visible_points = np.array(
            [low, high, *(xy for xy in camera_positions if (abs(xy - xy.clip(low, high)) < margin_m).all())]
        )
        self._size = np.array([width, height])
        self._scale = ((self._size - 2 * PADDING).clip(1) / np.ptp(visible_points, axis=0)).min()
        self._centre = (visible_points.min(axis=0) + visible_points.max(axis=0)) / 2
        (left, bottom), (right, top) = self._to_pixels(np.array([low, high])).round().astype(int)
        self._grid_slices = slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))

        self._background = np.full(
            (height, width, 3), style.blend_colours(style.BACKGROUND, style.UNKNOWN_COLOUR, 0.4), np.uint8
        )
        self._background[self._grid_slices] = style.UNKNOWN_COLOUR
        self._draw_gridlines()
        for camera in cameras:
            self._draw_field_of_view(camera)
        self._name_extents: list[Extent] = []
        for camera in cameras:
            self._draw_camera(camera)

    def draw(self, panel: np.ndarray, scene: PreviewScene, previous_scenes: Sequence[PreviewScene]) -> None:
        """Draw `scene` into `panel`, with trails of the detections in `previous_scenes`."""
        panel[:] = self._background
        self._draw_cells(panel[self._grid_slices], scene)
        for previous in previous_scenes:
            recency = 1 - (scene.stamp_ns - previous.stamp_ns) / 1e9 / TRAIL_S
            for box in previous.objects:
                colour = style.blend_colours(
                    style.UNKNOWN_COLOUR, style.get_class_colour(box.label), 0.15 + 0.6 * recency
                )
                style.fill_disc(panel, self._to_pixels(np.array([box.x, box.y])), 1 + 1.2 * recency, colour)
        outlines = list(self._to_pixels(scene.box_corners[:, 0, :, :2]))
        for box, outline in zip(scene.objects, outlines, strict=True):
            style.draw_lines(panel, outline[None], style.get_class_colour(box.label), 2, closed=True)
            style.fill_disc(panel, outline.mean(axis=0), 3, style.get_class_colour(box.label))
        for marker_set in scene.marker_sets:
            style.draw_rings(
                panel, self._to_pixels(np.reshape(marker_set.points, (-1, 2))), marker_set.colour
            )
        if len(scene.objects) <= MAX_LABELS:
            _draw_labels(panel, scene.objects, outlines, self._name_extents)

    def _to_pixels(self, points: np.ndarray) -> np.ndarray:
        return (points - self._centre) * (self._scale, -self._scale) + self._size / 2

    def _draw_cells(self, region: np.ndarray, scene: PreviewScene) -> None:
        occupancy = scene.occupancy
        # Averaging keeps an isolated cell visible where there are more cells than pixels.
        interpolation = cv2.INTER_AREA if len(region) < len(occupancy) else cv2.INTER_NEAREST_EXACT
        for colour, cells in (
            (style.FREE_COLOUR, (occupancy >= 0) & (occupancy < 50)),
            (style.OCCUPIED_COLOUR, occupancy >= 50),
            *(
                (marker_set.colour, marker_set.cells)
                for marker_set in scene.marker_sets
                if marker_set.cells is not None
            ),
        ):
            mask = cv2.resize(
                cells[::-1].astype(np.uint8) * 255, region.shape[1::-1], interpolation=interpolation
            )
            region[mask > 0] = colour

    def _draw_gridlines(self) -> None:
        min_spacing_m = MIN_GRIDLINE_SPACING / self._scale
        decade = 10 ** math.floor(math.log10(min_spacing_m))
        step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= min_spacing_m)
        grid, (rows, columns), canvas = self.grid, self._grid_slices, self._background
        for index in range(math.ceil(grid.x_min / step - 1e-3), math.floor(grid.x_max / step + 1e-3) + 1):
            x = round(self._to_pixels(np.array([index * step, 0]))[0])
            canvas[rows, x] = style.GRIDLINE
            style.draw_text(canvas, f"{index * step:g}", x, rows.stop + 12, 12, style.MUTED, align=0.5)
        for index in range(math.ceil(grid.y_min / step - 1e-3), math.floor(grid.y_max / step + 1e-3) + 1):
            y = round(self._to_pixels(np.array([0, index * step]))[1])
            canvas[y, columns] = style.GRIDLINE
            style.draw_text(canvas, f"{index * step:g}", columns.start - 7, y, 12, style.MUTED, align=1)
        cv2.rectangle(canvas, (columns.start, rows.start), (columns.stop, rows.stop), style.GRIDLINE)

    def _draw_field_of_view(self, camera: RectifiedCamera) -> None:
        """Brighten the ground that is visible to `camera`, so that overlapping views are distinguishable."""
        rows, columns = np.mgrid[self._grid_slices]
        ground = (np.stack([columns, rows], -1) - self._size / 2) / (self._scale, -self._scale) + self._centre
        pixels = camera.project_points(np.dstack([ground, np.full(rows.shape, self.grid.z)]))
        is_visible = ((pixels >= 0) & (pixels < (camera.width, camera.height))).all(axis=-1)
        opacity = cv2.blur(np.asarray(is_visible, np.float32), (3, 3))[..., None] * 0.05
        self._background[self._grid_slices] = (
            self._background[self._grid_slices] * (1 - opacity) + opacity * style.CAMERA + 0.5
        )

    def _draw_camera(self, camera: RectifiedCamera) -> None:
        """Draw a marker for `camera`. One far outside the grid is clamped to the edge, and has no dot."""
        unclipped_position = self._to_pixels(camera.position[:2])
        position = unclipped_position.clip(PADDING / 2, self._size - PADDING / 2)
        angles = camera.heading_rad + np.array([-0.45, 0.45])
        wedge = np.vstack([position, position + 26 * np.column_stack([np.cos(angles), -np.sin(angles)])])
        style.draw_lines(self._background, wedge[None], style.CAMERA, closed=True)
        if (position == unclipped_position).all():
            style.fill_disc(self._background, position, 4.5, style.CAMERA)
        other_positions = [
            self._to_pixels(other.position[:2]) for other in self.cameras if other is not camera
        ]
        if all(
            np.hypot(*(other - unclipped_position)) > 50 for other in other_positions
        ):  # avoids overlapping names
            is_name_below = math.sin(camera.heading_rad) > 0
            y = position[1] + (16 if is_name_below else -16)
            width = style.draw_text(
                self._background, camera.name, position[0], y, 13, style.CAMERA, align=0.5
            )
            centre, half_size = np.array([position[0], y]), np.array([width / 2, 8])
            self._name_extents.append((centre - half_size, centre + half_size))


def _draw_labels(
    panel: np.ndarray,
    objects: Sequence[Detection],
    outlines: Sequence[np.ndarray],
    name_extents: list[Extent],
) -> None:
    """Draw each object's label above it, or else below it.

    A label is omitted if it would overlap an object or other text in both positions.
    """
    extents = [(outline.min(axis=0), outline.max(axis=0)) for outline in outlines]
    occupied_extents = extents + name_extents
    for box, (low, high) in zip(objects, extents, strict=True):
        text = f"{box.label} {box.score:.2f}"
        half_size = np.array([0.27 * len(text), 0.6]) * LABEL_SIZE
        for y in (low[1] - LABEL_SIZE, high[1] + LABEL_SIZE):
            centre = np.array([(low[0] + high[0]) / 2, y])
            if not any(
                (centre - half_size < end).all() and (start < centre + half_size).all()
                for start, end in occupied_extents
            ):
                style.draw_text(
                    panel, text, centre[0], y, LABEL_SIZE, style.get_class_colour(box.label), align=0.5
                )
                occupied_extents.append((centre - half_size, centre + half_size))
                break
