"""Draws images that make calibration errors visible."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from bev_fusion.grid import Grid
from delta_perception.cameras import Camera, Frame
from delta_tools.doctor.check_results import escape_unprintable

CAMERAS_FILE, TOP_VIEW_FILE, COVERAGE_FILE = "cameras.jpg", "top_view.jpg", "coverage.png"
MAX_RANGE_TO_HEIGHT_RATIO, MIN_RANGE_M, MAX_RANGE_M = 6, 4.0, 60.0
TOP_VIEW_PIXELS, TILE_PIXELS, LINE_POINTS, MAX_LINES = 900, 1000, 600, 30
SPACINGS_M = (0.5, 1, 2, 5, 10, 20, 50, 100)
COUNT_COLOURS = ("#e9ecf1", "#b5d0f7", "#6aa1ee", "#2563c9", "#0b2f6b")
LINE_COLOUR, X_AXIS_COLOUR, Y_AXIS_COLOUR, MARKER_COLOUR = "#ffe14d", "#ff3b30", "#2fe05a", "#ff7a00"


def draw_overlays(frames: Sequence[Frame], area: Sequence[float], output_directory: Path) -> None:
    """Write the grid overlays, top view and coverage map of `area`, by default the visible ground."""
    cameras = [frame.camera for frame in frames]
    x_min, x_max, y_min, y_max = area or _compute_visible_area(cameras)
    side = max(x_max - x_min, y_max - y_min)
    grid = Grid.from_area((x_min, x_max, y_min, y_max), side / TOP_VIEW_PIXELS, cameras[0].ground_z)
    spacing = next((candidate for candidate in SPACINGS_M if side / candidate <= MAX_LINES), side / MAX_LINES)
    _draw_cameras(frames, grid, spacing).savefig(output_directory / CAMERAS_FILE)
    colours, counts = render_top_view(frames, grid)
    top_view, axes = _create_map_figure(
        cameras, grid, "The ground from above. Where cameras overlap, marks on it should coincide."
    )
    axes.imshow(colours, origin="lower", extent=_get_extent(grid))
    top_view.savefig(output_directory / TOP_VIEW_FILE)
    coverage, axes = _create_map_figure(
        cameras, grid, "Number of cameras that cover the ground, ignoring occlusion"
    )
    max_count = len(COUNT_COLOURS) - 1
    colour_scale: Any = {"cmap": ListedColormap(COUNT_COLOURS), "vmin": -0.5, "vmax": max_count + 0.5}
    coverage_image = axes.imshow(
        counts, origin="lower", extent=_get_extent(grid), interpolation="nearest", **colour_scale
    )
    coverage.colorbar(coverage_image, shrink=0.5).set_ticks(
        range(max_count + 1), labels=[*map(str, range(max_count)), f"{max_count}+"]
    )
    coverage.savefig(output_directory / COVERAGE_FILE)


def _get_extent(grid: Grid) -> tuple[float, float, float, float]:
    return grid.x_min, grid.x_max, grid.y_min, grid.y_max


def _project_ground_points(camera: Camera, ground_points: np.ndarray) -> np.ndarray:
    """Project `ground_points`, `[..., 2]` in x and y, to pixels; NaN outside the image or in its mask."""
    ground_from_camera, intrinsics = np.array(camera.ground_from_camera), camera.intrinsics
    points = np.concatenate([ground_points, np.full_like(ground_points[..., :1], camera.ground_z)], -1)
    pixels = intrinsics.project_points((points - ground_from_camera[:3, 3]) @ ground_from_camera[:3, :3])
    is_visible: Any = ((pixels >= 0) & (pixels <= (intrinsics.width - 1, intrinsics.height - 1))).all(-1)
    if camera.mask:
        columns, rows = pixels[is_visible].round().astype(int).T
        is_visible[is_visible] = ~camera.mask.resize_mask(intrinsics.width, intrinsics.height)[rows, columns]
    return np.where(is_visible[..., None], pixels, np.nan)


def _compute_visible_area(cameras: Sequence[Camera]) -> tuple[float, ...]:
    square = np.mgrid[-1:1:81j, -1:1:81j].reshape(2, -1).T
    disc, points = square[np.hypot(*square.T) <= 1], []
    for camera in cameras:
        ground_from_camera = np.array(camera.ground_from_camera)
        position, height = ground_from_camera[:2, 3], ground_from_camera[2, 3] - camera.ground_z
        # 1.5 times the distance at which the optical axis meets the ground.
        range_to_height = min(MAX_RANGE_TO_HEIGHT_RATIO, 1.5 / max(-ground_from_camera[2, 2], 1e-6))
        max_range_m = np.clip(range_to_height * height, MIN_RANGE_M, MAX_RANGE_M)
        candidates = position + max_range_m * disc
        points += [[position], candidates[np.isfinite(_project_ground_points(camera, candidates)[:, 0])]]
    all_points = np.concatenate(points)
    (x_min, y_min), (x_max, y_max) = np.floor(all_points.min(0) - 0.5), np.ceil(all_points.max(0) + 0.5)
    return x_min, x_max, y_min, y_max


def _draw_cameras(frames: Sequence[Frame], grid: Grid, spacing: float) -> Figure:
    column_count = math.ceil(math.sqrt(len(frames)))
    row_count = math.ceil(len(frames) / column_count)
    aspect_ratio = max(frame.camera.intrinsics.height / frame.camera.intrinsics.width for frame in frames)
    width = TILE_PIXELS / 100 / max(aspect_ratio, 1) * min(1, 3 / column_count)
    figure = Figure(
        (max(column_count * width, 7), row_count * (width * aspect_ratio + 0.3) + 0.4), layout="constrained"
    )
    figure.suptitle(
        f"Lines {spacing:g} m apart should lie flat on the ground. Red: the x axis. Green: the y axis."
    )
    for index, frame in enumerate(frames, 1):
        axes, intrinsics = figure.add_subplot(row_count, column_count, index), frame.camera.intrinsics
        scale = min(1, TILE_PIXELS / max(intrinsics.width, intrinsics.height))
        image = cv2.resize(frame.to_rgb(), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        axes.imshow(image, extent=(-0.5, intrinsics.width - 0.5, intrinsics.height - 0.5, -0.5))
        limits = np.reshape(_get_extent(grid), (2, 2))
        for axis, axis_colour in enumerate((X_AXIS_COLOUR, Y_AXIS_COLOUR)):
            low, high = limits[1 - axis] / spacing
            for line_index in range(math.ceil(low), math.floor(high) + 1):
                line = np.full((LINE_POINTS, 2), float(line_index * spacing))
                line[:, axis] = np.linspace(limits[axis, 0], limits[axis, 1], LINE_POINTS)
                colour, thickness = (LINE_COLOUR, 0.8) if line_index else (axis_colour, 1.8)
                axes.plot(*_project_ground_points(frame.camera, line).T, color=colour, linewidth=thickness)
        axes.set_title(escape_unprintable(frame.camera.name), parse_math=False)
        axes.set_axis_off()
    return figure


def render_top_view(frames: Sequence[Frame], grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the ground colours, blended by inverse squared distance, and the camera count of each cell."""
    ground_points = grid.compute_cell_centres(np.arange(grid.rows * grid.columns).reshape(grid.shape))
    colours, weights, counts = np.zeros((*grid.shape, 3)), np.zeros(grid.shape), np.zeros(grid.shape, int)
    for frame in frames:
        pixels, position = (
            _project_ground_points(frame.camera, ground_points),
            np.array(frame.camera.ground_from_camera)[:3, 3],
        )
        is_visible = np.isfinite(pixels[..., 0])
        weight = is_visible / (((ground_points - position[:2]) ** 2).sum(-1) + (position[2] - grid.z) ** 2)
        coordinates = np.nan_to_num(pixels).astype(np.float32)
        colours += weight[..., None] * cv2.remap(
            frame.to_rgb(), coordinates[..., 0], coordinates[..., 1], cv2.INTER_LINEAR
        )
        weights += weight
        counts += is_visible
    blended = np.where(counts[..., None] > 0, colours / np.maximum(weights, 1e-12)[..., None], 235)
    return blended.round().astype(np.uint8), counts


def _create_map_figure(cameras: Sequence[Camera], grid: Grid, title: str) -> tuple[Figure, Axes]:
    figure = Figure((10, float(np.clip(9 * grid.rows / grid.columns, 3, 9)) + 1), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="x, m", ylabel="y, m")
    length, outline = 0.04 * (grid.x_max - grid.x_min), [withStroke(linewidth=3, foreground="white")]
    for camera in cameras:
        ground_from_camera = np.array(camera.ground_from_camera)
        position, direction = (
            ground_from_camera[:2, 3],
            ground_from_camera[:2, 2] / max(np.hypot(*ground_from_camera[:2, 2]), 0.1),
        )
        axes.plot(
            *np.transpose([position, position + length * direction]), "-o", color=MARKER_COLOUR, markevery=[0]
        )
        angle = math.degrees(math.atan2(direction[1], direction[0]))
        text_orientation = (
            {"rotation": angle, "ha": "left"}
            if abs(angle) <= 90
            else {"rotation": angle + 180, "ha": "right"}
        )
        style: Any = {"va": "center", "rotation_mode": "anchor", "path_effects": outline, **text_orientation}
        x, y = position + 1.2 * length * direction
        axes.text(x, y, escape_unprintable(camera.name), parse_math=False, clip_on=True, **style)
    return figure, axes
