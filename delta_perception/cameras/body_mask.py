"""The mask of the robot's body in a camera's image."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from delta_perception.cameras.decoding import decompress_image
from delta_perception.errors import InputError

MASK_THRESHOLD = 128


@dataclass(frozen=True, eq=False)
class BodyMask:
    is_masked: np.ndarray  # bool [row, column], aligned to the published image

    @classmethod
    def from_image(cls, path: Path, content: bytes) -> "BodyMask":
        """Decode `content`, in which black pixels are masked. The caller prefixes errors with the camera."""
        try:
            image = np.atleast_3d(decompress_image("png", np.frombuffer(content, np.uint8)))
        except InputError:
            raise InputError(f"the mask {path} is not a valid PNG or JPEG image. Save it as PNG.") from None
        is_masked = image.mean(2) < MASK_THRESHOLD * 256 ** (image.itemsize - 1)
        if is_masked.all():
            raise InputError(
                f"the mask {path} covers the entire image. Paint the body black and the rest white, with no "
                "transparency."
            )
        return cls(is_masked)

    def resize_mask(self, width: int, height: int) -> np.ndarray:
        """Return bool `[row, column]` at `width` x `height`: true where a pixel overlaps the mask."""
        return (
            cv2.resize(self.is_masked.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA) > 0
        )
