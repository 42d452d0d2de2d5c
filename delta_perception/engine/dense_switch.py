"""Switches between sparse and dense execution. It uses pixel counts, not timings, to be deterministic."""

from delta_perception.engine.runner import FrameReport

MOTION_HYSTERESIS_RATIO = 0.75  # sparse mode resumes below this fraction of the motion that ended it
MAX_BACKOFF_FRAMES = 64


class DenseModeSwitch:
    """Selects dense mode after a sparse frame exceeds `max_sparse_work_share`, with exponential backoff."""

    def __init__(self, max_sparse_work_share: float) -> None:
        self._max_sparse_work_share = max_sparse_work_share
        self._trigger_motion: float | None = None
        self._backoff_frames = self._remaining_frames = 0

    @property
    def is_dense(self) -> bool:
        return self._trigger_motion is not None

    def update(self, report: FrameReport) -> None:
        if self._trigger_motion is None:
            if not report.dense and report.work_share > self._max_sparse_work_share:
                self._trigger_motion = report.moving_share
                self._backoff_frames = self._remaining_frames = min(
                    MAX_BACKOFF_FRAMES, max(8, 2 * self._backoff_frames)
                )
            elif not report.dense:
                self._backoff_frames = 0
            return
        # Motion only approximates the work, so sparse mode is also retried when the backoff expires.
        self._remaining_frames -= 1
        if (
            report.moving_share < MOTION_HYSTERESIS_RATIO * self._trigger_motion
            or self._remaining_frames == 0
        ):
            self._trigger_motion = None
