"""One RGB image in every encoding, implemented from the definitions and not with OpenCV's conversions."""

import cv2
import numpy as np

from test.support.messages import make_compressed_message, make_image_message

BAYER_PATTERNS = ("rggb", "bggr", "gbrg", "grbg")


def make_bayer_mosaic(rgb, pattern):
    rows, columns = np.indices(rgb.shape[:2])
    channels = np.array(["rgb".index(letter) for letter in pattern]).reshape(2, 2)
    return rgb[rows, columns, channels[rows % 2, columns % 2]]


def make_yuv_layouts(rgb):
    red, green, blue = rgb.transpose(2, 0, 1).astype(float)
    y = 16 + 0.257 * red + 0.504 * green + 0.098 * blue
    u, v = 128 - 0.148 * red - 0.291 * green + 0.439 * blue, 128 + 0.439 * red - 0.368 * green - 0.071 * blue
    is_odd = np.arange(rgb.shape[1]) % 2
    uv, vu = np.where(is_odd, v, u), np.where(is_odd, u, v)
    uyvy, yuyv = np.stack([uv, y], -1), np.stack([y, uv], -1)
    layouts = {"yuv422": uyvy, "uyvy": uyvy, "yuv422_yuy2": yuyv, "yuyv": yuyv}
    layouts |= {"nv12": np.vstack([y, uv[::2]]), "nv21": np.vstack([y, vu[::2]])}
    return {name: values.round().astype(np.uint8) for name, values in layouts.items()}


def make_raw_messages(rgb, padding=0):
    """Return Image messages of `rgb`, keyed by a name that starts with the encoding."""
    grey, bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), rgb[..., ::-1]
    layouts = {"rgb": rgb, "bgr": bgr, "rgba": np.dstack([rgb, grey]), "bgra": np.dstack([bgr, grey])}
    layouts |= {
        "mono": grey,
        **{f"bayer_{pattern}": make_bayer_mosaic(rgb, pattern) for pattern in BAYER_PATTERNS},
    }
    arrays = make_yuv_layouts(rgb)
    for name, pixels in layouts.items():
        pixels_16bit = pixels.astype("<u2") * 256 + 100
        arrays |= {
            f"{name}8": pixels,
            f"{name}16": pixels_16bit,
            f"{name}16 big-endian": pixels_16bit.astype(">u2"),
        }
    return {
        name: make_image_message(pixels, name.split()[0], padding, len(rgb))
        for name, pixels in arrays.items()
    }


def make_compressed_messages(rgb):
    """Return CompressedImage messages of `rgb`, keyed by format string."""
    bgr = rgb[..., ::-1]
    pixels_by_format = {
        **dict.fromkeys(("jpeg", "jpg", "JPEG", "image/jpeg", "bgr8; jpeg compressed ", "png"), bgr),
        "rgb8; jpeg compressed bgr8": bgr,
        "rgb8; png compressed rgb8": rgb,
        "bgr16; png compressed bgr16": bgr.astype(np.uint16) * 257,
        "bayer_rggb8; png compressed ": make_bayer_mosaic(rgb, "rggb"),
        "bayer_gbrg16; png compressed ": make_bayer_mosaic(rgb, "gbrg").astype(np.uint16) * 257,
    }
    return {
        name: make_compressed_message(cv2.imencode(".png" if "png" in name else ".jpg", pixels)[1], name)
        for name, pixels in pixels_by_format.items()
    }
