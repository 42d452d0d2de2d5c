"""The parameters of a fit, validated without importing torch, which takes seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bev_fusion.grid import Grid
from bev_fusion.settings import FusionSettings
from delta_perception.errors import InputError
from delta_perception.settings import BackboneSettings

DEFAULT_BACKBONE_WEIGHTS = "timm/resnet18.a1_in1k"
DEFAULT_STEPS = 1000
MIN_STEPS, MAX_STEPS = 10, 1_000_000


@dataclass(frozen=True)
class FitRequest:
    """The inputs and options of `delta-perception fit`. Construction raises InputError if invalid."""

    bags: Sequence[Path]
    output_path: Path
    backbone: BackboneSettings = field(default_factory=BackboneSettings)
    fusion: FusionSettings = field(default_factory=FusionSettings)
    cameras: Sequence[str] = ()
    use_depth: bool = True
    lidar: str = ""
    backbone_weights: str = DEFAULT_BACKBONE_WEIGHTS
    steps: int = DEFAULT_STEPS
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not self.bags:
            raise InputError("Give at least one bag.")
        if not MIN_STEPS <= self.steps <= MAX_STEPS:
            raise InputError(f"--steps is {self.steps}. Give {MIN_STEPS} to {MAX_STEPS:,}.")
        if self.lidar and not self.use_depth:
            raise InputError("--no-depth also disables the lidar. Omit either --no-depth or --lidar.")
        if self.backbone.threshold_scale != 1 or self.fusion.learned_free_space:
            raise InputError(
                "--threshold-scale and --learned-free-space are for running a model. Omit them here."
            )
        if self.fusion.area:
            Grid.from_area(self.fusion.area, self.fusion.cell_size_m)
