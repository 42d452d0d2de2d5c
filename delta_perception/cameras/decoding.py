"""Reads `sensor_msgs/Image` and `CompressedImage`, from rclpy or from a bag."""

import struct
from typing import Any

import cv2
import numpy as np

from delta_perception.cameras.encodings import ENCODINGS, EncodingFamily
from delta_perception.cameras.intrinsics import MAX_IMAGE_SIDE
from delta_perception.errors import InputError

MIN_IMAGE_SIDE = 4
MAX_IMAGE_PIXELS = 64_000_000
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
JPEG_START_MARKER, JPEG_END_MARKER = b"\xff\xd8", b"\xff\xd9"
ENCODING_ALIASES = {"8uc1": "mono8", "8uc3": "bgr8", "8uc4": "bgra8", "yuv422": "uyvy", "yuv422_yuy2": "yuyv"}


class CorruptImageError(InputError):
    """One image is unusable. Later images of the stream may be valid."""


def decode_image(message: Any) -> tuple[np.ndarray, str]:
    """Return the pixels and their encoding, as `Frame` takes them. A raw image is a view, not a copy.

    The caller prefixes errors with the camera's name.
    """
    data = np.frombuffer(message.data, np.uint8)
    return (
        _decode_raw_image(message, data)
        if hasattr(message, "encoding")
        else _decode_compressed_image(message.format, data)
    )


def _decode_raw_image(message: Any, data: np.ndarray) -> tuple[np.ndarray, str]:
    name = ENCODING_ALIASES.get(message.encoding.lower(), message.encoding.lower())
    if name not in ENCODINGS:
        raise InputError(
            f"the image encoding {message.encoding!r} is not supported. Publish rgb8, bgr8 (also with "
            "alpha, or 16 bits), mono8, mono16, Bayer, uyvy, yuyv, nv12, nv21, JPEG or PNG."
        )
    encoding, width, height = ENCODINGS[name], message.width, message.height
    validate_image_size(width, height)
    is_planar = encoding.family == EncodingFamily.PLANAR_YUV
    if (is_planar and height % 2) or (
        (is_planar or encoding.family == EncodingFamily.PACKED_YUV) and width % 2
    ):
        raise CorruptImageError(f"{name} cannot hold an image of {width}x{height}. Use even sizes.")
    row_count = height * 3 // 2 if is_planar else height
    return view_raw_image(
        message, data, row_count, encoding.channel_count, f"u{encoding.bit_depth // 8}"
    ), name


def view_raw_image(
    message: Any, data: np.ndarray, row_count: int, channel_count: int, dtype_code: str
) -> np.ndarray:
    """Return a `[row, column, channel]` view of `data`, using the message's step and byte order.

    `dtype_code` is a numpy type code such as `u2`.
    """
    dtype = np.dtype((">" if message.is_bigendian else "<") + dtype_code)
    pixel_bytes = channel_count * dtype.itemsize
    if message.step < message.width * pixel_bytes or len(data) < row_count * message.step:
        raise CorruptImageError(
            f"a {message.width}x{message.height} {message.encoding} image with a step of {message.step} came "
            f"with {len(data)} bytes, which does not fit. Check the driver's width, step and encoding."
        )
    strides = message.step, pixel_bytes, dtype.itemsize
    return np.ndarray((row_count, message.width, channel_count), dtype, data.data, strides=strides)


def _decode_compressed_image(image_format: str, data: np.ndarray) -> tuple[np.ndarray, str]:
    # image_transport writes "ORIGINAL; CODEC compressed STORED", or only the codec.
    original_encoding, _, stored_format = image_format.lower().partition(";")
    if "compresseddepth" in stored_format:
        raise InputError(
            f"its images are depth ({image_format!r}). Give that topic as the depth_topic of a colour camera."
        )
    pixels = np.atleast_3d(decompress_image(image_format, data))
    layout = original_encoding.strip().rstrip("0123456789")
    if pixels.shape[2] == 3:
        layout = "rgb" if "compressed rgb" in stored_format else "bgr"
    elif not (layout.startswith("bayer") and f"{layout}8" in ENCODINGS):
        layout = "mono"
    return pixels, f"{layout}{8 * pixels.itemsize}"


def decompress_image(image_format: str, data: np.ndarray) -> np.ndarray:
    """Decode JPEG or PNG, detected by signature, to `[row, column]` or BGR `[row, column, 3]`."""
    signature = data[:8].tobytes()
    if signature.startswith(JPEG_START_MARKER):
        validate_image_size(*_parse_jpeg_size(data.tobytes()))
    elif signature == PNG_SIGNATURE and len(data) > 24:
        validate_image_size(*struct.unpack_from(">II", data.data, 16))
    elif any(name in image_format.lower() for name in ("jp", "png", "compresseddepth")):
        raise CorruptImageError(
            f"an image has format={image_format!r}, but no JPEG or PNG header: its {len(data)} bytes start "
            f"with the signature {signature!r}. Check the driver."
        )
    else:
        raise InputError(f"the compressed format {image_format!r} is not supported. Publish JPEG or PNG.")
    pixels = cv2.imdecode(data, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        raise CorruptImageError(
            f"a compressed image is corrupt (format={image_format!r}, {len(data)} bytes). "
            "Check the camera's link."
        )
    return pixels


def _parse_jpeg_size(data: bytes) -> tuple[int, int]:
    """Parse the width and height before decoding: OpenCV accepts any size, and pads a truncated image."""
    offset = len(JPEG_START_MARKER)
    while offset + 9 <= len(data) and data[offset] == 0xFF:
        marker = data[offset + 1]
        if (
            0xC0 <= marker <= 0xCF
            and marker not in (0xC4, 0xC8, 0xCC)
            and data.rfind(JPEG_END_MARKER) > offset
        ):
            height, width = struct.unpack_from(">HH", data, offset + 5)
            return width, height
        offset += 1 if marker == 0xFF else 2 + int.from_bytes(data[offset + 2 : offset + 4])
    raise CorruptImageError(
        f"a JPEG image is corrupt or truncated ({len(data)} bytes). Check the camera's link."
    )


def validate_image_size(width: int, height: int) -> None:
    has_valid_sides = min(width, height) >= MIN_IMAGE_SIDE and max(width, height) <= MAX_IMAGE_SIDE
    if not has_valid_sides or width * height > MAX_IMAGE_PIXELS:
        raise CorruptImageError(
            f"an image is {width}x{height}. Publish {MIN_IMAGE_SIDE} to {MAX_IMAGE_SIDE} pixels per side, "
            f"and at most {MAX_IMAGE_PIXELS:,} in total."
        )
