"""Scores a fitted model against its teacher on the held-out frame sets."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.grid import OCCUPIED
from bev_fusion.occupancy.footprints import draw_footprints
from bev_fusion.result import Detection, FusionResult
from delta_perception.models.lift_splat.config import ModelConfig
from delta_tools.fitting.calibration import MATCH_DISTANCE_M
from delta_tools.fitting.samples import TrainingSamples, filter_detections_to_grid
from delta_tools.metrics.objects import GroundPoint, ObjectMetrics
from delta_tools.metrics.occupancy import OccupancyMetrics

MIN_MODA, MIN_IOU, MAX_FALSE_FREE_RATE = 0.6, 0.4, 0.01
MAJOR_CLASS_FRACTION, MIN_RECALL = 0.1, 0.5  # per class, so that a frequent class cannot mask another


@dataclass(frozen=True)
class FitReport:
    """The held-out metrics of a fit. The field names are stored in the model file's notes."""

    learned_frame_sets: int
    held_out_frame_sets: int
    objects: dict[str, Any] | None  # in the format of `evaluate`
    occupancy: dict[str, Any] | None
    shown_floor: bool  # whether the training samples had enough floor labels
    work_share: float
    warnings: list[str] = field(default_factory=list)

    @property
    def has_free_space(self) -> bool:
        """Whether the model was trained on floor labels and passed the free-space checks."""
        occupancy = self.occupancy
        if not (occupancy and self.shown_floor and occupancy["occupied_cells"] and occupancy["free_recall"]):
            return False
        return bool(
            occupancy["false_free_rate"] < MAX_FALSE_FREE_RATE and occupancy["occupancy_iou"] >= MIN_IOU
        )

    @property
    def failed_checks(self) -> list[str]:
        """A description of each failed quality check. Empty if the model passes."""
        failures = []
        if (objects := self.objects) and objects["labels"]:
            if objects["moda"] < MIN_MODA:
                failures.append(f"its MODA is under {MIN_MODA}")
            failures += [
                f"it finds under {MIN_RECALL:.0%} of the class {name}"
                for name, scores in objects["classes"].items()
                if (scores["labels"] >= MAJOR_CLASS_FRACTION * objects["labels"] or name == "person")
                and scores["labels"] >= self.held_out_frame_sets / 2
                and scores["recall"] < MIN_RECALL
            ]
        if (occupancy := self.occupancy) and occupancy["occupied_cells"]:
            if occupancy["occupancy_iou"] < MIN_IOU:
                failures.append(f"its occupancy IoU is under {MIN_IOU}")
            if occupancy["false_free_rate"] >= MAX_FALSE_FREE_RATE:
                failures.append(f"it calls {MAX_FALSE_FREE_RATE:.0%} or more of the obstacle cells free")
        return failures

    def format_summary(self, model_path: Path) -> str:
        lines = [
            f"Trained on {self.learned_frame_sets} frame sets. On {self.held_out_frame_sets} held-out frame "
            "sets from the end of the recording:"
        ]
        if self.objects:
            lines.append(f"\nAgainst the teacher's model-labelled objects, within {MATCH_DISTANCE_M:g} m")
            lines.append(f"  {'':14}{'labels':>8}{'MODA':>8}{'precision':>11}{'recall':>8}")
            for name, scores in (*self.objects["classes"].items(), ("all", self.objects)):
                moda, precision, recall = (
                    _format_score(scores[key]) for key in ("moda", "precision", "recall")
                )
                lines.append(f"  {name:14}{scores['labels']:8}{moda:>8}{precision:>11}{recall:>8}")
        if occupancy := self.occupancy:
            lines += [
                "\nAgainst the measured depth, from colour alone",
                f"  occupancy IoU        {_format_score(occupancy['occupancy_iou'])}",
                f"  obstacle cells free  {occupancy['false_free_cells']} of {occupancy['occupied_cells']}",
                f"  floor cells free     {_format_score(occupancy['free_recall'])}",
            ]
        lines.append(f"\nIts thresholds skip {1 - self.work_share:.0%} of the backbone's work.")
        if self.has_free_space:
            lines.append("It has learned free space, which stays off unless you set --learned-free-space.")
        else:
            reason = "it failed the free-space check" if self.shown_floor else "it had no floor labels"
            lines.append(f"It will never report a cell as free: {reason}.")
        if failures := self.failed_checks:
            lines.append(
                f"This model is POOR: {'; '.join(failures)}. Do not rely on {model_path}. Check the teacher "
                "with replay, record for longer and with more variety, or raise --steps."
            )
        else:
            lines.append(f"Use it with --model {model_path}")
        return "\n".join(lines)


def score_outputs(
    head_outputs: Iterable[HeadOutput], samples: TrainingSamples, config: ModelConfig
) -> tuple[Any, Any]:
    """Return the object and occupancy summaries. Each is None if the model lacks that output."""
    occupancy_metrics, camera_positions = (
        OccupancyMetrics(),
        tuple((camera.position[0], camera.position[1]) for camera in samples.cameras),
    )

    def select_ground_points(detections: list[Detection]) -> list[GroundPoint]:
        selected = (
            detection
            for detection in filter_detections_to_grid(detections, config)
            if detection.label in config.classes
        )
        return [
            GroundPoint(detection.label, detection.x, detection.y, detection.score) for detection in selected
        ]

    with closing(ObjectMetrics(MATCH_DISTANCE_M)) as object_metrics:
        for index, head_output in enumerate(head_outputs):
            object_metrics.add_frame(
                select_ground_points(head_output.objects), select_ground_points(samples.objects[index])
            )
            if head_output.occupancy is not None:
                occupancy_metrics.add_frame(
                    _to_fusion_result(head_output, head_output.occupancy),
                    samples.cell_states[index].cpu().numpy(),
                    camera_positions,
                )
        return (
            object_metrics.get_summary() if config.classes else None,
            occupancy_metrics.get_summary() if config.head_settings["obstacles"] else None,
        )


def _to_fusion_result(head_output: HeadOutput, occupancy: np.ndarray) -> FusionResult:
    footprints = draw_footprints(head_output.grid, head_output.objects)
    occupancy = np.where(footprints > 0, OCCUPIED, occupancy)
    return FusionResult(
        0,
        "",
        head_output.grid,
        (),
        (),
        (),
        occupancy,
        footprints,
        head_output.detection_grid,
        head_output.coverage,
    )


def _format_score(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
