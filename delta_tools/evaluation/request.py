"""The parameters of an evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from delta_tools.replay.playback import PlaybackConfig


@dataclass(frozen=True)
class ScoringConfig:
    """The parameters for matching outputs to ground truth. The command-line options use these defaults."""

    match_distance_m: float
    max_gap_s: float
    min_points: int | None = None
    class_mapping: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class EvaluationRequest:
    """The parameters for evaluating one bag. `labels` is a file path or a topic name."""

    bag: Path
    playback_config: PlaybackConfig
    scoring: ScoringConfig
    labels: Path | str = ""
    lidar: str = ""
    agreement: bool = False
    ground_truth_is_input: bool = False  # whether the depth topic `lidar` may also be a camera input
    show_progress: bool = False
