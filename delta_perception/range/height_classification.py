"""Converts a depth image to a range layer: the range bins of each surface type along each bearing."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from delta_perception.cameras import Camera, DepthImage
from delta_perception.cameras.upload import ThreadedUpload
from delta_perception.cuda.graphs import GraphedFunction
from delta_perception.features import MEASURED_LAYER_NAME, SURFACE_CHANNELS, Frustum, SparseLayer
from delta_perception.range.depth_image import compute_depth_rays, scale_intrinsics
from delta_perception.range.ground_estimation import GroundEstimator
from delta_perception.settings import BackboneSettings

BIN_SIZE_M = 0.03  # a cell of 0.05 m always contains a point of the polar grid
MAX_BINS = 400
# Pixels below the floor in an edge's 3 x 3 neighbourhood: a line passes, and an isolated outlier does not.
MIN_DROP_OFF_PIXELS = 3
POST_HEIGHTS_M, POST_WIDTH_M = (0.05, 0.1, 0.2, 0.3), 0.08
MARGIN_FRACTION, BLANK_LINE_FRACTION = 0.1, 0.05  # of the image's side, and of a blank line's pixels
DUMMY_POINT_COUNT = 1024  # targets for pixels that mark nothing; one would serialise the GPU's atomics
FLOOR, OBSTACLE, HOLE, EDGE = map(SURFACE_CHANNELS.index, ("floor", "obstacle", "hole", "edge"))


class SurfaceLifter:
    """Classifies depth images with the shape and dtype of `example` into a polar grid of surfaces.

    Every pixel is classified, so the thinnest visible obstacle is kept. A floor pixel marks the nearest grid
    point. An obstacle marks all four surrounding points, so that rounding does not move it out of its cell.
    """

    def __init__(
        self,
        camera: Camera,
        heading_rad: float,
        example: DepthImage,
        settings: BackboneSettings,
        device: torch.device,
    ) -> None:
        self._settings, self._device = settings, device
        self._input_format = example.values.shape, example.values.dtype
        self._mount_height_m = camera.ground_from_camera[2][3] - camera.ground_z
        rays = compute_depth_rays(camera, *example.values.shape[::-1]) * example.metres_per_unit
        self._ground_estimator = GroundEstimator(
            rays, self._mount_height_m, settings.obstacle_min_height_m, settings.max_depth_m
        )
        self.fault = ""  # the `GroundEstimate.fault` of the latest image
        x, y, ray_z = rays.reshape(-1, 3).T
        ray_xy, bearing = (
            np.hypot(x, y),
            (np.arctan2(y, x) - heading_rad + np.pi) % (2 * np.pi) - np.pi,
        )
        max_descent_m = self._mount_height_m + settings.obstacle_min_height_m
        max_range_m = min(
            np.nanmax(ray_xy * max_descent_m / np.maximum(-ray_z, 1e-12), initial=BIN_SIZE_M),
            settings.max_depth_m,
        )
        self._polar_grid = grid = _build_polar_grid(bearing[np.isfinite(bearing)], float(max_range_m))
        column = np.nan_to_num((bearing - grid.column_start) / grid.column_step)

        def to_device(values: np.ndarray, dtype: torch.dtype) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        self._ray_x, self._ray_y, self._ray_z, self._bins_per_unit, self._floor_plane = (
            to_device(values, torch.float32)
            for values in (x, y, ray_z, ray_xy / grid.depth_step, np.zeros(3))
        )
        nearest_column = column.round()
        self._floor_start, self._obstacle_start, self._edge_start = (
            to_device((row * grid.columns + grid_column) * grid.bins, torch.int32)
            for row, grid_column in (
                (FLOOR, nearest_column),
                (OBSTACLE, np.floor(column)),
                (EDGE, nearest_column),
            )
        )
        # A hole is assigned to the bin at which its ray intersects the ground plane.
        ground_bin = (ray_xy * self._mount_height_m / np.maximum(-ray_z, 1e-12) / grid.depth_step).round()
        dummy_point = grid.rows * grid.columns * grid.bins + np.arange(len(ray_xy)) % DUMMY_POINT_COUNT
        self._hole_point, self._post_point = (
            to_device(
                np.where(
                    ground_bin < grid.bins,
                    (row * grid.columns + nearest_column) * grid.bins + ground_bin,
                    dummy_point,
                ),
                torch.int32,
            )
            for row in (HOLE, EDGE)
        )
        self._probes = to_device(_compute_post_probes(camera, rays, ground_bin < grid.bins), torch.int64)
        self._margins = [
            to_device(abs(np.linspace(-0.5, 0.5, size)) > 0.5 - MARGIN_FRACTION, torch.bool)
            for size in example.values.shape
        ]
        self._dummy_point, self._ones = to_device(dummy_point, torch.int32), torch.ones_like(self._ray_z)
        self._depth_bytes = torch.zeros(example.values.nbytes, dtype=torch.uint8, device=device)
        self._graphed_mark_surfaces = GraphedFunction(self._mark_surfaces, device)

    def is_compatible(self, depth: DepthImage) -> bool:
        return self._input_format == (depth.values.shape, depth.values.dtype)

    def __call__(self, depth: DepthImage, with_floor: bool = True) -> SparseLayer:
        floor, self.fault = self._ground_estimator(depth.values)
        self._floor_plane.copy_(torch.tensor(floor))
        if self._device.type == "cuda":
            self._depth_bytes.copy_(
                (depth.pending_upload or ThreadedUpload(depth.values, self._device)).result().ravel()
            )
        else:
            self._depth_bytes.numpy().view(depth.values.dtype)[:] = depth.values.ravel()
        marks, columns = self._graphed_mark_surfaces().cpu().numpy(), self._polar_grid.columns
        pixels = np.flatnonzero(marks.any(1)).astype(np.int32)
        pixels = pixels if with_floor and not self.fault else pixels[pixels // columns == OBSTACLE]
        context = np.eye(len(SURFACE_CHANNELS), dtype=np.float32)[pixels // columns]
        return SparseLayer(
            MEASURED_LAYER_NAME, self._polar_grid, *map(torch.from_numpy, (pixels, marks[pixels], context))
        )

    def _mark_surfaces(self) -> Tensor:
        """Return bool `[surface * column, bin]`. Every shape is static, for CUDA graph capture."""
        grid, settings = self._polar_grid, self._settings
        if self._input_format[1].kind == "f":
            depth = self._depth_bytes.view(torch.float32)
        else:
            depth = (self._depth_bytes.view(torch.int16).int() & 0xFFFF).float()
        tolerance = settings.obstacle_min_height_m
        height, bin_position = (depth * self._ray_z).add_(self._mount_height_m), depth * self._bins_per_unit
        # NaN fails every comparison.
        is_measured = (depth > 0) & (depth < math.inf)
        is_low = height < tolerance
        is_in_range = is_measured & (bin_position < grid.bins - 1)
        is_in_range &= (height > -tolerance) & (height <= settings.obstacle_max_height_m)
        is_edge = self._find_edges(depth, height, is_measured, is_in_range & is_low)
        start_index = torch.where(is_edge, self._edge_start, self._floor_start)
        point_index = (
            torch.where(is_low, start_index, self._obstacle_start) + (bin_position + is_low * 0.5).int()
        )
        is_hole = self._find_holes(is_measured)
        is_post = self._find_posts(is_hole, is_in_range & is_low)
        hole_point = torch.where(is_post, self._post_point, self._hole_point)
        point_index = torch.where(
            is_in_range, point_index, torch.where(is_hole, hole_point, self._dummy_point)
        )
        point_count = grid.rows * grid.columns * grid.bins
        pixel_counts = torch.zeros(point_count + DUMMY_POINT_COUNT, device=self._device).index_add_(
            0, point_index.long(), self._ones
        )
        pixel_counts = pixel_counts[:point_count].view(grid.rows, grid.columns, grid.bins)
        marks = pixel_counts > 0
        floor, obstacles, holes, _ = marks.unbind()
        holes &= pixel_counts[HOLE] > pixel_counts[FLOOR]
        floor[:, 1:-1] |= floor[:, :-2] & floor[:, 2:]  # fill gaps from depth quantisation; holes have none
        floor &= ~holes
        obstacles[1:] |= obstacles[:-1].clone()
        obstacles[:, 1:] |= obstacles[:, :-1].clone()
        return marks.view(-1, grid.bins)

    def _find_holes(self, is_measured: Tensor) -> Tensor:
        """Return the mask of pixels without depth, excluding the blank border that depth alignment leaves."""
        measured = is_measured.view(self._input_format[0])
        rows, columns = (
            margin & (measured.sum(axis) < BLANK_LINE_FRACTION * measured.shape[axis])
            for margin, axis in zip(self._margins, (1, 0), strict=True)
        )
        return ~(measured | rows[:, None] | columns).ravel()

    def _find_posts(self, is_hole: Tensor, is_floor: Tensor) -> Tensor:
        """Return the mask of floor pixels at which a post, a thin vertical obstacle without depth, stands.

        Such a pixel has floor to its left and right, and holes (pixels without depth) above it. A post has
        too few pixels to outnumber the floor pixels of its range bin.
        """
        return is_floor[self._probes[:2]].all(0) & is_hole[self._probes[2:]].all(0)

    def _find_edges(self, depth: Tensor, height: Tensor, is_measured: Tensor, is_floor: Tensor) -> Tensor:
        """Return the pixels at floor height that border a drop-off, or protrude from the fitted floor.

        A cell that is partly floor and partly a drop-off contains such a border, whatever its size.
        """
        tolerance, shape = self._settings.obstacle_min_height_m, self._input_format[0]
        # In a narrow trench only the top of the far wall is visible, as an abrupt step down.
        max_neighbour_height = _reduce_neighbourhood(
            torch.where(is_floor, height, -tolerance).view(shape), torch.maximum
        ).ravel()
        is_step = (height < -tolerance / 2) & (max_neighbour_height - height > tolerance / 2)
        is_drop_off = is_measured & (is_step | (height <= -tolerance))
        is_border = (
            _reduce_neighbourhood(is_drop_off.byte().view(shape), torch.add).ravel() >= MIN_DROP_OFF_PIXELS
        )
        slope_x, slope_y, offset = self._floor_plane.unbind()
        fitted_height = (self._ray_x * slope_x + self._ray_y * slope_y) * depth + offset
        return is_border | (height - fitted_height >= tolerance)


def _compute_post_probes(camera: Camera, rays: np.ndarray, hits_ground: np.ndarray) -> np.ndarray:
    """Return the indices, `[probe, pixel]`, of the pixels that are tested for a post (a thin obstacle).

    A probe is the projection of a pixel's ground point after an offset: POST_WIDTH_M to the left, the same to
    the right, then each of POST_HEIGHTS_M up. A pixel outside `hits_ground` is its own probe.
    """
    height, width = rays.shape[:2]
    intrinsics = scale_intrinsics(camera.intrinsics, width, height)
    pose, ground_rays = np.array(camera.ground_from_camera), rays.reshape(-1, 3)[hits_ground]
    ground_points = ground_rays * (camera.ground_z - pose[2, 3]) / ground_rays[:, 2:]
    bearing = np.arctan2(ground_points[:, 1], ground_points[:, 0])
    lateral_offset = POST_WIDTH_M * np.column_stack(
        [-np.sin(bearing), np.cos(bearing), np.zeros(len(ground_points))]
    )
    probes = np.tile(np.arange(height * width), (2 + len(POST_HEIGHTS_M), 1))
    for probe, offset in zip(
        probes, (lateral_offset, -lateral_offset, *((0, 0, z) for z in POST_HEIGHTS_M)), strict=True
    ):
        pixels = np.nan_to_num(intrinsics.project_points((ground_points + offset) @ pose[:3, :3]))
        probe[hits_ground] = pixels.round().clip(0, (width - 1, height - 1)) @ (1, width)
    return probes


def _reduce_neighbourhood(image: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Reduce each pixel's 3 x 3 neighbourhood with `combine`."""
    for axis, size in enumerate(image.shape):
        source, image = image, image.clone()
        for target_start, source_start in ((0, 1), (1, 0)):
            target = image.narrow(axis, target_start, size - 1)
            target.copy_(combine(target, source.narrow(axis, source_start, size - 1)))
    return image


def _build_polar_grid(bearings: np.ndarray, max_range_m: float) -> Frustum:
    min_bearing, max_bearing = (float(bearings.min()), float(bearings.max())) if len(bearings) else (0.0, 0.0)
    step = max(BIN_SIZE_M, max_range_m / MAX_BINS)
    columns = math.floor((max_bearing - min_bearing) * max_range_m / step) + 2
    return Frustum(
        "fan",
        len(SURFACE_CHANNELS),
        columns,
        math.ceil(max_range_m / step) + 1,
        0,
        1,
        min_bearing,
        step / max_range_m,
        0,
        step,
    )
