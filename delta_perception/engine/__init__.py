"""DeltaCNN: runs a convolutional network on video, recomputing only what changed."""

from delta_perception.engine.joint import Joint
from delta_perception.engine.network import DeltaNetwork, convert, convert_cached_module
from delta_perception.engine.runner import FrameReport
from delta_perception.engine.thresholds import Thresholds
from delta_perception.engine.tuning import TuningResult, TuningTrial, tune

__all__ = [
    "DeltaNetwork",
    "FrameReport",
    "Joint",
    "Thresholds",
    "TuningResult",
    "TuningTrial",
    "convert",
    "convert_cached_module",
    "tune",
]
