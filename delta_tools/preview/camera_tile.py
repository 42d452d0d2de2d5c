"""Draws one camera's image, with its recomputed regions, the free floor and the detection boxes."""

from functools import lru_cache
from itertools import compress
from typing import TYPE_CHECKING

import cv2
import numpy as np

from bev_fusion.grid import Grid
from delta_perception.cameras import RectifiedCamera
from delta_perception.cameras.rig import MAX_CAMERAS
from delta_tools.preview import style
from delta_tools.preview.scene import PreviewScene

if TYPE_CHECKING:
    from delta_perception.backbone_stage import CameraView

REUSED_BRIGHTNESS = 0.72
TINT_OPACITY = 0.24
MIN_OUTLINE_AREA = 150  # square pixels; outlines around smaller regions would emphasize noise


def draw_camera(tile: np.ndarray, view: "CameraView", scene: PreviewScene, *, show_changes: bool) -> None:
    """Draw `view` centred in `tile`, overlaid with `scene` and, if `show_changes`, its recomputed regions."""
    camera = view.camera
    scale = min(tile.shape[1] / camera.width, tile.shape[0] / camera.height)
    size = max(round(camera.width * scale), 1), max(round(camera.height * scale), 1)
    image = _resize_image(view.pixels, size)
    if show_changes:
        image = _highlight_changes(image, view.changed)
    if (is_free := scene.occupancy == 0).any():
        cell_indices = _compute_pixel_cells(camera, scene.grid, size)
        floor_mask = np.append(is_free, False)[
            cell_indices
        ]  # index -1 (outside the grid) selects the appended False
        cv2.copyTo(_tint_image(image, style.FREE_FLOOR), floor_mask.view(np.uint8), image)
    outlines = (camera.project_points(scene.box_corners) + 0.5) * scale - 0.5
    # A box that is partly behind the camera projects to NaN, which fails both comparisons.
    is_in_view = ((outlines.max((1, 2)) > -2) & (outlines.min((1, 2)) < np.add(size, 2))).all(1)
    for box, corners in compress(zip(scene.objects, outlines, strict=True), is_in_view):
        colour = style.get_class_colour(box.label)
        style.draw_lines(image, corners.swapaxes(0, 1), colour)
        style.draw_lines(image, corners[1:], colour, closed=True)
        style.draw_lines(image, corners[:1], colour, 2, closed=True)
    for marker_set in scene.marker_sets:
        points = np.array([(*point, scene.grid.z) for point in marker_set.points]).reshape(-1, 3)
        style.draw_rings(image, (camera.project_points(points) + 0.5) * scale - 0.5, marker_set.colour)
    style.draw_text(image, camera.name, 6, 16, 14, background=True)
    left, top = (tile.shape[1] - size[0]) // 2, (tile.shape[0] - size[1]) // 2
    tile[top : top + size[1], left : left + size[0]] = image


def _resize_image(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `pixels` to `size` (width, height).

    Area averaging is fast only for halving, so it halves repeatedly, and the last step is bilinear.
    """
    while pixels.shape[1] >= 2 * size[0] and len(pixels) >= 2 * size[1]:
        pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels, size)


@lru_cache(maxsize=MAX_CAMERAS)
def _compute_pixel_cells(camera: RectifiedCamera, grid: Grid, size: tuple[int, int]) -> np.ndarray:
    """Return `[row, column]`: the grid cell where each tile pixel's ray intersects the ground, or -1."""
    width, height = size
    rays = camera.compute_rays((np.mgrid[:width, :height].T + 0.5) * camera.width / width - 0.5)
    ray_lengths = camera.mount_height_m / np.maximum(-rays[..., 2:], 1e-9)
    return grid.compute_cell_indices(camera.position[:2] + rays[..., :2] * ray_lengths).astype(np.int32)


def _tint_image(image: np.ndarray, colour: style.Colour) -> np.ndarray:
    return cv2.transform(
        image, np.column_stack([(1 - TINT_OPACITY) * np.eye(3), TINT_OPACITY * np.array(colour)])
    )


def _highlight_changes(image: np.ndarray, changed: np.ndarray) -> np.ndarray:
    """Dim the reused pixels, and tint and outline the recomputed (`changed`) pixels."""
    if changed.all():
        return image
    mask = cv2.resize(changed.astype(np.uint8) * 255, image.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    highlighted = cv2.convertScaleAbs(image, alpha=REUSED_BRIGHTNESS)
    cv2.copyTo(_tint_image(image, style.RECOMPUTED), mask, highlighted)
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    outlines = [contour for contour in contours if cv2.contourArea(contour) >= MIN_OUTLINE_AREA]
    outlined = cv2.drawContours(highlighted.copy(), outlines, -1, style.RECOMPUTED)
    return cv2.addWeighted(outlined, 0.75, highlighted, 0.25, 0)
