"""Reads videos, image directories and single images as streams of frames."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from delta_perception.errors import InputError
from delta_tools.bags.storage import get_natural_sort_key

FORMAT_BY_SUFFIX = {".jpg": "jpeg", ".jpeg": "jpeg", ".png": "png"}
IMAGE_SUFFIXES = (*FORMAT_BY_SUFFIX, ".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".webp")
DEFAULT_RATE_HZ = 10.0
MAX_DURATION_S = 365 * 86400


@dataclass(frozen=True)
class VideoFrame:
    """One image at `time_ns` from the start of its source: pixels, or the path of an unread image file."""

    time_ns: int
    source: np.ndarray | Path
    frame_number: int  # as numbered in a label file
    video_path: Path | None = None

    @property
    def name(self) -> str:
        if isinstance(self.source, Path):
            return str(self.source)
        return f"Frame {self.frame_number}" + (f" of {self.video_path}" if self.video_path else "")

    def load_pixels(self, flags: int = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION) -> np.ndarray:
        """Return the pixels: BGR, unless the `cv2.imdecode` `flags` specify otherwise."""
        if isinstance(self.source, np.ndarray):
            return self.source
        data = np.fromfile(self.source, np.uint8)
        pixels = cv2.imdecode(data, flags) if len(data) else None
        if pixels is None:
            raise InputError(f"{self.source} is not a readable image. Replace or remove it.")
        return pixels


def read_video_source(
    path: Path,
    rate_hz: float | None = None,
    *,
    numbered: bool = False,
    warn: Callable[[str], None] | None = None,
) -> Iterator[VideoFrame]:
    """Return the frames of the video, image directory or single image at `path`."""
    if path.is_dir():
        return read_image_directory(path, rate_hz or DEFAULT_RATE_HZ, numbered=numbered)
    if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
        return iter([VideoFrame(0, path, 0)])
    return read_video(path, rate_hz, warn)


def read_video(
    path: Path, rate_hz: float | None = None, warn: Callable[[str], None] | None = None
) -> Iterator[VideoFrame]:
    """Yield each frame at `rate_hz`, by default the video's rate. Call `warn` if the video ends early."""
    video = cv2.VideoCapture(str(path.absolute())) if path.is_file() else cv2.VideoCapture()
    try:
        rate_hz = rate_hz or video.get(cv2.CAP_PROP_FPS)
        if not (video.isOpened() and rate_hz > 0):
            raise InputError(f"{path} is missing, or is not a video that OpenCV can read. Check the file.")
        for index in itertools.count():
            has_frame, pixels = video.read()
            if not has_frame:
                break
            yield VideoFrame(round(index * 1e9 / rate_hz), pixels, index, path)
        # Not an error, since the frame count is only an estimate for some containers.
        if warn and index < (declared_count := video.get(cv2.CAP_PROP_FRAME_COUNT)):
            warn(
                f"{path} ends after {index} of the {declared_count:.0f} frames that it declares. If it is "
                "truncated or corrupt, copy it again."
            )
    finally:
        video.release()


def read_image_directory(directory: Path, rate_hz: float, *, numbered: bool = False) -> Iterator[VideoFrame]:
    """Yield the images in numeric order. If `numbered`, a file name's last number is its frame number."""
    files = [file for file in directory.glob("[!.]*") if file.suffix.lower() in IMAGE_SUFFIXES]
    if not files:
        raise InputError(
            f"There are no JPEG or PNG files in {directory}. Give the directory that contains the images."
        )
    files_by_number: dict[int, Path] = {}
    for index, file in enumerate(sorted(files, key=get_natural_sort_key)):
        numbers = re.findall(r"\d+", file.stem) if numbered else [index]
        if not numbers or int(numbers[-1]) / rate_hz > MAX_DURATION_S:
            raise InputError(f"{file} has no frame number in its name. Rename it, or omit --numbered.")
        if (other_file := files_by_number.setdefault(int(numbers[-1]), file)) != file:
            raise InputError(
                f"{other_file} and {file.name} have the same frame number. Give one camera's images."
            )
    for frame_number, file in sorted(files_by_number.items()):
        yield VideoFrame(round(frame_number * 1e9 / rate_hz), file, frame_number)
