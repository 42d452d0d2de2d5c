"""Encodes the preview as H.264 in MP4, which browsers and common players support."""

from collections.abc import Sequence
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from delta_tools.preview.renderer import PreviewRenderer
from delta_tools.preview.scene import PreviewScene

if TYPE_CHECKING:
    from delta_perception.backbone_stage import CameraView

TICK_NS = 10_000
TIME_BASE = Fraction(TICK_NS, 10**9)
MIN_FRAME_INTERVAL_NS, MAX_FRAME_INTERVAL_NS = 10**6, 10**9
BT709 = 1


class PreviewWriter:
    """Writes a video that plays at the recording's rate, with long gaps shortened.

    `camera_names` are the tiles, in order. By default they are the cameras of the first views.
    """

    def __init__(self, path: Path, camera_names: Sequence[str] = ()) -> None:
        self._path, self._camera_names = path, camera_names
        self._renderer: PreviewRenderer | None = None
        self._exit_stack = ExitStack()
        self._ticks = self._last_stamp_ns = 0

    def add_frame(
        self, views: Sequence["CameraView"], occupancy: Any, detections: Any, work_share: float | None = None
    ) -> np.ndarray:
        """Append a frame for an OccupancyGrid and a Detection3DArray message, and return its RGB image."""
        import av  # still images do not require PyAV

        scene = PreviewScene.from_messages(occupancy, detections)
        if self._renderer is None:
            self._renderer = PreviewRenderer(
                self._camera_names or [view.camera.name for view in views], views, scene
            )
            self._open_video(self._renderer.layout.width, self._renderer.layout.height)
        else:
            interval_ns = min(
                max(scene.stamp_ns - self._last_stamp_ns, MIN_FRAME_INTERVAL_NS), MAX_FRAME_INTERVAL_NS
            )
            self._ticks += round(interval_ns / TICK_NS)
        self._last_stamp_ns = scene.stamp_ns
        image = self._renderer.render_frame(views, scene, work_share)
        frame = av.VideoFrame.from_numpy_buffer(image, "rgb24").reformat(
            format="yuv420p", dst_colorspace="ITU709"
        )
        frame.pts, frame.time_base = self._ticks, TIME_BASE
        self._container.mux(self._stream.encode(frame))
        return image

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit_stack.close()

    def _open_video(self, width: int, height: int) -> None:
        import av

        container = av.open(str(self._path.absolute()), "w", "mp4", options={"movflags": "faststart"})
        self._container = self._exit_stack.enter_context(container)
        # No B-frames: with a variable frame rate they make players report a wrong duration.
        stream = container.add_stream("libx264", options={"preset": "veryfast", "crf": "20", "bf": "0"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        codec.time_base = TIME_BASE
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.thread_count = 2  # fixed, since the encoded bytes depend on it
        codec.thread_type = "FRAME"  # encoding overlaps with rendering the next image
        self._stream = stream
        self._exit_stack.callback(lambda: container.mux(stream.encode(None)))
