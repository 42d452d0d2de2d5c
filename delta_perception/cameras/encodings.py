"""The memory layouts of ROS's image encodings, and their conversion to RGB on a CPU."""

from enum import IntEnum
from typing import NamedTuple

import cv2
import numpy as np

SAMPLES_PER_SIDE = 48


class EncodingFamily(IntEnum):
    """The memory layout of an encoding, which determines the shape of `pixels`."""

    PLAIN = 0  # [row, column, channel]
    BAYER = 1  # [row, column, 1]
    PACKED_YUV = 2  # [row, column, 2]
    PLANAR_YUV = 3  # [row * 3 / 2, column, 1]: luma, followed by half as many rows of chroma


class ImageEncoding(NamedTuple):
    family: EncodingFamily
    channel_count: int
    # The offsets of red, green and blue in a pixel or a 2 x 2 Bayer cell; or of Y, U and V in a pixel pair.
    channel_offsets: tuple[int, int, int]
    rgb_conversion_code: int | None  # for `cv2.cvtColor`
    bit_depth: int = 8


_BASE_ENCODINGS = {
    "rgb": ImageEncoding(EncodingFamily.PLAIN, 3, (0, 1, 2), None),
    "bgr": ImageEncoding(EncodingFamily.PLAIN, 3, (2, 1, 0), cv2.COLOR_BGR2RGB),
    "rgba": ImageEncoding(EncodingFamily.PLAIN, 4, (0, 1, 2), cv2.COLOR_RGBA2RGB),
    "bgra": ImageEncoding(EncodingFamily.PLAIN, 4, (2, 1, 0), cv2.COLOR_BGRA2RGB),
    "mono": ImageEncoding(EncodingFamily.PLAIN, 1, (0, 0, 0), cv2.COLOR_GRAY2RGB),
    # ROS names a Bayer pattern from pixel (0, 0), and OpenCV from pixel (1, 1).
    "bayer_rggb": ImageEncoding(EncodingFamily.BAYER, 1, (0, 1, 3), cv2.COLOR_BayerBG2RGB),
    "bayer_bggr": ImageEncoding(EncodingFamily.BAYER, 1, (3, 1, 0), cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg": ImageEncoding(EncodingFamily.BAYER, 1, (2, 0, 1), cv2.COLOR_BayerGR2RGB),
    "bayer_grbg": ImageEncoding(EncodingFamily.BAYER, 1, (1, 0, 2), cv2.COLOR_BayerGB2RGB),
}
ENCODINGS = {
    **{
        f"{name}{bit_depth}": encoding._replace(bit_depth=bit_depth)
        for name, encoding in _BASE_ENCODINGS.items()
        for bit_depth in (8, 16)
    },
    "uyvy": ImageEncoding(EncodingFamily.PACKED_YUV, 2, (1, 0, 2), cv2.COLOR_YUV2RGB_UYVY),
    "yuyv": ImageEncoding(EncodingFamily.PACKED_YUV, 2, (0, 1, 3), cv2.COLOR_YUV2RGB_YUY2),
    "nv12": ImageEncoding(EncodingFamily.PLANAR_YUV, 1, (0, 0, 1), cv2.COLOR_YUV2RGB_NV12),
    "nv21": ImageEncoding(EncodingFamily.PLANAR_YUV, 1, (0, 1, 0), cv2.COLOR_YUV2RGB_NV21),
}


def get_image_size(pixels: np.ndarray, encoding: str) -> tuple[int, int]:
    """Return the width and height of the image that `pixels` encodes."""
    is_planar = ENCODINGS[encoding].family == EncodingFamily.PLANAR_YUV
    return pixels.shape[1], len(pixels) * 2 // 3 if is_planar else len(pixels)


def to_rgb(pixels: np.ndarray, encoding: str) -> np.ndarray:
    """Convert to RGB `[row, column, 3]` at the input's bit depth. May return `pixels` itself."""
    conversion = ENCODINGS[encoding].rgb_conversion_code
    pixels = np.require(pixels, pixels.dtype.newbyteorder("="), "A")
    return pixels if conversion is None else cv2.cvtColor(pixels, conversion)


def to_uint8(values: np.ndarray) -> np.ndarray:
    return values if values.itemsize == 1 else cv2.convertScaleAbs(values, alpha=255 / 65535)


def sample_rgb(pixels: np.ndarray, encoding: str) -> np.ndarray:
    """Subsample to uint8 RGB `[row, column, 3]`, with at least 48 pixels per side if the image has them."""
    family, _, channel_offsets, _, _ = ENCODINGS[encoding]
    width, height = get_image_size(pixels, encoding)
    row_stride, column_stride = (2 * max(1, side // (2 * SAMPLES_PER_SIDE)) for side in (height, width))
    top, left = row_stride // 4 * 2, column_stride // 4 * 2

    def sample_pixels(row: int, column: int) -> np.ndarray:
        """Return the pixel at offset (`row`, `column`) in each sampled 2 x 2 cell."""
        return pixels[
            top + row : height - 1 + row : row_stride, left + column : width - 1 + column : column_stride
        ]

    if family == EncodingFamily.PLAIN:
        # Planes are faster to gather than interleaved pixels.
        planes = sample_pixels(0, 0).transpose(2, 0, 1)[list(channel_offsets)]
        return to_uint8(to_rgb(planes.transpose(1, 2, 0), "rgb8"))
    if family == EncodingFamily.BAYER:
        return to_uint8(
            to_rgb(np.dstack([sample_pixels(*divmod(offset, 2)) for offset in channel_offsets]), "rgb8")
        )
    if family == EncodingFamily.PACKED_YUV:
        y, u, v = (sample_pixels(0, offset // 2)[..., offset % 2] for offset in channel_offsets)
    else:
        y = sample_pixels(0, 0)[..., 0]
        u, v = (
            pixels[height + top // 2 :: row_stride // 2, left + offset :: column_stride, 0]
            for offset in channel_offsets[1:]
        )
    return to_rgb(np.dstack([y, u, y, v]).reshape(len(y), -1, 2), "yuyv")[:, ::2]
