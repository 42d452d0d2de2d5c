"""Resamples a frame in any encoding to the network's RGB input, using a map of source coordinates."""

import ctypes
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from delta_perception.cameras.encodings import ENCODINGS, EncodingFamily, get_image_size, to_rgb
from delta_perception.cameras.frames import Frame
from delta_perception.cameras.upload import upload_array
from delta_perception.cuda import KernelSource, load_kernel

MIN_ANTIALIAS_FACTOR = 1.2
FILL_VALUE = 114
THREADS_PER_BLOCK = 256
RESAMPLE_KERNEL = KernelSource.from_file(
    Path(__file__).with_suffix(".cu"),
    "resample_image",
    FILL_VALUE=FILL_VALUE,
    **{family.name: family for family in EncodingFamily},
)


class CpuResampler:
    """Resamples with OpenCV and torch.

    `source_map` is `[row, column, 2]`: x and y in the source image, or NaN. `size` is the source's width and
    height. `downscale_factor` is source pixels per output pixel.
    """

    def __init__(self, source_map: np.ndarray, size: tuple[int, int], downscale_factor: float) -> None:
        self._downscaled_size = None
        if downscale_factor > MIN_ANTIALIAS_FACTOR:
            width, height = (max(round(side / downscale_factor), 1) for side in size)
            self._downscaled_size = height, width
            source_map = (source_map + 0.5) * (width / size[0], height / size[1]) - 0.5
        self._source_map = np.nan_to_num(source_map).astype(np.float32)
        self._invalid_indices = np.flatnonzero(np.isnan(source_map[..., 0]))

    def __call__(self, frame: Frame, gain: float, out: Tensor) -> None:
        image = to_rgb(frame.pixels, frame.encoding)
        # Filtering is much faster in uint8, but a gain would amplify its rounding error.
        if gain != 1 or image.dtype != np.uint8:
            image = image * np.float32(gain * 255 / np.iinfo(image.dtype).max)
        if self._downscaled_size:
            channels_last = torch.from_numpy(np.require(image, requirements=["C", "W"]))[None].permute(
                0, 3, 1, 2
            )
            downscaled = F.interpolate(channels_last, self._downscaled_size, mode="bilinear", antialias=True)
            image = downscaled[0].permute(1, 2, 0).numpy()
        image = cv2.remap(image, self._source_map, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]
        output = image if image.dtype == np.uint8 else cv2.convertScaleAbs(image)
        output.reshape(-1, 3)[self._invalid_indices] = FILL_VALUE
        out.numpy()[:] = output


class _ResampleImageArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("image", "source_map", "output")),
        *(
            (name, ctypes.c_int)
            for name in ("output_pixel_count", "width", "height", "family", "channel_count")
        ),
        ("channel_offsets", ctypes.c_int * 3),
        *((name, ctypes.c_int) for name in ("value_bytes", "high_byte_offset")),
        *((name, ctypes.c_float) for name in ("radius", "gain")),
    )


class GpuResampler:
    """The equivalent of CpuResampler in one kernel, which reads the image in its source encoding."""

    def __init__(self, source_map: np.ndarray, downscale_factor: float, device: torch.device) -> None:
        self._source_map = torch.tensor(source_map, dtype=torch.float32, device=device).contiguous()
        self._radius = downscale_factor if downscale_factor > MIN_ANTIALIAS_FACTOR else 1.0
        self._kernel = load_kernel(RESAMPLE_KERNEL, self._source_map.device)

    def __call__(self, frame: Frame, gain: float, out: Tensor) -> None:
        image = upload_array(frame.pixels, out.device) if frame.device_pixels is None else frame.device_pixels
        encoding, pixel_count = ENCODINGS[frame.encoding], self._source_map.numel() // 2
        assert out.is_contiguous()
        arguments = _ResampleImageArguments(
            *(tensor.data_ptr() for tensor in (image, self._source_map, out)),
            pixel_count,
            *get_image_size(frame.pixels, frame.encoding),
            encoding.family,
            encoding.channel_count,
            encoding.channel_offsets,
            frame.pixels.itemsize,
            frame.pixels.dtype.byteorder != ">",
            self._radius,
            gain,
        )
        self._kernel.launch(-(-pixel_count // THREADS_PER_BLOCK), THREADS_PER_BLOCK, arguments)
