"""Scores one bag."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from delta_perception.errors import InputError
from delta_perception.sync.sensor_input import COMPRESSED_IMAGE, IMAGE
from delta_tools.bags import Bag
from delta_tools.bags.records import DETECTIONS, OCCUPANCY_GRID, POINT_CLOUD
from delta_tools.evaluation import ground_truth
from delta_tools.evaluation.classes import format_names
from delta_tools.evaluation.comparison import GroundTruthComparison
from delta_tools.evaluation.request import EvaluationRequest
from delta_tools.evaluation.summary_metrics import extract_metrics
from delta_tools.evaluation.timeline import TimeSeries
from delta_tools.replay.playback import Playback

LABEL_TYPES = (DETECTIONS, OCCUPANCY_GRID)
RANGE_TYPES = (POINT_CLOUD, IMAGE, COMPRESSED_IMAGE)


@dataclass(frozen=True)
class BagEvaluation:
    """One bag's entry in report.json, and its images.

    If the bag was not scored, `report` has only the keys `bag` and `error`.
    """

    report: dict[str, Any]
    images: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_error(cls, request: EvaluationRequest, cause: object) -> "BagEvaluation":
        return cls({"bag": str(request.bag), "error": str(cause)})


def evaluate_bag(request: EvaluationRequest) -> BagEvaluation:
    """Play back `request.bag`, and compare each frame set with every requested reference."""
    with Bag(request.bag) as bag, ExitStack() as exit_stack:
        lidar = request.lidar and _resolve_topic(bag, request.lidar, RANGE_TYPES, "--lidar")
        playback = Playback(
            bag, request.playback_config, excluded_topic="" if request.ground_truth_is_input else lidar
        )
        comparisons = {
            section: exit_stack.enter_context(
                closing(GroundTruthComparison(source, playback, request.scoring))
            )
            for section, source in _create_sources(playback, request, lidar, exit_stack).items()
        }
        latency_series, work_series = TimeSeries(), TimeSeries()
        for step in exit_stack.enter_context(
            closing(playback.run_steps(show_progress=request.show_progress))
        ):
            work_series.add_sample(step.elapsed_s, {"work": step.work_share})
            if step.index:  # step 0 is the warm-up
                latency_series.add_sample(step.elapsed_s, {"latency_ms": 1e3 * step.latency_s})
            for comparison in comparisons.values():
                comparison.add_step(step)

        report = playback.build_report()
        report["warnings"] += [
            warning for comparison in comparisons.values() for warning in comparison.get_warnings()
        ]
        report |= {section: comparison.get_summary() for section, comparison in comparisons.items()}
        if lidar and bag.topics[lidar].type != POINT_CLOUD and not request.ground_truth_is_input:
            report["warnings"].append(
                f"{lidar} is the ground truth, so it was not a camera input. To use it as both, give --depth."
            )
        if not (request.labels or lidar) and (unused_topics := bag.find_topics(*LABEL_TYPES, POINT_CLOUD)):
            report["warnings"].append(
                f"To score against {format_names(unused_topics)}, name it with --labels or --lidar."
            )

        from delta_tools.evaluation.plots import draw_plots  # slow import, deferred until scoring succeeds

        images = draw_plots(report, comparisons, latency_series, work_series)
        return BagEvaluation({"bag": report["bag"], "figures": extract_metrics(report)} | report, images)


def _create_sources(
    playback: Playback, request: EvaluationRequest, lidar: str, exit_stack: ExitStack
) -> dict[str, ground_truth.GroundTruthSource]:
    sources: dict[str, ground_truth.GroundTruthSource] = {}
    if isinstance(request.labels, Path):
        sources["labels"] = ground_truth.LabelTableSource(
            playback, request.labels, request.scoring, exit_stack
        )
    elif request.labels:
        topic = _resolve_topic(playback.bag, request.labels, LABEL_TYPES, "--labels")
        source_class = (
            ground_truth.DetectionTopicSource
            if playback.bag.topics[topic].type == DETECTIONS
            else ground_truth.GridTopicSource
        )
        sources["labels"] = source_class(playback, topic, request.scoring, exit_stack)
    if lidar:
        sources["lidar"] = ground_truth.RangeTopicSource(playback, lidar, request.scoring, exit_stack)
    if request.agreement:
        sources["agreement"] = ground_truth.DenseNetworkSource(playback)
    return sources


def _resolve_topic(bag: Bag, name: str, types: tuple[str, ...], option: str) -> str:
    candidates = bag.find_topics(*types)
    if matched_topic := next((topic for topic in candidates if topic.strip("/") == name.strip("/")), None):
        return matched_topic
    type_names = " or ".join(message_type.rpartition("/")[2] for message_type in types)
    hint = f"Use one of: {format_names(candidates)}." if candidates else "It has no such topic at all."
    raise InputError(
        f"{option} {name}: {'there is no such file, and ' if option == '--labels' else ''}{bag.path} has no "
        f"{type_names} messages on a topic of that name. {hint}"
    )
