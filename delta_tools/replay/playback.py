"""Runs the backbone and fusion stages over a bag's frame sets, for both `replay` and `evaluate`."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from bev_fusion.grid import Grid
from bev_fusion.result import FusionResult
from bev_fusion.settings import FusionSettings
from delta_perception.cameras import Frame, FrameSet, RectifiedCamera, load_rig
from delta_perception.errors import InputError
from delta_perception.models.hub import fetch_model
from delta_perception.settings import BackboneSettings
from delta_tools.bags import Bag
from delta_tools.bags.cameras import find_cameras
from delta_tools.bags.frames import FrameSetReader
from delta_tools.progress import create_progress_bar
from delta_tools.replay.statistics import PlaybackStatistics

if TYPE_CHECKING:
    from bev_fusion.pipeline import PerceptionPipeline
    from delta_perception.backbone_stage import CameraView


@dataclass(frozen=True)
class PlaybackConfig:
    """The stage settings and the input selection for one playback."""

    backbone: BackboneSettings
    fusion: FusionSettings
    cameras: Sequence[str] = ()
    max_frames: int | None = None
    use_depth: bool = True

    def validate(self) -> None:
        """Raise InputError for settings that are invalid for any bag, without the slow import of torch."""
        if self.fusion.area:
            Grid.from_area(self.fusion.area, self.fusion.cell_size_m)
        fetch_model(self.backbone.model)


@dataclass(frozen=True, eq=False)
class PlaybackStep:
    """One frame set, and the stages' output for it."""

    index: int
    elapsed_s: float  # recording time, excluding clock jumps
    frame_set: FrameSet[Frame]
    next_stamp_ns: int | None
    cameras: list[RectifiedCamera]
    result: FusionResult
    work_share: float
    latency_s: float


class Playback:
    """Runs the stages over a bag. The constructor validates the input, and `run_steps` starts the stages.

    `excluded_topic` is a depth topic that the stages must not receive, in any of its transports.
    """

    def __init__(self, bag: Bag, config: PlaybackConfig, excluded_topic: str = "") -> None:
        self.bag, self.config, self.statistics = bag, config, PlaybackStatistics()
        file_rig = load_rig(config.backbone.rig) if config.backbone.rig else None
        self.rig = find_cameras(
            bag, file_rig, selected=config.cameras, depth=config.use_depth, excluded_topic=excluded_topic
        )
        self.area = config.fusion.area or self.rig.area
        self._reader = FrameSetReader(bag, self.rig, config.backbone)
        self.initial_cameras = self._reader.read_initial_cameras()
        self._faults: dict[str, str] = {}  # the latest fault message, by camera name
        config.validate()

    def create_pipeline(self, *, dense: bool = False) -> "PerceptionPipeline":
        """Build a pipeline for the bag's cameras. `dense` overrides the settings to disable skipping."""
        from bev_fusion.pipeline import PerceptionPipeline

        dense = dense or self.config.backbone.dense
        pipeline = PerceptionPipeline(
            replace(self.config.backbone, dense=dense),
            replace(self.config.fusion, dense=dense),
            self.rig.names,
        )
        pipeline.backbone.prepare_cameras(self.initial_cameras)
        return pipeline

    def run_steps(self, *, show_progress: bool = True) -> Generator[PlaybackStep, None, None]:
        """Process the frame sets in order, and yield one `PlaybackStep` for each."""
        pipeline = self.create_pipeline()
        self._backbone = pipeline.backbone
        statistics, max_frames = self.statistics, self.config.max_frames
        expected_count = min(self._reader.expected_count, max_frames or self._reader.expected_count)
        elapsed_ns = last_stamp_ns = 0
        has_coverage = False
        with (
            create_progress_bar(expected_count, "frame sets", show=show_progress) as progress,
            closing(self._reader.read(statistics.record_decode_time, self._backbone.upload)) as frame_sets,
        ):
            for index, (frame_set, next_stamp_ns) in enumerate(
                self._attach_next_stamps(islice(frame_sets, max_frames))
            ):
                output = pipeline.process(frame_set)
                self._last_result, features = output.result, output.backbone.features
                self._faults |= output.backbone.depth_faults
                unhealthy_cameras = {
                    camera_features.camera.name for camera_features in features if camera_features.health
                }
                self._faults |= {
                    name: reason
                    for name, reason in self._last_result.left_out.items()
                    if name in unhealthy_cameras
                }
                work_share, latency_s = output.backbone.work_share, output.backbone_s + output.fusion_s
                statistics.record_frame_set(
                    len(self._last_result.detections), work_share, output.backbone_s, output.fusion_s
                )
                has_coverage = has_coverage or bool(self._last_result.coverage.any())
                if not has_coverage and self._last_result.cameras:
                    self._check_coverage_is_possible(is_last=next_stamp_ns is None)
                if index and not frame_set.after_jump:
                    elapsed_ns += frame_set.stamp_ns - last_stamp_ns
                last_stamp_ns = frame_set.stamp_ns
                cameras = [camera_features.camera for camera_features in features]
                yield PlaybackStep(
                    index,
                    elapsed_ns / 1e9,
                    frame_set,
                    next_stamp_ns,
                    cameras,
                    self._last_result,
                    work_share,
                    latency_s,
                )
                progress.update()

    def get_views(self, step: PlaybackStep) -> list["CameraView"]:
        """Return the camera views of `step`, which must be the latest step."""
        return [self._backbone.get_camera_view(name) for name in step.frame_set.frames]

    def build_report(self) -> dict[str, Any]:
        config = self.config
        return {
            "bag": str(self.bag.path),
            "frame_sets": self.statistics.frame_set_count,
            "detections": self.statistics.detection_count,
            "work_skipped": round(self.statistics.work_skipped, 4),
            "timings": self.statistics.get_timings(),
            "device": str(self._backbone.device),
            "model_hash": self._backbone.model_hash,
            "cameras": self._reader.get_summary(),
            "ground_frame": self._last_result.ground_frame,
            "grid": asdict(self._last_result.grid),
            "settings": asdict(config.backbone) | asdict(config.fusion) | {"max_frames": config.max_frames},
            "warnings": [
                *self._backbone.warnings,
                *self.bag.warnings,
                *self._reader.get_warnings(),
                *self._faults.values(),
            ],
        }

    def _check_coverage_is_possible(self, *, is_last: bool) -> None:
        """Raise InputError for a grid without coverage, unless a later frame set could still cover it."""
        grid = self._last_result.grid
        if is_last or not (
            self._reader.has_dynamic_transforms or len(self._last_result.cameras) < len(self.rig.names)
        ):
            x, y = (self.initial_cameras[0].ground_from_camera[axis][3] for axis in (0, 1))
            raise InputError(
                f"No camera sees any of the area from x = {grid.x_min:g} to {grid.x_max:g} and y = "
                f"{grid.y_min:g} to {grid.y_max:g} in the frame {self._last_result.ground_frame!r}. Camera "
                f"{self.initial_cameras[0].name} is at ({x:.1f}, {y:.1f}). Correct --area, or omit it."
            )

    def _attach_next_stamps(
        self, frame_sets: Iterator[FrameSet[Frame]]
    ) -> Iterator[tuple[FrameSet[Frame], int | None]]:
        """Yield each frame set with the next one's stamp in nanoseconds, or None after the last."""
        next_frame_set = next(frame_sets, None)
        while frame_set := next_frame_set:
            with self.statistics.measure_duration("input_wait"):
                next_frame_set = next(frame_sets, None)
            yield frame_set, next_frame_set.stamp_ns if next_frame_set else None
