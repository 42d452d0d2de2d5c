"""Crops a model's output to the `area` setting, and selects the requested classes."""

import math
from dataclasses import replace

from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.decoders.lift_splat.views import build_model_grid
from bev_fusion.settings import FusionSettings
from delta_perception.errors import InputError
from delta_perception.models.lift_splat.config import ModelConfig


class OutputSelector:
    def __init__(self, config: ModelConfig, settings: FusionSettings) -> None:
        grid, self._classes = build_model_grid(config), config.classes
        if settings.cell_size_m not in (0, grid.cell_size):
            raise InputError(
                f"The model {settings.model} was trained with cells of {grid.cell_size:g} m. Leave "
                f"cell_size_m at 0, not {settings.cell_size_m:g}."
            )
        self._is_full_grid = not settings.area
        x_min, x_max, y_min, y_max = settings.area or (grid.x_min, grid.x_max, grid.y_min, grid.y_max)
        self._rows = _compute_cell_slice(
            (y_min - grid.y_min) / grid.cell_size, (y_max - grid.y_min) / grid.cell_size, grid.rows
        )
        self._columns = _compute_cell_slice(
            (x_min - grid.x_min) / grid.cell_size, (x_max - grid.x_min) / grid.cell_size, grid.columns
        )
        if self._rows.start >= self._rows.stop or self._columns.start >= self._columns.stop:
            raise InputError(
                f"The area lies outside the model's grid, whose x runs from {grid.x_min:g} to "
                f"{grid.x_max:g} and y from {grid.y_min:g} to {grid.y_max:g}. Give an area within it, not "
                f"{list(settings.area)}."
            )

    def __call__(self, output: HeadOutput, classes: tuple[str, ...]) -> HeadOutput:
        if classes != self._classes:
            objects = [detection for detection in output.objects if detection.label in classes]
            scores = output.detection_grid[list(map(self._classes.index, classes))]
            output = replace(output, objects=objects, detection_grid=scores)
        if self._is_full_grid:
            return output
        grid, rows, columns = output.grid, self._rows, self._columns
        return HeadOutput(
            replace(
                grid,
                x_min=grid.x_min + columns.start * grid.cell_size,
                y_min=grid.y_min + rows.start * grid.cell_size,
                columns=columns.stop - columns.start,
                rows=rows.stop - rows.start,
            ),
            output.objects,
            output.detection_grid[:, rows, columns].copy(),
            output.coverage[rows, columns].copy(),
            None if output.occupancy is None else output.occupancy[rows, columns].copy(),
            output.voxels and replace(output.voxels, labels=output.voxels.labels[:, rows, columns].copy()),
        )


def _compute_cell_slice(start: float, end: float, count: int) -> slice:
    """Return the slice of cells that covers `start` to `end`, clamped to [0, `count`]."""
    return slice(math.floor(min(max(start, 0), count) + 1e-6), math.ceil(min(max(end, 0), count) - 1e-6))
