"""The preview's colours (RGB) and its drawing primitives."""

import zlib
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]

BACKGROUND = (13, 16, 22)
UNKNOWN_COLOUR = (24, 29, 39)
FREE_COLOUR = (34, 110, 78)
FREE_FLOOR = (40, 255, 140)  # as a tint on a camera image
OCCUPIED_COLOUR = (120, 132, 152)
GRIDLINE = (46, 54, 69)
TEXT = (232, 236, 242)
MUTED = (140, 151, 170)
CAMERA = (112, 160, 235)
RECOMPUTED = (255, 170, 51)
MISSED = (255, 82, 82)
MISSED_CELLS = (186, 120, 255)
FALSE_POSITIVE = (255, 214, 64)
PERSON = (61, 224, 176)
OTHER_CLASSES = ((96, 190, 255), (244, 114, 182), (178, 146, 255), (190, 232, 96), (255, 120, 110))

RING_RADIUS = 9
SUBPIXEL_BITS = 4
MAX_PIXEL_COORDINATE = 30_000  # OpenCV's fixed-point drawing overflows above this


def get_class_colour(label: str) -> Colour:
    return PERSON if label == "person" else OTHER_CLASSES[zlib.crc32(label.encode()) % len(OTHER_CLASSES)]


def blend_colours(base: Colour, overlay: Colour, opacity: float) -> Colour:
    red, green, blue = (round(a + (b - a) * opacity) for a, b in zip(base, overlay, strict=True))
    return red, green, blue


def draw_lines(
    canvas: np.ndarray, points: np.ndarray, colour: Colour, thickness: int = 1, *, closed: bool = False
) -> None:
    """Draw the polylines `points`, `[line, point, (x, y)]`, skipping any with a non-finite point."""
    drawable = points[(np.abs(points) < MAX_PIXEL_COORDINATE).all(axis=(1, 2))]
    cv2.polylines(
        canvas, list(_to_fixed_point(drawable)), closed, colour, thickness, cv2.LINE_AA, SUBPIXEL_BITS
    )


def fill_disc(canvas: np.ndarray, centre: np.ndarray, radius: float, colour: Colour) -> None:
    fixed_radius = round(radius * 2**SUBPIXEL_BITS)
    cv2.circle(
        canvas, _to_fixed_point(centre).tolist(), fixed_radius, colour, cv2.FILLED, cv2.LINE_AA, SUBPIXEL_BITS
    )


def draw_rings(canvas: np.ndarray, centres: np.ndarray, colour: Colour) -> None:
    """Draw rings at `centres`, `[ring, (x, y)]`. A dark outline keeps them visible on any image."""
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    rings = centres[:, None] + RING_RADIUS * np.column_stack([np.cos(angles), np.sin(angles)])
    draw_lines(canvas, rings, BACKGROUND, 4, closed=True)
    draw_lines(canvas, rings, colour, 2, closed=True)


def draw_text(
    canvas: np.ndarray,
    text: str,
    x: float,
    y: float,
    size: int = 15,
    colour: Colour = TEXT,
    *,
    align: float = 0.0,
    background: bool = False,
) -> int:
    """Draw `text` centred on row `y`, shifted to fit the canvas, and return its width in pixels.

    `align` is the fraction of the width that lies left of `x`.
    """
    opacity = _rasterize_text(text, size, size // 3 if background else 0)[
        : canvas.shape[0], : canvas.shape[1]
    ]
    height, width, _ = opacity.shape
    left = min(max(round(x - align * width), 0), canvas.shape[1] - width)
    top = min(max(round(y - height / 2), 0), canvas.shape[0] - height)
    region = canvas[top : top + height, left : left + width]
    base = 0.25 * region + 0.75 * np.array(BACKGROUND) if background else region
    region[:] = base * (1 - opacity) + opacity * colour
    return width


@lru_cache(maxsize=512)
def _rasterize_text(text: str, size: int, padding: int) -> np.ndarray:
    font = ImageFont.load_default(size)
    image = Image.new("L", (round(font.getlength(text)) + 1 + 2 * padding, round(1.45 * size)))
    ImageDraw.Draw(image).text((padding, image.height / 2), text, 255, font, anchor="lm")
    return np.asarray(image, np.float32)[..., None] / 255


def _to_fixed_point(points: np.ndarray) -> np.ndarray:
    return np.round(points * 2**SUBPIXEL_BITS).astype(np.int32)
