"""Scores objects by their centres on the ground: CLEAR's MODA and MODP, precision, recall and AP."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from delta_tools.evaluation.summary_metrics import compute_ratio
from delta_tools.metrics.average_precision import DISTANCES_M, DetectionRanking, compute_average_precision


class GroundPoint(NamedTuple):
    """The centre of a detection or a label in the ground frame, in metres."""

    label: str
    x: float
    y: float
    score: float = 1.0


class MatchResult(NamedTuple):
    """The result of matching detections to labels in one frame set."""

    matched: list[GroundPoint]  # labels that have a detection
    missed: list[GroundPoint]
    false_positives: list[GroundPoint]


@dataclass
class MatchCounts:
    """Match counts accumulated over frame sets."""

    matches: int = 0
    misses: int = 0
    false_positives: int = 0
    modp_sum: float = 0.0  # the sum over the matches of 1 - distance / the matching distance

    @classmethod
    def sum_counts(cls, summands: Collection["MatchCounts"]) -> "MatchCounts":
        return cls(*(sum(getattr(counts, field.name) for counts in summands) for field in fields(cls)))

    def compute_metrics(self) -> dict[str, Any]:
        label_count = self.matches + self.misses
        return {
            "labels": label_count,
            "matches": self.matches,
            "misses": self.misses,
            "false_positives": self.false_positives,
            "moda": compute_ratio(self.matches - self.false_positives, label_count),
            "modp": compute_ratio(self.modp_sum, self.matches),
            "precision": compute_ratio(self.matches, self.matches + self.false_positives),
            "recall": compute_ratio(self.matches, label_count),
        }


class ObjectMetrics:
    """Accumulates detection metrics. A detection can only match a label of the same class."""

    def __init__(self, max_distance_m: float) -> None:
        self._max_distance_m = max_distance_m
        self._counts: dict[str, MatchCounts] = {}
        self._ranking = DetectionRanking()

    def add_frame(self, detections: Collection[GroundPoint], labels: Collection[GroundPoint]) -> MatchResult:
        match_result = MatchResult([], [], [])
        for name in sorted({point.label for point in (*detections, *labels)}):
            class_detections, class_labels = (
                [point for point in points if point.label == name] for points in (detections, labels)
            )
            distance = cdist(_stack_centres(class_detections), _stack_centres(class_labels))
            rows, columns = match_points_by_distance(distance, self._max_distance_m)
            counts = self._counts.setdefault(name, MatchCounts())
            counts.matches += len(rows)
            counts.misses += len(class_labels) - len(rows)
            counts.false_positives += len(class_detections) - len(rows)
            counts.modp_sum += float((1 - distance[rows, columns] / self._max_distance_m).sum())
            self._ranking.add_detections(name, [point.score for point in class_detections], distance)
            match_result.matched.extend(class_labels[index] for index in columns)
            match_result.missed.extend(
                class_labels[index] for index in np.delete(np.arange(len(class_labels)), columns)
            )
            match_result.false_positives.extend(
                class_detections[index] for index in np.delete(np.arange(len(class_detections)), rows)
            )
        return match_result

    def compute_precision_curves(self) -> dict[str, np.ndarray]:
        """Return the precision `[distance, recall step]` of each class that has labels."""
        label_counts = {name: counts.matches + counts.misses for name, counts in sorted(self._counts.items())}
        return {
            name: self._ranking.compute_precision_curves(name, count)
            for name, count in label_counts.items()
            if count
        }

    def get_summary(self) -> dict[str, Any]:
        aps_by_class = {
            name: compute_average_precision(curves)
            for name, curves in self.compute_precision_curves().items()
        }
        classes: dict[str, dict[str, Any]] = {
            name: counts.compute_metrics() | {"map": None, "ap": {}}
            for name, counts in sorted(self._counts.items())
        }
        for name, distance_aps in aps_by_class.items():
            classes[name]["ap"] = {
                f"{distance_m:g}": compute_ratio(ap, 1)
                for distance_m, ap in zip(DISTANCES_M, distance_aps, strict=True)
            }
            classes[name]["map"] = compute_ratio(distance_aps.sum(), len(distance_aps))
        return {
            "match_distance_m": self._max_distance_m,
            **MatchCounts.sum_counts(self._counts.values()).compute_metrics(),
            "map": compute_ratio(
                sum(distance_aps.mean() for distance_aps in aps_by_class.values()), len(aps_by_class)
            ),
            "classes": classes,
        }

    def close(self) -> None:
        self._ranking.close()


def match_points_by_distance(distance: np.ndarray, max_distance_m: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column indices of a one-to-one matching in the matrix `distance`.

    The matching maximises the number of pairs within `max_distance_m`, then minimises their total distance.
    """
    in_range = distance <= max_distance_m
    out_of_range_cost = max_distance_m * (min(distance.shape) + 1)
    rows, columns = linear_sum_assignment(np.where(in_range, distance, out_of_range_cost))
    is_matched = in_range[rows, columns]
    return rows[is_matched], columns[is_matched]


def _stack_centres(points: Iterable[GroundPoint]) -> np.ndarray:
    return np.array([(point.x, point.y) for point in points], float).reshape(-1, 2)
