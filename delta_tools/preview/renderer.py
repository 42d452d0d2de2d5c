"""Composes the camera tiles, the map, the header and the legend into one image."""

from collections import Counter, deque
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING

import cv2
import numpy as np

from delta_tools.preview import style
from delta_tools.preview.camera_tile import draw_camera
from delta_tools.preview.ground_map import TRAIL_S, GroundMap
from delta_tools.preview.layout import FOOTER_HEIGHT, HEADER_HEIGHT, MARGIN, compute_layout
from delta_tools.preview.scene import PreviewScene

if TYPE_CHECKING:
    from delta_perception.backbone_stage import CameraView

BAR_WIDTH = 160
MAX_TRAIL_SCENES = 120


class PreviewRenderer:
    """Renders one image per scene, in sequence. The first scene and its views determine the layout."""

    def __init__(self, names: Sequence[str], views: Sequence["CameraView"], scene: PreviewScene) -> None:
        tile_aspect = median(view.camera.width / view.camera.height for view in views)
        self.layout = compute_layout(len(names), tile_aspect, scene.grid.columns / scene.grid.rows)
        self._tiles = dict(zip(names, self.layout.tiles, strict=True))
        self._start_ns = scene.stamp_ns
        self._map: GroundMap | None = None
        self._previous_scenes: deque[PreviewScene] = deque(maxlen=MAX_TRAIL_SCENES)
        self._background = np.full((self.layout.height, self.layout.width, 3), style.BACKGROUND, np.uint8)
        for tile in self.layout.tiles:
            self._background[tile.slices] = style.UNKNOWN_COLOUR

    def render_frame(
        self, views: Sequence["CameraView"], scene: PreviewScene, work_share: float | None
    ) -> np.ndarray:
        """Return an RGB image `[row, column, 3]`. A camera without a view is drawn as missing."""
        canvas = self._draw_body(views, scene, show_changes=True)
        self._draw_header(canvas[:HEADER_HEIGHT], scene, work_share)
        return canvas

    def render_still(self, views: Sequence["CameraView"], scene: PreviewScene) -> np.ndarray:
        """Return an RGB image without the header and without highlighting of recomputed regions."""
        return self._draw_body(views, scene, show_changes=False)[HEADER_HEIGHT - MARGIN :]

    def _draw_body(
        self, views: Sequence["CameraView"], scene: PreviewScene, *, show_changes: bool
    ) -> np.ndarray:
        canvas = self._background.copy()
        views_by_name = {view.camera.name: view for view in views}
        for name, box in self._tiles.items():
            tile = canvas[box.slices]
            if name in views_by_name:
                draw_camera(tile, views_by_name[name], scene, show_changes=show_changes)
            else:
                style.draw_text(
                    tile, f"{name}: no image", box.width / 2, box.height / 2, 14, style.MUTED, align=0.5
                )
        self._draw_map(canvas[self.layout.map_panel.slices], views, scene)
        self._draw_legend(canvas[-FOOTER_HEIGHT:], scene, show_changes)
        return canvas

    def _draw_map(self, panel: np.ndarray, views: Sequence["CameraView"], scene: PreviewScene) -> None:
        cameras = [view.camera for view in views]
        if self._map is None or self._map.grid != scene.grid or not set(cameras) <= set(self._map.cameras):
            self._map = GroundMap(
                self.layout.map_panel.width, self.layout.map_panel.height, scene.grid, cameras
            )
        trail = [
            previous
            for previous in self._previous_scenes
            if 0 < scene.stamp_ns - previous.stamp_ns <= TRAIL_S * 1e9
        ]
        self._map.draw(panel, scene, trail)
        self._previous_scenes.append(scene)

    def _draw_header(self, strip: np.ndarray, scene: PreviewScene, work_share: float | None) -> None:
        centre_y = HEADER_HEIGHT // 2
        x = MARGIN + style.draw_text(strip, "delta_perception", MARGIN, centre_y, 24)
        elapsed_text = f"{(scene.stamp_ns - self._start_ns) / 1e9:.2f} s"
        style.draw_text(strip, elapsed_text, x + 18, centre_y + 2, 17, style.MUTED)
        if work_share is None:
            return
        left = self.layout.width - MARGIN - BAR_WIDTH
        strip[centre_y - 4 : centre_y + 5, left : left + BAR_WIDTH] = style.GRIDLINE
        strip[centre_y - 4 : centre_y + 5, left : left + round(BAR_WIDTH * min(work_share, 1))] = (
            style.RECOMPUTED
        )
        skipped_text = f"{1 - work_share:.0%} of the backbone's work skipped"
        style.draw_text(strip, skipped_text, left - 14, centre_y, 17, align=1)

    def _draw_legend(self, strip: np.ndarray, scene: PreviewScene, show_changes: bool) -> None:
        counts = Counter(box.label for box in scene.objects).most_common(3)
        camera_entries = [("recomputed", style.RECOMPUTED)]
        camera_entries += [
            (f"{label} ({count})", style.get_class_colour(label)) for label, count in sorted(counts)
        ]
        if not show_changes:
            camera_entries = [
                (f"{marker_set.name} ({marker_set.count})", marker_set.colour)
                for marker_set in scene.marker_sets
                if marker_set.count
            ]
        map_entries = [("occupied", style.OCCUPIED_COLOUR), ("unknown", style.UNKNOWN_COLOUR)]
        if (scene.occupancy == 0).any():
            map_entries.append(("free", style.FREE_COLOUR))
        centre_y, x = FOOTER_HEIGHT // 2, MARGIN
        for entries, start in ((camera_entries, MARGIN), (map_entries, self.layout.map_panel.left)):
            x = max(x, start)
            for text, colour in entries:
                cv2.rectangle(strip, (x, centre_y - 6), (x + 12, centre_y + 6), colour, cv2.FILLED)
                cv2.rectangle(
                    strip,
                    (x, centre_y - 6),
                    (x + 12, centre_y + 6),
                    style.blend_colours(colour, style.TEXT, 0.2),
                )
                x += 40 + style.draw_text(strip, text, x + 20, centre_y, 15, style.MUTED)
        axes_text = f"{scene.ground_frame}: x right, y up, in metres"
        if x + 6 * len(axes_text) < self.layout.width:
            style.draw_text(strip, axes_text, self.layout.width - MARGIN, centre_y, 13, style.MUTED, align=1)
