"""Converts depth images and lidar points to per-pixel surface labels and cell states."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from bev_fusion.grid import Grid
from delta_perception.cameras import Frame, RectifiedCamera
from delta_perception.range.depth_image import compute_depth_rays, unproject_depth
from delta_perception.settings import BackboneSettings
from delta_tools.evaluation.ground_truth import MIN_CLOUD_POINTS, MIN_DEPTH_POINTS
from delta_tools.metrics.occupancy import rasterize_points

LABEL_STRIDE = 2  # in image pixels
# Pixel labels. A value above FLOOR_LABEL is an obstacle, and encodes its ground-contact offset in steps of
# OFFSET_STEP_PIXELS.
UNMEASURED_LABEL, BACKGROUND_LABEL, FLOOR_LABEL = -2, -1, 0
OFFSET_STEP_PIXELS = 0.25
LABEL_BITS = 15
# In label pixels. A wider gap between returns is out of sensor range, and must not be learned as floor.
RETURN_DILATION_SIZE = 9
MAX_DEPTH_PIXELS = 320_000


class SurfaceLabeller:
    """Labels pixels as floor, obstacle or background, and cells as free, occupied or unknown."""

    def __init__(self, cameras: Sequence[RectifiedCamera], grid: Grid, settings: BackboneSettings) -> None:
        self._cameras, self._settings = cameras, settings
        # Points are float32 `[3, point]` relative to the grid's corner, which is several times faster.
        self._origin = np.array([grid.x_min, grid.y_min, grid.z])
        self._grid = replace(grid, x_min=0.0, y_min=0.0, z=0.0)
        self._band_m = settings.obstacle_min_height_m, settings.obstacle_max_height_m
        self._rays: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}

    def __call__(self, frames: Sequence[Frame], cloud: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return int16 labels `[camera, row, column]` at LABEL_STRIDE, and the cell states. Thread-safe."""
        depth_points = list(map(self._unproject_frame, frames))
        lidar_points = [] if cloud is None else [(cloud - self._origin).T.astype(np.float32)]
        labels = [
            self._compute_pixel_labels(camera, np.concatenate([points, *lidar_points], 1))
            for camera, points in zip(self._cameras, depth_points, strict=True)
        ]
        min_points, all_points = (
            MIN_CLOUD_POINTS if lidar_points else MIN_DEPTH_POINTS,
            np.concatenate(depth_points + lidar_points, 1),
        )
        return np.stack(labels), rasterize_points(self._grid, all_points.T, self._band_m, min_points)

    def _unproject_frame(self, frame: Frame) -> np.ndarray:
        if frame.depth is None:
            return np.zeros((3, 0), np.float32)
        values, camera = frame.depth.values, frame.camera
        subsample = slice(None, None, int(np.ceil(np.sqrt(values.size / MAX_DEPTH_PIXELS))))
        if (key := (camera.name, values.shape)) not in self._rays:
            rays = compute_depth_rays(camera, *values.shape[::-1])[subsample, subsample]
            self._rays[key] = np.ascontiguousarray(rays.reshape(-1, 3).T, np.float32)
        depth = values[subsample, subsample].ravel() * np.float32(frame.depth.metres_per_unit)
        offsets = unproject_depth(self._rays[key], depth)
        in_range = offsets[0] ** 2 + offsets[1] ** 2 <= self._settings.max_depth_m**2
        position = np.array(camera.ground_from_camera)[:3, 3] - self._origin
        return offsets.compress(in_range, 1) + position.astype(np.float32)[:, None]

    def _compute_pixel_labels(self, camera: RectifiedCamera, points: np.ndarray) -> np.ndarray:
        rows, columns = camera.height // LABEL_STRIDE, camera.width // LABEL_STRIDE
        x, y, depths = self._project_points(camera, points)
        column, row = np.floor((x + 0.5) / LABEL_STRIDE), np.floor((y + 0.5) / LABEL_STRIDE)
        visible_indices = np.flatnonzero((column >= 0) & (column < columns) & (row >= 0) & (row < rows))
        if not len(visible_indices):
            return np.full((rows, columns), UNMEASURED_LABEL, np.int16)
        heights, (low, high) = points[2, visible_indices], self._band_m
        labels = np.where(abs(heights) < low, FLOOR_LABEL, BACKGROUND_LABEL)
        is_obstacle = (heights >= low) & (heights <= high)
        obstacle_indices = visible_indices[is_obstacle]
        contact_x, contact_y, _ = self._project_points(
            camera, points[:, obstacle_indices] * np.array([[1], [1], [0]])
        )
        contact_offsets = (
            np.hypot(contact_x - x[obstacle_indices], contact_y - y[obstacle_indices]) / OFFSET_STEP_PIXELS
        )
        labels[is_obstacle] = np.fmin(contact_offsets + 1, 2**LABEL_BITS - 1 + UNMEASURED_LABEL)

        # Z-buffer: each pixel keeps its nearest point, with the label packed into the lowest bits.
        depths_mm = (depths[visible_indices] * 1000).astype(np.int64)
        z_buffer = np.full(rows * columns, 2**62)
        pixel_indices = (row[visible_indices] * columns + column[visible_indices]).astype(np.int64)
        np.minimum.at(z_buffer, pixel_indices, depths_mm << LABEL_BITS | labels - UNMEASURED_LABEL)
        image = (z_buffer % 2**LABEL_BITS + UNMEASURED_LABEL).astype(np.int16).reshape(rows, columns)
        dilated_mask = cv2.dilate(
            (image != UNMEASURED_LABEL).view(np.uint8), np.ones((RETURN_DILATION_SIZE,) * 2, np.uint8)
        )
        image[dilated_mask == 0] = BACKGROUND_LABEL
        return image

    def _project_points(self, camera: RectifiedCamera, points: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return pixel x, pixel y and depth for `points` `[3, point]`, or NaN behind the camera."""
        offsets = points - (camera.position - self._origin).astype(np.float32)[:, None]
        camera_x, camera_y, depths = np.einsum("ij,ip->jp", camera.rotation.astype(np.float32), offsets)
        depths[depths < 1e-3] = np.nan
        return camera_x / depths * camera.fx + camera.cx, camera_y / depths * camera.fy + camera.cy, depths
