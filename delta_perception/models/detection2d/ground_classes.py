"""The COCO classes that stand on the ground, with their size priors in metres."""

from collections.abc import Sequence
from typing import NamedTuple

from delta_perception.errors import InputError
from delta_perception.settings import format_suggestion


class SizePrior(NamedTuple):
    length: float
    width: float
    height: float
    relative_height_sigma: float  # the height's standard deviation, divided by the height


DEFAULT_SIZE_PRIORS = {
    "person": SizePrior(0.55, 0.55, 1.72, 0.06),
    "bicycle": SizePrior(1.7, 0.55, 1.05, 0.12),
    "motorcycle": SizePrior(2.1, 0.8, 1.2, 0.12),
    "car": SizePrior(4.5, 1.85, 1.6, 0.12),
    "truck": SizePrior(6.5, 2.4, 2.7, 0.25),
    "bus": SizePrior(11.0, 2.6, 3.2, 0.12),
    "dog": SizePrior(0.8, 0.3, 0.6, 0.3),
    "cat": SizePrior(0.45, 0.2, 0.3, 0.25),
    "bench": SizePrior(1.6, 0.55, 0.8, 0.2),
    "chair": SizePrior(0.55, 0.55, 0.88, 0.15),
    "couch": SizePrior(2.0, 0.9, 0.85, 0.12),
    "dining table": SizePrior(1.5, 0.9, 0.75, 0.1),
    "potted plant": SizePrior(0.5, 0.5, 0.9, 0.4),
    "suitcase": SizePrior(0.45, 0.3, 0.7, 0.25),
}
OPTIONAL_SIZE_PRIORS = {
    "train": SizePrior(25.0, 2.9, 3.8, 0.12),
    "fire hydrant": SizePrior(0.35, 0.35, 0.75, 0.2),
    "parking meter": SizePrior(0.35, 0.35, 1.45, 0.2),
    "horse": SizePrior(2.3, 0.7, 1.9, 0.15),
    "cow": SizePrior(2.3, 0.8, 1.45, 0.15),
    "sheep": SizePrior(1.2, 0.5, 0.85, 0.2),
    "bed": SizePrior(2.05, 1.5, 0.7, 0.3),
    "toilet": SizePrior(0.7, 0.4, 0.75, 0.2),
    "refrigerator": SizePrior(0.7, 0.7, 1.7, 0.2),
}
SIZE_PRIORS = DEFAULT_SIZE_PRIORS | OPTIONAL_SIZE_PRIORS


def select_classes(requested: Sequence[str], labels: Sequence[str]) -> tuple[str, ...]:
    """Return the `requested` classes, or the default classes if it is empty, among a model's `labels`."""
    supported = [name for name in SIZE_PRIORS if name in labels]
    if not supported:
        raise InputError(
            f"The model has no class that stands on the ground: its labels start with {list(labels)[:5]}. "
            "Use one with COCO's class names."
        )
    for name in requested:
        if name not in supported:
            raise InputError(
                f"The model cannot project the class {name!r} to the ground. "
                f"{format_suggestion(name, supported)}"
            )
    return tuple(dict.fromkeys(requested)) or tuple(
        [name for name in supported if name in DEFAULT_SIZE_PRIORS] or supported
    )
