"""Agreement metrics between two runs of a detector on the same frames."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

HIGH_CONFIDENCE_SCORE = 0.9
MATCH_MIN_SCORE = 0.7
MATCH_MIN_IOU = 0.5


class ScoredBoxes(NamedTuple):
    """Scores `[image, query, class]`, and boxes `[image, query, 4]` as centre x, centre y, width, height."""

    scores: Tensor
    boxes: Tensor

    @classmethod
    def concatenate_batches(cls, batches: Sequence["ScoredBoxes"]) -> "ScoredBoxes":
        return cls(*(torch.cat(tensors) for tensors in zip(*batches, strict=True)))


def _match_scores(reference: ScoredBoxes, other: ScoredBoxes, min_score: float) -> tuple[Tensor, Tensor]:
    """Return the scores of `reference` above `min_score`, and the best matching score in `other` for each.

    A match has the same class and an IoU above `MATCH_MIN_IOU`.
    """
    image, query, label = torch.nonzero(reference.scores > min_score, as_tuple=True)
    is_overlapping = _compute_iou(reference.boxes[image, query, None], other.boxes[image]) > MATCH_MIN_IOU
    return reference.scores[image, query, label], (other.scores[image, :, label] * is_overlapping).amax(dim=1)


def match_confident_detections(reference: ScoredBoxes, other: ScoredBoxes) -> Tensor:
    """Return, for each high-confidence detection of `reference`, whether `other` has a match."""
    return _match_scores(reference, other, HIGH_CONFIDENCE_SCORE)[1] > MATCH_MIN_SCORE


def compute_score_loss(dense: ScoredBoxes, sparse: ScoredBoxes) -> float:
    """Return the mean score that a detection of either run loses in the other: a smooth loss for tuning."""
    score_pairs = (
        _match_scores(dense, sparse, MATCH_MIN_SCORE),
        _match_scores(sparse, dense, MATCH_MIN_SCORE),
    )
    losses = torch.cat([(score - matched_score).clamp(min=0) for score, matched_score in score_pairs])
    return losses.mean().item() if len(losses) else 0.0


def compute_retained_fraction(dense: ScoredBoxes, sparse: ScoredBoxes) -> float:
    """Return the fraction of high-confidence detections that have a match in the other run.

    It is the minimum over both directions, so spurious and missed detections are penalized equally.
    """
    directions = (match_confident_detections(dense, sparse), match_confident_detections(sparse, dense))
    return min(is_matched.double().mean().item() if len(is_matched) else 1.0 for is_matched in directions)


def _compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection over union of boxes `[..., 4]` given as centre and size."""
    (centre, size), (other_centre, other_size) = first.chunk(2, dim=-1), second.chunk(2, dim=-1)
    overlap = (size + other_size) / 2 - (centre - other_centre).abs()
    intersection = torch.minimum(overlap, torch.minimum(size, other_size)).clamp(min=0).prod(dim=-1)
    return intersection / (size.prod(dim=-1) + other_size.prod(dim=-1) - intersection)
