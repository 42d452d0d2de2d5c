"""Occupancy layers, and the combination of their evidence into one grid."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np

from bev_fusion.grid import FREE, OCCUPIED, UNKNOWN, Grid
from delta_perception.cameras import RectifiedCamera
from delta_perception.features import SparseLayer


class RangeMeasurement(NamedTuple):
    camera: RectifiedCamera
    layer: SparseLayer
    current_from_previous: np.ndarray | None  # 3 x 3 motion since the measurement; None: negligible


@dataclass(frozen=True, eq=False)
class OccupancyInput:
    """The inputs of all occupancy layers for one stamp. Arrays are int8 `[row, column]`."""

    grid: Grid
    detection_map: np.ndarray | None = None  # the score of the object that covers each cell, or UNKNOWN
    model_occupancy: np.ndarray | None = None  # cell values from a model that predicts occupancy
    range_measurements: Mapping[str, RangeMeasurement] = field(default_factory=dict)  # by sensor


@dataclass(eq=False)
class OccupancyEvidence:
    """Lists of bool `[row, column]` masks. A layer only appends, so the order of layers does not matter."""

    grid: Grid
    free: list[np.ndarray] = field(default_factory=list)  # floor was observed
    static: list[np.ndarray] = field(default_factory=list)  # an obstacle that is not a detected object
    dynamic: list[np.ndarray] = field(default_factory=list)  # a detected object, which may move

    def to_occupancy(self) -> np.ndarray:
        """Return int8 cell values. Any obstacle overrides free, and a cell without evidence is UNKNOWN."""
        occupancy = self._fill_cells(self.static + self.dynamic, OCCUPIED)
        return np.maximum(occupancy, self._fill_cells(self.free, FREE)) if self.free else occupancy

    def _fill_cells(self, masks: list[np.ndarray], value: int) -> np.ndarray:
        """Return `value` where any of `masks` is set, and UNKNOWN elsewhere."""
        if not masks:
            return np.full(self.grid.shape, UNKNOWN, np.int8)
        # Several times faster than np.where.
        return reduce(np.logical_or, masks).view(np.int8) * np.int8(value - UNKNOWN) + np.int8(UNKNOWN)


class OccupancyLayer(Protocol):
    def update_evidence(self, evidence: OccupancyEvidence, inputs: OccupancyInput) -> None:
        """Set the cells of `evidence` that this layer's part of `inputs` supports."""


class DetectionLayer:
    """Marks the footprints of detected objects. The absence of a detection is no evidence of floor."""

    def update_evidence(self, evidence: OccupancyEvidence, inputs: OccupancyInput) -> None:
        if inputs.detection_map is not None:
            evidence.dynamic.append(inputs.detection_map > 0)


class ModelOccupancyLayer:
    """Marks the obstacles and the floor that the model predicts, if it predicts any."""

    def update_evidence(self, evidence: OccupancyEvidence, inputs: OccupancyInput) -> None:
        if inputs.model_occupancy is not None:
            evidence.free.append(inputs.model_occupancy == FREE)
            evidence.static.append(inputs.model_occupancy == OCCUPIED)


def collect_evidence(layers: Iterable[OccupancyLayer], inputs: OccupancyInput) -> OccupancyEvidence:
    """Return the union of the evidence of all `layers`."""
    evidence = OccupancyEvidence(inputs.grid)
    for layer in layers:
        layer.update_evidence(evidence, inputs)
    return evidence
