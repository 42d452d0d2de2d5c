"""Average precision by centre distance, as the nuScenes detection benchmark defines it."""

import sqlite3
from collections.abc import Sequence

import numpy as np

DISTANCES_M = (0.5, 1.0, 2.0, 4.0)
RECALLS = np.linspace(0, 1, 101)
FIRST_RECALL_STEP = 11  # only recalls over 10% count
MIN_PRECISION = 0.1
FETCH_BATCH_SIZE = 4096


class DetectionRanking:
    """Stores each detection's score and matches. Sorts them in a temporary file, to bound memory."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE detections (class TEXT, score REAL, hits INTEGER)")

    def add_detections(self, class_name: str, scores: Sequence[float], distance: np.ndarray) -> None:
        """Add the detections of one class in one frame set. `distance` is `[detection, label]`, in metres."""
        match_masks = [0] * len(scores)
        score_order = np.argsort(scores, kind="stable")[::-1] if distance.size else ()
        for bit, max_distance_m in enumerate(DISTANCES_M):
            unmatched_distance = distance.copy()
            for index in score_order:
                label_index = unmatched_distance[index].argmin()
                if unmatched_distance[index, label_index] < max_distance_m:
                    unmatched_distance[:, label_index] = np.inf
                    match_masks[index] |= 1 << bit
        rows = [
            (class_name, float(score), match_mask)
            for score, match_mask in zip(scores, match_masks, strict=True)
        ]
        self._database.executemany("INSERT INTO detections VALUES (?, ?, ?)", rows)

    def compute_precision_curves(self, class_name: str, label_count: int) -> np.ndarray:
        """Return the precision at each of `RECALLS`, as `[distance, recall step]`."""
        curves = np.zeros((len(DISTANCES_M), len(RECALLS)))
        cursor = self._database.execute(
            "SELECT hits FROM detections WHERE class = ? ORDER BY score DESC, rowid DESC", (class_name,)
        )
        ranks, match_counts = np.zeros(0), np.zeros((0, len(DISTANCES_M)))
        while rows := cursor.fetchmany(FETCH_BATCH_SIZE):
            # Each batch starts from the last point of the previous one, and updates the curve from it.
            start_recalls = (
                match_counts[-1] / label_count if len(match_counts) else np.zeros(len(DISTANCES_M))
            )
            batch_matches = (np.array(rows) >> np.arange(len(DISTANCES_M))) & 1
            match_counts = np.concatenate([match_counts[-1:], batch_matches]).cumsum(axis=0)
            ranks = np.concatenate([ranks[-1:], np.ones(len(rows))]).cumsum()
            for curve, column, start_recall in zip(curves, match_counts.T, start_recalls, strict=True):
                is_updated = start_recall <= RECALLS
                curve[is_updated] = np.interp(
                    RECALLS[is_updated], column / label_count, column / ranks, right=0
                )
        return curves

    def close(self) -> None:
        self._database.close()


def compute_average_precision(curves: np.ndarray) -> np.ndarray:
    """Return the AP for each distance, from `curves` of shape `[distance, recall step]`."""
    return (curves[:, FIRST_RECALL_STEP:] - MIN_PRECISION).clip(0).mean(axis=1) / (1 - MIN_PRECISION)
