"""Platt scaling: an affine map of each class's logits, so that a score of 0.5 is a probability of 50%."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import logit

from bev_fusion.result import Detection

MATCH_DISTANCE_M = 1.0
MIN_CALIBRATION_SCORE = 0.1
SLOPE_BOUNDS, INTERCEPT_BOUNDS = (1.0, 3.0), (-3.0, 6.0)
REGULARIZATION_WEIGHT = 0.3  # keeps a class with few peaks close to its uncalibrated scores


class PlattScaler:
    """Collects matched and unmatched detections, and fits a logistic regression for each class."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._peaks: dict[str, list[tuple[float, bool]]] = {name: [] for name in classes}

    def add_detections(self, detections: Sequence[Detection], labels: Sequence[Detection]) -> None:
        """Match `detections`, sorted by descending score, greedily to the nearest unmatched `labels`."""
        unmatched_labels = list(labels)
        for detection in detections:
            distances = [
                math.hypot(detection.x - label.x, detection.y - label.y)
                if label.label == detection.label
                else math.inf
                for label in unmatched_labels
            ]
            if is_match := min(distances, default=math.inf) <= MATCH_DISTANCE_M:
                del unmatched_labels[distances.index(min(distances))]
            self._peaks[detection.label].append((detection.score, is_match))

    def fit_coefficients(self) -> list[tuple[float, float]]:
        """Return each class's slope and intercept."""
        return [_fit_logistic(*np.array(peaks, float).reshape(-1, 2).T) for peaks in self._peaks.values()]


def _fit_logistic(scores: np.ndarray, is_match: np.ndarray) -> tuple[float, float]:
    logits, signs = logit(scores.clip(max=0.999)), 1 - 2 * is_match

    def compute_cost(coefficients: np.ndarray) -> float:
        log_loss = np.logaddexp(0, signs * (coefficients[0] * logits + coefficients[1])).sum()
        return float(log_loss + REGULARIZATION_WEIGHT * ((coefficients - (1, 0)) ** 2).sum())

    slope, intercept = minimize(
        compute_cost, np.array([1.0, 0.0]), bounds=(SLOPE_BOUNDS, INTERCEPT_BOUNDS)
    ).x.tolist()
    return slope, intercept
