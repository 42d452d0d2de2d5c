"""A bag's summary metrics, and the --min and --max limits on them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from delta_perception.errors import InputError
from delta_perception.settings import format_suggestion


class MetricSpec(NamedTuple):
    """The display format of a metric, and the option that is required to measure it."""

    title: str
    format_string: str
    required_option: str = ""
    is_fraction: bool = True


LABELS_OPTION, OCCUPANCY_OPTIONS, AGREEMENT_OPTION = (
    "--labels",
    "--lidar, or --labels with an OccupancyGrid topic",
    "--agreement",
)
METRICS = {
    "moda": MetricSpec("MODA", "{:.3f}", LABELS_OPTION),
    "modp": MetricSpec("MODP", "{:.3f}", LABELS_OPTION),
    "precision": MetricSpec("Precision", "{:.3f}", LABELS_OPTION),
    "recall": MetricSpec("Recall", "{:.3f}", LABELS_OPTION),
    "map": MetricSpec("mAP", "{:.3f}", LABELS_OPTION),
    "occupancy_iou": MetricSpec("Occupied IoU", "{:.3f}", OCCUPANCY_OPTIONS),
    "free_iou": MetricSpec("Free IoU", "{:.3f}", OCCUPANCY_OPTIONS),
    "false_free_rate": MetricSpec("False free", "{:.2%}", OCCUPANCY_OPTIONS),
    "free_recall": MetricSpec("Free recall", "{:.1%}", OCCUPANCY_OPTIONS),
    "agreement": MetricSpec("Agreement", "{:.1%}", AGREEMENT_OPTION),
    "agreement_iou": MetricSpec("Grid agreement", "{:.1%}", AGREEMENT_OPTION),
    "work_skipped": MetricSpec("Work skipped", "{:.0%}"),
    "latency_median_ms": MetricSpec("Latency, median", "{:.1f} ms", is_fraction=False),
    "latency_p99_ms": MetricSpec("Latency, p99", "{:.1f} ms", is_fraction=False),
}


def compute_ratio(numerator: float, denominator: float) -> float | None:
    """Return the ratio rounded to 9 decimals, or None if `denominator` is 0."""
    return round(float(numerator / denominator), 9) if denominator else None


def format_metric(name: str, value: float | None) -> str:
    return "n/a" if value is None else METRICS[name].format_string.format(value)


def extract_metrics(report: Mapping[str, Any]) -> dict[str, float | None]:
    """Return the METRICS that a bag's `report` provides, by name."""
    labels, lidar = report.get("labels", {}), report.get("lidar", {})
    metrics = labels.get("objects", {}) | labels.get("occupancy", {}) | lidar.get("occupancy", {})
    if agreement := report.get("agreement"):
        objects = agreement["objects"]
        max_detection_count = objects["matches"] + max(objects["misses"], objects["false_positives"])
        metrics["agreement"] = compute_ratio(objects["matches"], max_detection_count)
        metrics["agreement_iou"] = agreement["occupancy"]["occupancy_iou"]
    metrics["work_skipped"] = report["work_skipped"]
    metrics |= {f"latency_{name}_ms": value for name, value in report["timings"]["latency_ms"].items()}
    return {name: metrics[name] for name in METRICS if name in metrics}


@dataclass(frozen=True)
class MetricLimit:
    """An inclusive lower or upper bound on one metric."""

    metric: str
    bound: str  # min or max
    value: float

    def check_metrics(self, metrics: Mapping[str, float | None]) -> dict[str, Any]:
        """Return this limit's `checks` entry for report.json. A missing or undefined metric fails."""
        actual = metrics.get(self.metric)
        passed = actual is not None and (
            actual >= self.value if self.bound == "min" else actual <= self.value
        )
        return {
            "figure": self.metric,
            "bound": self.bound,
            "limit": self.value,
            "value": actual,
            "passed": passed,
        }


def parse_limits(bound: str, arguments: Iterable[str]) -> list[MetricLimit]:
    """Parse `NAME=VALUE` arguments, where VALUE may be a percentage. `bound` is min or max."""
    limits = []
    for text in arguments:
        name, _, number = (part.strip() for part in text.partition("="))
        name = name.lower().replace("-", "_")
        if name not in METRICS:
            raise InputError(
                f"--{bound} {text}: there is no metric {name!r}. {format_suggestion(name, list(METRICS))}"
            )
        try:
            value = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(f"--{bound} {text} has no number. Write it as --{bound} {name}=0.9.")
        if METRICS[name].is_fraction and value > 1:
            raise InputError(f"--{bound} {text}: {name} is at most 1. Write {value / 100:g} or {value:g}%.")
        limits.append(MetricLimit(name, bound, value))
    return limits


def format_limit_check(check: Mapping[str, Any]) -> str:
    name, value = check["figure"], check["value"]
    expected = f"{'at least' if check['bound'] == 'min' else 'at most'} {check['limit']:g}"
    return (
        f"{name} {'could not be measured' if value is None else f'is {value:.6g}'}, and must be {expected}."
    )
