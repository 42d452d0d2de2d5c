"""Statistics of a few thousand pixels of a frame, so that the host need not read the full image."""

from operator import sub

import cv2
import numpy as np

from delta_perception.cameras.encodings import sample_rgb

# A covered camera still has noise, which averaging over patches removes.
FLAT_PATCHES_PER_SIDE = 12
MAX_FLAT_PATCH_RANGE, MAX_FLAT_PIXEL_RANGE = 4, 48
DARK_THRESHOLD, MAX_NOISE_INTENSITY = 64, 128
# Pure noise gives a normalised patch variance of 1 ± 0.12.
MAX_NOISE_VARIANCE = 1.6


class PixelSample:
    """A subsampled RGB image, its 98th-percentile intensity, and whether it is dark or uniform."""

    def __init__(self, pixels: np.ndarray, encoding: str) -> None:
        self.rgb = sample_rgb(pixels, encoding)
        intensities = np.sort(self.rgb.transpose(2, 0, 1).reshape(3, -1), kind="stable")
        # A percentile, not the maximum: a lamp in view must not prevent the gain for a dark scene.
        self.p98_intensity = max(*intensities[:, intensities.shape[1] * 49 // 50].tolist(), 1)
        intensity_range = max(map(sub, intensities[:, -1].tolist(), intensities[:, 0].tolist()))
        self.is_dark = self.p98_intensity < DARK_THRESHOLD
        self.is_flat = bool(
            (
                intensity_range <= MAX_FLAT_PIXEL_RANGE
                and np.ptp(_average_patches(self.rgb), (0, 1)).max() <= MAX_FLAT_PATCH_RANGE
            )
            or (self.p98_intensity < MAX_NOISE_INTENSITY and self._is_only_noise())
        )

    def _is_only_noise(self) -> bool:
        """Return whether the image is pure noise, as from a camera at high gain in the dark."""
        grey = self.rgb.mean(2, dtype=np.float32)
        pixels_per_patch = grey.size / FLAT_PATCHES_PER_SIDE**2
        return bool(_average_patches(grey).var() * pixels_per_patch < MAX_NOISE_VARIANCE * grey.var())


def _average_patches(pixels: np.ndarray) -> np.ndarray:
    return cv2.resize(pixels, (FLAT_PATCHES_PER_SIDE,) * 2, interpolation=cv2.INTER_AREA)
