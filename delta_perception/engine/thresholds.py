"""Thresholds below which the engine ignores changes."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from numbers import Real

from delta_perception.errors import InputError

MAX_DILATION = 31
MAX_REFRESH_FRAMES = 10_000

# Parameters of the input threshold's contrast and noise estimates. `cuda/camera_input.cu` uses the same rule.
SAMPLES_PER_AXIS = 32
NOISE_BASELINE_COLUMNS = 3  # columns between two differences; subtracting them cancels illumination changes
THRESHOLD_PER_NOISE = 4.7  # times the median, this is 4.5 standard deviations of one difference
NOISE_STEPS = 4  # noise raises the threshold in this many steps, to twice its base at most


def validate_threshold(name: str, value: object) -> None:
    """Raise InputError, naming `name`, unless `value` is a finite, non-negative number."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number, 0 or more, not {value!r}.")


@dataclass(frozen=True)
class Thresholds:
    """Change thresholds of a network. The defaults ignore no change, which equals the dense network.

    input: a pixel counts as changed when it differs by more than this fraction of its camera's contrast (the
        mean absolute deviation). Noise raises this threshold by up to a factor of two.
    layers: by layer name, the largest change that is not propagated, in the units of the layer's output.
    dilation: the radius in pixels that is updated around each changed input pixel.
    refresh_frames: every input pixel is updated at least once in this many frames; 0 disables the refresh.
    """

    input: float = 0.0
    layers: Mapping[str, float] = field(default_factory=dict)
    dilation: int = 7
    refresh_frames: int = 16

    def __post_init__(self) -> None:
        validate_threshold("The input threshold", self.input)
        if not isinstance(self.layers, Mapping):
            raise InputError(
                f"The layer thresholds must map names to numbers, but `layers` has the type "
                f"{type(self.layers).__name__}."
            )
        for name, value in self.layers.items():
            validate_threshold(f"The threshold of layer {name}", value)
        for name, limit in (("dilation", MAX_DILATION), ("refresh_frames", MAX_REFRESH_FRAMES)):
            value = getattr(self, name)
            if not isinstance(value, int) or not 0 <= value <= limit:
                raise InputError(f"{name} must be an integer from 0 to {limit}, not {value!r}.")

    def apply_scale(self, factor: float) -> "Thresholds":
        layers = {name: factor * value for name, value in self.layers.items()}
        return replace(self, input=factor * self.input, layers=layers)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, default=float) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Thresholds":
        try:
            return cls(**json.loads(text))
        except (json.JSONDecodeError, UnicodeError, TypeError) as error:
            raise InputError(f"The text is not in the format of `Thresholds.to_json`: {error}") from error
