"""Compares each frame set with one ground truth source, and accumulates the metrics."""

from collections import Counter
from typing import Any

from delta_perception.errors import InputError
from delta_tools.evaluation.classes import format_names, match_classes
from delta_tools.evaluation.ground_truth import GroundTruthSource, to_ground_points
from delta_tools.evaluation.label_table import ANY_CLASS
from delta_tools.evaluation.request import ScoringConfig
from delta_tools.evaluation.timeline import TimeSeries
from delta_tools.evaluation.worst_frames import FrameErrors, WorstFrames
from delta_tools.metrics.objects import GroundPoint, MatchResult, ObjectMetrics
from delta_tools.metrics.occupancy import OccupancyMetrics
from delta_tools.replay.playback import Playback, PlaybackStep


class GroundTruthComparison:
    """The metrics, error time series and worst frame sets of one bag against one source."""

    def __init__(self, source: GroundTruthSource, playback: Playback, scoring: ScoringConfig) -> None:
        self._source, self._playback, self._scoring = source, playback, scoring
        self.is_dense_reference = source.is_complete
        self.object_metrics: ObjectMetrics | None = None
        self._occupancy_metrics: OccupancyMetrics | None = None
        self.timeline, self.worst_frames = TimeSeries(), WorstFrames(playback)
        self._frame_set_count = self._outside_count = self._inside_count = 0
        self._unknown_labels: Counter[str] = Counter()
        self._unlabelled_detections: Counter[str] = Counter()
        self._class_mapping: dict[str, str] = {}

    def add_step(self, step: PlaybackStep) -> None:
        if not step.index:
            model_classes, label_classes = step.result.classes, self._source.classes
            # If every labelled frame is empty, the labels assert that no model class is present.
            self._class_mapping = match_classes(
                label_classes or model_classes,
                model_classes,
                self._scoring.class_mapping if label_classes else {},
            )
        if (ground_truth := self._source.get_ground_truth(step)) is None:
            return
        self._frame_set_count += 1
        match_result = cell_errors = None
        if ground_truth.objects is not None:
            match_result = self._match_objects(step, ground_truth.objects)
        if ground_truth.cell_states is not None:
            self._occupancy_metrics = self._occupancy_metrics or OccupancyMetrics(
                is_complete=self._source.is_complete
            )
            camera_positions = tuple(
                (camera.ground_from_camera[0][3], camera.ground_from_camera[1][3]) for camera in step.cameras
            )
            cell_errors = self._occupancy_metrics.add_frame(
                step.result, ground_truth.cell_states, camera_positions
            )
        errors = FrameErrors(match_result, cell_errors)
        self.timeline.add_sample(step.elapsed_s, errors.count_errors())
        self.worst_frames.add_candidate(step, errors)

    def get_summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"source": self._source.name, "frame_sets": self._frame_set_count}
        if self.object_metrics:
            summary["objects"] = self.object_metrics.get_summary() | {
                "labels_outside_area": self._outside_count,
                "labels_of_other_classes": dict(sorted(self._unknown_labels.items())),
                "detections_of_other_classes": dict(sorted(self._unlabelled_detections.items())),
            }
        if self._occupancy_metrics:
            summary["occupancy"] = self._occupancy_metrics.get_summary()
        return summary | {"worst_frames": self.worst_frames.get_summary()}

    def get_warnings(self) -> list[str]:
        """Return the warnings after the last step. Raise InputError if nothing could be compared."""
        warnings = self._source.get_warnings()
        if self._unknown_labels:
            warnings.append(
                f"{self._unknown_labels.total()} labels are not scored, as the model has no class "
                f"{format_names(self._unknown_labels)}. To score one as another class, use "
                "--rename LABEL=CLASS."
            )
        if self._outside_count > self._inside_count and not self.is_dense_reference:
            message = (
                f"{self._outside_count} of the {self._outside_count + self._inside_count} labels in "
                f"{self._source.name} lie outside the area that is scored. Check that they are in metres in "
                "the ground frame, and give the labelled area with --area."
            )
            if not (self._inside_count or self._occupancy_metrics):
                raise InputError(message)
            warnings.append(message)
        elif self._outside_count and not self._playback.area:
            warnings.append(
                f"{self._outside_count} labels lie outside the grid, and are not scored. Give the labelled "
                "area with --area, and check that the labels are in metres in the ground frame."
            )
        return warnings

    def close(self) -> None:
        if self.object_metrics:
            self.object_metrics.close()

    def _match_objects(self, step: PlaybackStep, labels: list[GroundPoint]) -> MatchResult:
        self.object_metrics = self.object_metrics or ObjectMetrics(self._scoring.match_distance_m)
        class_mapping, grid = self._class_mapping, step.result.grid
        x_min, x_max, y_min, y_max = grid.x_min, grid.x_max, grid.y_min, grid.y_max
        if area := self._playback.area:
            x_min, x_max = max(x_min, area[0]), min(x_max, area[1])
            y_min, y_max = max(y_min, area[2]), min(y_max, area[3])

        def filter_points_to_area(points: list[GroundPoint]) -> list[GroundPoint]:
            return [point for point in points if x_min <= point.x <= x_max and y_min <= point.y <= y_max]

        self._outside_count += len(labels) - len(filter_points_to_area(labels))
        labels, detections = (
            filter_points_to_area(labels),
            filter_points_to_area(to_ground_points(step.result)),
        )
        self._inside_count += len(labels)
        scored_classes = set(class_mapping.values())
        if ANY_CLASS in scored_classes:
            detections = [point._replace(label=ANY_CLASS) for point in detections]
        self._unknown_labels.update(point.label for point in labels if point.label not in class_mapping)
        self._unlabelled_detections.update(
            point.label for point in detections if point.label not in scored_classes
        )
        return self.object_metrics.add_frame(
            [point for point in detections if point.label in scored_classes],
            [
                point._replace(label=class_mapping[point.label])
                for point in labels
                if point.label in class_mapping
            ],
        )
