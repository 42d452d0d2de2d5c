"""BEVDet's preprocessing: scale an image to the network's width, and keep its bottom rows."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from delta_perception.cameras import Camera, Frame, RectifiedCamera
from delta_perception.cameras.rectification import Rectifier
from delta_perception.models.lift_splat.bicubic import GpuBicubicResizer


class CropPreprocessor:
    """Scales and crops frames. It ignores `gain`: these models were trained on raw images, night included."""

    def __init__(self, camera: Camera, height: int, width: int, device: torch.device) -> None:
        intrinsics = camera.intrinsics
        self._size = rows, _ = max(intrinsics.height * width // intrinsics.width, 1), width
        self._kept_rows = min(rows, height)  # a shorter image is padded with black at the top
        self._rectifier, self._gpu_resizer = None, None
        self.valid_mask = torch.zeros(height, width, dtype=torch.bool, device=device)
        if any(intrinsics.distortion) or intrinsics.model == "equidistant" or camera.mask:
            self._rectifier = Rectifier(camera, rows, width, device)
            self._rectified = torch.empty(rows, width, 3, dtype=torch.uint8, device=device)
            uncropped = self._rectifier.camera
            self.valid_mask[-self._kept_rows :] = self._rectifier.valid_mask[-self._kept_rows :]
        else:
            # No half-pixel offset, as in training.
            scaled_intrinsics = (
                value * width / intrinsics.width
                for value in (intrinsics.fx, intrinsics.fy, intrinsics.cx, intrinsics.cy)
            )
            fx, fy, cx, cy = scaled_intrinsics
            ground = camera.ground_from_camera, camera.ground_frame, camera.ground_z
            uncropped = RectifiedCamera(camera.name, width, rows, fx, fy, cx, cy, *ground)
            self.valid_mask[-self._kept_rows :] = True
            if device.type == "cuda":
                self._gpu_resizer = GpuBicubicResizer(
                    (intrinsics.height, intrinsics.width), self._size, self._kept_rows, device
                )
        self.camera = replace(uncropped, height=height, cy=uncropped.cy - (rows - height))

    def __call__(self, frame: Frame, gain: float, out: Tensor) -> None:
        if self._kept_rows < len(out):
            out[: -self._kept_rows] = 0
        out = out[-self._kept_rows :]
        if self._rectifier:
            self._rectifier(frame, 1.0, self._rectified)
            out.copy_(self._rectified[-self._kept_rows :])
        elif self._gpu_resizer:
            self._gpu_resizer(frame, out)
        else:
            scaled = Image.fromarray(frame.to_rgb()).resize(self._size[::-1], Image.Resampling.BICUBIC)
            out.numpy()[:] = np.asarray(scaled)[-self._kept_rows :]
