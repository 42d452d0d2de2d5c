"""Detects labels that describe the same object twice."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from delta_tools.metrics.objects import GroundPoint

DUPLICATE_DISTANCE_M = 0.2
MAX_BURST_GAP_NS = 5_000_000

StampedLabels = tuple[int, list[GroundPoint]]


def count_duplicates(labels: Sequence[GroundPoint]) -> int:
    """Count the labels that are within DUPLICATE_DISTANCE_M of another label of the same class."""
    if not labels:
        return 0
    points = _embed_labels(labels)
    return int((KDTree(points).query(points, k=2)[0][:, 1] <= DUPLICATE_DISTANCE_M).sum())


def find_nearest_burst(time: int, candidates: Sequence[StampedLabels]) -> list[StampedLabels]:
    """Return the burst that contains the candidate nearest to `time`, sorted by distance from `time`.

    A burst is a sequence of `candidates` whose consecutive stamps differ by at most MAX_BURST_GAP_NS.
    """
    offsets = np.array([stamp - time for stamp, _ in candidates])
    burst_ids = np.cumsum(np.diff(offsets, prepend=offsets[0]) > MAX_BURST_GAP_NS)
    order = np.argsort(abs(offsets), kind="stable")
    return [candidates[index] for index in order.tolist() if burst_ids[index] == burst_ids[order[0]]]


def deduplicate_labels(burst: Sequence[StampedLabels]) -> list[GroundPoint]:
    """Return the labels of `burst`, except those that duplicate a label of an earlier entry."""
    labels = [label for _, group in burst for label in group]
    if len(burst) == 1 or not labels:
        return labels
    ranks = np.repeat(np.arange(len(burst)), [len(group) for _, group in burst])
    first, second = KDTree(_embed_labels(labels)).query_pairs(DUPLICATE_DISTANCE_M, output_type="ndarray").T
    duplicate_indices = set(second[ranks[first] < ranks[second]].tolist())
    return [label for index, label in enumerate(labels) if index not in duplicate_indices]


def _embed_labels(labels: Sequence[GroundPoint]) -> np.ndarray:
    """Return points `[label, (x, y, class index)]`, so that different classes are at least 1 m apart."""
    classes: dict[str, int] = {}
    return np.array([(label.x, label.y, classes.setdefault(label.label, len(classes))) for label in labels])
