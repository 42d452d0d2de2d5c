"""Detects covered, frozen, stalling and dark cameras."""

import math
from collections import deque

import numpy as np

from delta_perception.cameras.frames import Frame
from delta_perception.features import CameraHealth
from delta_perception.geometry.odometry import Odometry

MIN_NOISY_FRACTION = 0.1  # of the sample's values, changed since the previous image
MIN_NOISY_IMAGES = 2  # consecutive, so that one cut in a rendered scene is not classified as noise
MAX_STALE_CYCLE_LENGTH = 4  # the longest detectable cycle of repeated images
MIN_TRANSLATION_M, MIN_ROTATION_RAD = 0.05, 0.03
DEPTH_SAMPLE_STRIDE = 12
STALL_TIMEOUT_S = 0.25


class HealthMonitor:
    """Tracks one camera's health. A `frozen_after_s` of 0 disables COVERED, FROZEN and STALLING."""

    def __init__(self, frozen_after_s: float) -> None:
        self._frozen_after_s = frozen_after_s
        self._colour_detector, self._depth_detector = _RepeatDetector(), _RepeatDetector()
        self._initial_odometry: Odometry | None = None
        self.health = CameraHealth.OK

    def update(self, frame: Frame) -> None:
        fault = self._detect_fault(frame) if self._frozen_after_s else None
        self.health = fault or (CameraHealth.DARK if frame.pixel_sample.is_dark else CameraHealth.OK)

    def _detect_fault(self, frame: Frame) -> CameraHealth | None:
        repeated_s = self._measure_repeat_duration_s(frame)
        if frame.pixel_sample.is_flat:
            return CameraHealth.COVERED
        if repeated_s >= self._frozen_after_s:
            return CameraHealth.FROZEN
        return CameraHealth.STALLING if repeated_s >= STALL_TIMEOUT_S else None

    def _measure_repeat_duration_s(self, frame: Frame) -> float:
        self._initial_odometry = self._initial_odometry or frame.odometry
        self._colour_detector.must_change |= _has_moved(self._initial_odometry, frame.odometry)
        repeated_s = self._colour_detector.update(frame.pixels, frame.pixel_sample.rgb, frame.stamp_ns)
        if frame.depth:
            values = frame.depth.values
            sample = values[::DEPTH_SAMPLE_STRIDE, ::DEPTH_SAMPLE_STRIDE]
            sample = sample[np.isfinite(sample) & (sample > 0)]  # holes have no noise
            self._depth_detector.must_change |= self._colour_detector.must_change
            if sample.size:
                repeated_s = max(repeated_s, self._depth_detector.update(values, sample, frame.stamp_ns))
        return repeated_s

    def reset_clock(self) -> None:
        """Discard the previous stamps. A clock jump does not unfreeze a camera, so `health` is kept."""
        self._initial_odometry = self._colour_detector.stamp_ns = self._depth_detector.stamp_ns = None


def _has_moved(previous: Odometry | None, current: Odometry | None) -> bool:
    if previous is None or current is None:
        return False
    yaw_change = math.remainder(current.yaw - previous.yaw, math.tau)
    return (
        math.hypot(current.x - previous.x, current.y - previous.y) > MIN_TRANSLATION_M
        or abs(yaw_change) > MIN_ROTATION_RAD
    )


class _RepeatDetector:
    """Detects repeated images.

    A repeat is a fault only once sensor noise or motion has set `must_change`, because a rendered static
    scene also repeats its image.
    """

    def __init__(self) -> None:
        self.must_change = False
        self.stamp_ns: int | None = None
        self._noisy_image_count = self._repeated_ns = 0
        self._previous_pixels = self._previous_sample = np.empty(0)
        self._recent_samples: deque[bytes] = deque(maxlen=MAX_STALE_CYCLE_LENGTH)

    def update(self, pixels: np.ndarray, sample: np.ndarray, stamp_ns: int) -> float:
        """Return the seconds since the last new image. `pixels` is compared only if `sample` is unchanged."""
        elapsed_ns = 0 if self.stamp_ns is None else max(stamp_ns - self.stamp_ns, 0)
        self._repeated_ns = self._repeated_ns + elapsed_ns if self._is_repeat(pixels, sample) else 0
        self._previous_pixels, self.stamp_ns = pixels, stamp_ns
        return self._repeated_ns / 1e9 if self.must_change else 0.0

    def _is_repeat(self, pixels: np.ndarray, sample: np.ndarray) -> bool:
        sample_bytes = sample.ravel("K").tobytes()
        if self._recent_samples and sample_bytes == self._recent_samples[-1]:
            unsigned_dtype = f"u{pixels.itemsize}"  # compare bit patterns, so that NaN equals NaN
            return not self.must_change or (
                pixels.dtype == self._previous_pixels.dtype
                and np.array_equal(pixels.view(unsigned_dtype), self._previous_pixels.view(unsigned_dtype))
            )
        if not self.must_change:
            self._noisy_image_count = self._noisy_image_count + 1 if self._is_noisy(sample) else 0
            self.must_change = self._noisy_image_count >= MIN_NOISY_IMAGES
        is_stale = sample_bytes in self._recent_samples
        self._recent_samples.append(sample_bytes)
        self._previous_sample = sample
        return is_stale

    def _is_noisy(self, sample: np.ndarray) -> bool:
        changed_count = (
            np.count_nonzero(sample != self._previous_sample)
            if sample.shape == self._previous_sample.shape
            else sample.size
        )
        return bool(self._recent_samples and changed_count > MIN_NOISY_FRACTION * sample.size)
