"""Ground truth sources: a label table, a topic of the bag, or the dense network."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from bev_fusion.grid import OCCUPIED, UNKNOWN
from bev_fusion.result import FusionResult
from delta_perception.errors import InputError
from delta_perception.geometry.transforms import get_stamp_ns
from delta_tools.bags.geometry import BagTransforms, DepthUnprojector, parse_point_cloud, parse_pose
from delta_tools.bags.records import POINT_CLOUD
from delta_tools.bags.video_bag import FRAME_NUMBER_TOPIC
from delta_tools.evaluation.duplicate_labels import (
    DUPLICATE_DISTANCE_M,
    deduplicate_labels,
    find_nearest_burst,
)
from delta_tools.evaluation.label_table import ANY_CLASS, FRAME_COLUMN, LabelTable
from delta_tools.evaluation.pairing import TimestampMatcher
from delta_tools.evaluation.request import ScoringConfig
from delta_tools.metrics import occupancy
from delta_tools.metrics.objects import GroundPoint
from delta_tools.replay.playback import Playback, PlaybackStep

# Lidar returns are sparse and reliable. Depth images are dense, with outliers along every edge.
MIN_CLOUD_POINTS, MIN_DEPTH_POINTS = 1, 3


class GroundTruth(NamedTuple):
    """The ground truth of one frame set. A field is None if the source does not provide it."""

    objects: list[GroundPoint] | None = None
    cell_states: np.ndarray | None = None  # [row, column] of the result's grid


class GroundTruthSource(ABC):
    """Provides the ground truth for each frame set of a playback."""

    name: str
    classes: set[str] | None = None
    """The labelled classes. None means all of the model's classes."""
    is_complete = False
    """Whether an UNKNOWN cell of this source is guaranteed not to be occupied."""

    @abstractmethod
    def get_ground_truth(self, step: PlaybackStep) -> GroundTruth | None:
        """Return the ground truth for `step`, or None if there is none. Called for every step, in order."""

    def get_warnings(self) -> list[str]:
        """Return the warnings after the last step. Raise InputError if nothing could be compared."""
        return []


class DenseNetworkSource(GroundTruthSource):
    """Uses the output of the dense network as the reference."""

    name, is_complete = "the dense network", True

    def __init__(self, playback: Playback) -> None:
        self._pipeline = playback.create_pipeline(dense=True)

    def get_ground_truth(self, step: PlaybackStep) -> GroundTruth:
        result = self._pipeline.process(step.frame_set).result
        return GroundTruth(to_ground_points(result), occupancy.to_cell_states(result.occupancy))


class _TimestampedSource(GroundTruthSource):
    """A source whose items are paired with the frame sets by timestamp or frame number."""

    unit = "ns"
    is_sparse = False  # whether most items are expected to fall between frame sets

    def __init__(
        self, playback: Playback, items: Iterator[tuple[int, Any]], item_count: int, max_gap: int
    ) -> None:
        self._playback, self._item_count = playback, item_count
        self._matcher = TimestampMatcher(items, max_gap)
        self._first_time: int | None = None
        self._used_count = 0
        self._match_condition = (
            f"within {max_gap / 1e9:g} s of a frame set" if self.unit == "ns" else "on a frame set"
        )

    def _pop_item(self, time: int, next_time: int | None) -> Any:
        if self._first_time is None:
            self._first_time = time
        item = self._select_item(time, next_time)
        if self._matcher.is_exhausted:  # fail early, without playing the rest of the bag
            self._check_any_paired()
        return item

    def _select_item(self, time: int, next_time: int | None) -> Any:
        item = self._matcher.pop_nearest(time, next_time)
        self._used_count += item is not None
        return item

    def get_warnings(self) -> list[str]:
        self._check_any_paired()
        unmatched_count = self._matcher.unmatched_count + (
            0 if self._playback.config.max_frames else self._item_count - self._matcher.consumed_count
        )
        if self.is_sparse:
            return []
        warnings, total_text = [], f"of the {self._item_count} timestamps in {self.name}"
        if unmatched_count:
            warnings.append(
                f"{unmatched_count} {total_text} are not {self._match_condition}, and are not scored."
            )
        if (
            superseded_count := self._matcher.consumed_count
            - self._matcher.unmatched_count
            - self._used_count
        ):
            warnings.append(
                f"{superseded_count} {total_text} are not scored, as another is nearer to their frame set. "
                "If each holds only some of a frame's objects, the scores are wrong: "
                "give a frame's labels one stamp."
            )
        return warnings

    def _check_any_paired(self) -> None:
        if self._matcher.consumed_count == self._matcher.unmatched_count:
            hint = (
                "Use the images' clock, or raise --max-gap." if self.unit == "ns" else "Check the numbering."
            )
            raise InputError(
                f"Nothing in {self.name} lies {self._match_condition}: it starts at "
                f"{self._matcher.first_time} {self.unit}, and the images at {self._first_time}. {hint}"
            )


class LabelTableSource(_TimestampedSource):
    """Reads object labels from a CSV file."""

    def __init__(self, playback: Playback, path: Path, scoring: ScoringConfig, exit_stack: ExitStack) -> None:
        table = exit_stack.enter_context(closing(LabelTable(path)))
        self.name, self.classes = str(path), table.classes
        self._table_warnings, self._duplicate_count = table.warnings, 0
        self._uses_frame_numbers, self._frame_number_matcher = table.time_column == FRAME_COLUMN, None
        max_gap_ns = round(scoring.max_gap_s * 1e9)
        if self._uses_frame_numbers:
            self.unit = "(a frame number)"
            if FRAME_NUMBER_TOPIC in playback.bag.topics:
                number_messages = exit_stack.enter_context(
                    closing(playback.bag.read_messages([FRAME_NUMBER_TOPIC]))
                )
                self._frame_number_matcher = TimestampMatcher(
                    ((message.time_ns, message.parse_message().data) for message in number_messages),
                    max_gap_ns,
                )
        super().__init__(
            playback,
            table.read_labels(),
            table.timestamp_count,
            0 if self._uses_frame_numbers else max_gap_ns,
        )

    def get_ground_truth(self, step: PlaybackStep) -> GroundTruth | None:
        stamps = step.frame_set.stamp_ns, step.next_stamp_ns
        if self._uses_frame_numbers:
            frame_number = (
                self._frame_number_matcher.pop_nearest(*stamps) if self._frame_number_matcher else step.index
            )
            labels = None if frame_number is None else self._pop_item(frame_number, None)
        else:
            labels = self._pop_item(*stamps)
        return None if labels is None else GroundTruth(labels)

    def get_warnings(self) -> list[str]:
        warnings = super().get_warnings() + self._table_warnings
        if self._duplicate_count:
            warnings.append(
                f"{self._duplicate_count} labels in {self.name} lie within {DUPLICATE_DISTANCE_M} m of a "
                "label of the same class with a nearly equal stamp, and are merged as duplicates."
            )
        return warnings

    def _select_item(self, time: int, next_time: int | None) -> list[GroundPoint] | None:
        """Return the deduplicated labels of the burst nearest to `time` (see `find_nearest_burst`), or None.

        One frame's labels may have several stamps: one per object or per camera.
        """
        if not (candidates := list(self._matcher.pop_candidates(time, next_time))):
            return None
        burst = find_nearest_burst(time, candidates)
        labels = deduplicate_labels(burst)
        self._used_count += len(burst)
        self._duplicate_count += sum(len(group) for _, group in burst) - len(labels)
        return labels


class _TopicSource(_TimestampedSource):
    def __init__(self, playback: Playback, topic: str, scoring: ScoringConfig, exit_stack: ExitStack) -> None:
        self.name, bag = topic, playback.bag
        self._transforms = exit_stack.enter_context(closing(BagTransforms(bag, playback.rig)))
        self._failed_count, self._converted_count, self._first_error = 0, 0, ""
        parsed = (
            (bag_message.time_ns, bag_message.parse_message())
            for bag_message in exit_stack.enter_context(closing(bag.read_messages([topic])))
        )
        items = ((get_stamp_ns(message), (time_ns, message)) for time_ns, message in parsed)
        super().__init__(playback, items, bag.topics[topic].count, round(scoring.max_gap_s * 1e9))

    def get_ground_truth(self, step: PlaybackStep) -> GroundTruth | None:
        if not (item := self._pop_item(step.frame_set.stamp_ns, step.next_stamp_ns)):
            return None
        time_ns, message = item
        self._transforms.read_until(time_ns)
        try:
            ground_truth = self._convert_message(message, step)
        except InputError as error:
            self._failed_count += 1
            self._first_error = self._first_error or str(error)
            return None
        self._converted_count += 1
        return ground_truth

    def get_warnings(self) -> list[str]:
        warnings = super().get_warnings()
        if not self._converted_count:
            raise InputError(f"No message on {self.name} could be used: {self._first_error}")
        if self._failed_count:
            warnings.append(
                f"Excluded {self._failed_count} messages on {self.name}. First error: {self._first_error}"
            )
        return warnings

    @abstractmethod
    def _convert_message(self, message: Any, step: PlaybackStep) -> GroundTruth: ...

    def _lookup_ground_transform(self, message: Any, step: PlaybackStep) -> np.ndarray:
        return self._transforms.lookup_transform(
            step.result.ground_frame, message.header.frame_id, get_stamp_ns(message)
        )


class DetectionTopicSource(_TopicSource):
    """Reads object labels from a vision_msgs/Detection3DArray topic."""

    def __init__(self, playback: Playback, topic: str, scoring: ScoringConfig, exit_stack: ExitStack) -> None:
        super().__init__(playback, topic, scoring, exit_stack)
        self.classes = {
            _get_class_id(box)
            for message in playback.bag.read_messages([topic])
            for box in message.parse_message().detections
        }

    def _convert_message(self, message: Any, step: PlaybackStep) -> GroundTruth:
        centres = [box.bbox.center.position for box in message.detections]
        points = np.array([(position.x, position.y, position.z, 1) for position in centres], float).reshape(
            -1, 4
        )
        if not np.isfinite(points).all():
            raise InputError(
                "a box's centre is not finite: bbox.center.position is "
                f"{points[~np.isfinite(points).all(axis=1)][0, :3].tolist()}. Fix its publisher."
            )
        ground_points = (points @ self._lookup_ground_transform(message, step).T).tolist() if centres else []
        return GroundTruth(
            [
                GroundPoint(_get_class_id(box), *position[:2])
                for box, position in zip(message.detections, ground_points, strict=True)
            ]
        )


class GridTopicSource(_TopicSource):
    """Reads a nav_msgs/OccupancyGrid topic. Each connected occupied region is also an ANY_CLASS object."""

    def __init__(self, playback: Playback, topic: str, scoring: ScoringConfig, exit_stack: ExitStack) -> None:
        super().__init__(playback, topic, scoring, exit_stack)
        self.classes = {ANY_CLASS}

    def _convert_message(self, message: Any, step: PlaybackStep) -> GroundTruth:
        info, grid = message.info, step.result.grid
        if len(message.data) != info.width * info.height or not info.resolution > 0:
            raise InputError(
                f"a grid has width={info.width}, height={info.height}, resolution={info.resolution:g} and "
                f"{len(message.data)} data values, expected width * height values and a resolution above 0. "
                "Fix its publisher."
            )
        states = occupancy.to_cell_states(np.asarray(message.data).reshape(info.height, info.width))
        ground_from_map = self._lookup_ground_transform(message, step) @ parse_pose(info.origin)
        scaled_rotation, translation = ground_from_map[:2, :2] * info.resolution, ground_from_map[:2, 3]

        centres = grid.compute_cell_centres(np.arange(grid.rows * grid.columns))
        columns, rows = np.floor(np.linalg.solve(scaled_rotation, (centres - translation).T)).astype(int)
        cells = ndimage.map_coordinates(states, [rows, columns], order=0, cval=UNKNOWN)
        # If the message's cells are finer than the result's, sampling alone can miss a thin obstacle.
        rows, columns = np.nonzero(states == OCCUPIED)
        occupied_centres = (np.column_stack([columns, rows]) + 0.5) @ scaled_rotation.T + translation
        occupied_indices = grid.compute_cell_indices(occupied_centres)
        cells[occupied_indices[occupied_indices >= 0]] = OCCUPIED

        component_ids = ndimage.label(states == OCCUPIED, np.ones((3, 3)))[0][rows, columns] - 1
        centroids = [
            np.bincount(component_ids, axis) / np.bincount(component_ids) for axis in occupied_centres.T
        ]
        return GroundTruth(
            [GroundPoint(ANY_CLASS, x, y) for x, y in zip(*centroids, strict=True)], cells.reshape(grid.shape)
        )


class RangeTopicSource(_TopicSource):
    """Rasterizes a PointCloud2 or depth image topic to cell states."""

    is_sparse = True

    def __init__(self, playback: Playback, topic: str, scoring: ScoringConfig, exit_stack: ExitStack) -> None:
        super().__init__(playback, topic, scoring, exit_stack)
        is_cloud = playback.bag.topics[topic].type == POINT_CLOUD
        self._unprojector = None if is_cloud else DepthUnprojector(playback.bag, topic)
        self._min_points = scoring.min_points or (MIN_CLOUD_POINTS if is_cloud else MIN_DEPTH_POINTS)

    def _convert_message(self, message: Any, step: PlaybackStep) -> GroundTruth:
        points = self._unprojector(message) if self._unprojector else parse_point_cloud(message)
        ground_from_sensor, settings = (
            self._lookup_ground_transform(message, step),
            self._playback.config.backbone,
        )
        band_m = settings.obstacle_min_height_m, settings.obstacle_max_height_m
        ground_points = points @ ground_from_sensor[:3, :3].T + ground_from_sensor[:3, 3]
        return GroundTruth(
            cell_states=occupancy.rasterize_points(step.result.grid, ground_points, band_m, self._min_points)
        )


def to_ground_points(result: FusionResult) -> list[GroundPoint]:
    return [GroundPoint(box.label, box.x, box.y, box.score) for box in result.detections]


def _get_class_id(box: Any) -> str:
    best = max(
        (result.hypothesis for result in box.results), key=lambda hypothesis: hypothesis.score, default=None
    )
    return (best.class_id.strip() if best else "") or ANY_CLASS
