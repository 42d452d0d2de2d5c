"""A gain that restores dark images to the contrast that the network and its thresholds expect."""

import math

from delta_perception.cameras.frames import Frame

STEPS_PER_STOP = 2
MAX_GAIN_STEPS = 8
HYSTERESIS_STEPS = 0.5


class GainController:
    """Selects one camera's gain, in steps and with hysteresis: each change invalidates every pixel."""

    def __init__(self) -> None:
        self._gain_steps: int | None = None

    @property
    def gain(self) -> float:
        return float(2 ** ((self._gain_steps or 0) / STEPS_PER_STOP))

    def update(self, frame: Frame) -> None:
        headroom = min(STEPS_PER_STOP * math.log2(255 / frame.pixel_sample.p98_intensity), MAX_GAIN_STEPS)
        if (
            self._gain_steps is None
            or not -HYSTERESIS_STEPS <= headroom - self._gain_steps <= 1 + HYSTERESIS_STEPS
        ):
            self._gain_steps = int(headroom)
