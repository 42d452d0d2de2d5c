"""Clips of uint8 RGB frames, `[frame, camera, row, column, 3]`."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import torch

STREAM_FRAMES = 100
TUNING = slice(0, 40)  # the frames of each stream that thresholds may be tuned on
HELD_OUT = slice(40, STREAM_FRAMES)


@cache
def load_frames(path: Path) -> list[np.ndarray]:
    if path.is_dir():
        return [cv2.imread(str(file)) for file in sorted(path.iterdir()) if file.suffix in (".png", ".jpg")]
    video = cv2.VideoCapture(str(path))
    frames = []
    while (frame := video.read()[1]) is not None:
        frames.append(frame)
    if not frames:
        raise SystemExit(f"Cannot read {path}. Give the recordings directory with --data.")
    return frames


def to_clip(streams: list[list[np.ndarray]], height: int, width: int) -> torch.Tensor:
    clip = np.empty((len(streams[0]), len(streams), height, width, 3), np.uint8)

    def resize_frame(index: tuple[int, ...]) -> None:
        frame = streams[index[1]][index[0]]
        method = cv2.INTER_AREA if len(frame) > height else cv2.INTER_LINEAR
        clip[index] = cv2.cvtColor(
            cv2.resize(frame, (width, height), interpolation=method), cv2.COLOR_BGR2RGB
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(resize_frame, np.ndindex(clip.shape[:2])))
    return torch.from_numpy(clip)


def load_plaza(
    data_directory: Path, stream_count: int, height: int, width: int, frame_range: slice
) -> torch.Tensor:
    frames = load_frames(data_directory / "plaza" / "view001.avi")
    return to_clip(
        [frames[index * STREAM_FRAMES :][frame_range] for index in range(stream_count)], height, width
    )


def load_lab(data_directory: Path, frame_range: slice) -> torch.Tensor:
    with ThreadPoolExecutor() as pool:
        streams = list(pool.map(load_frames, sorted((data_directory / "lab").glob("cam*.mp4"))))
    return to_clip([frames[frame_range] for frames in streams], 1280, 736)


def make_ping_pong_streams(
    frames: list[np.ndarray], stream_count: int, length: int = 60
) -> list[list[np.ndarray]]:
    """Return streams that play `frames` forward and backward without a cut, from different offsets."""
    loop = frames + frames[-2:0:-1]
    return [
        [loop[(3 * stream + step) % len(loop)] for step in range(length)] for stream in range(stream_count)
    ]


def load_kitti(data_directory: Path) -> torch.Tensor:
    return to_clip(
        make_ping_pong_streams(load_frames(data_directory / "kitti" / "image_02")[:10], 6), 384, 1248
    )


def load_euroc(data_directory: Path) -> torch.Tensor:
    return to_clip(make_ping_pong_streams(load_frames(data_directory / "euroc"), 4), 480, 752)


WORKLOADS = {
    "plaza-7": lambda data_directory, frame_range: load_plaza(data_directory, 7, 736, 1280, frame_range),
    "plaza-4": lambda data_directory, frame_range: load_plaza(data_directory, 4, 576, 768, frame_range),
    "lab-4": load_lab,
    "plaza-6": lambda data_directory, frame_range: load_plaza(data_directory, 6, 256, 704, frame_range),
    "kitti-6": lambda data_directory, _: load_kitti(data_directory),
    "euroc-4": lambda data_directory, _: load_euroc(data_directory),
}


def make_moving_blob_clip(
    data_directory: Path, changed_fraction: float, frame_count: int = 30
) -> torch.Tensor:
    """Return four static 576x768 images, with a rectangle of other content moving 8 pixels per frame."""
    static_images = load_plaza(data_directory, 4, 576, 768, slice(0, 1))[0]
    height, width = (round(side * changed_fraction**0.5) for side in static_images.shape[1:3])
    clip = static_images.repeat(frame_count, 1, 1, 1, 1)
    for index, frame in enumerate(clip):
        top, left = (576 - height) // 2, min(100 + 8 * index, 768 - width)
        # The content also scrolls, so that it keeps changing when the rectangle is at the image border.
        content = static_images.flip(1).roll(8 * index, 2)
        frame[:, top : top + height, left : left + width] = content[:, top : top + height, :width]
    return clip
