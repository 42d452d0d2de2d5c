import pytest
import torch

from delta_perception.models.detection2d.agreement import (
    ScoredBoxes,
    compute_retained_fraction,
    compute_score_loss,
    match_confident_detections,
)


def make_person_boxes(*detections):
    """Return boxes of width 0.1 from `detections`, each a score and a centre x."""
    scores = torch.tensor([[[score] for score, _ in detections]])
    return ScoredBoxes(scores, torch.tensor([[[x, 0.5, 0.1, 0.3] for _, x in detections]]))


def test_match_requires_minimum_iou_and_score():
    dense = make_person_boxes((0.95, 0.1), (0.95, 0.4), (0.95, 0.7), (0.8, 0.9))
    sparse = make_person_boxes((0.99, 0.44), (0.75, 0.12), (0.6, 0.7), (0.0, 0.9))
    assert match_confident_detections(dense, sparse).tolist() == [True, False, False]


def test_spurious_and_missed_detections_are_penalized_equally():
    dense, sparse = make_person_boxes((0.95, 0.1), (0.0, 0.5)), make_person_boxes((0.95, 0.1), (0.95, 0.5))
    assert compute_retained_fraction(dense, sparse) == compute_retained_fraction(sparse, dense) == 0.5
    assert compute_score_loss(dense, sparse) == pytest.approx(0.95 / 3)
    assert (compute_retained_fraction(dense, dense), compute_score_loss(dense, dense)) == (1, 0)
