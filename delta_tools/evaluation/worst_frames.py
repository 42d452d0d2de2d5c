"""Retains the frame sets with the most errors, and renders their images."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2

from delta_tools.metrics.objects import MatchResult
from delta_tools.metrics.occupancy import CellErrors
from delta_tools.preview import PreviewRenderer, style
from delta_tools.preview.scene import MarkerSet, PreviewScene
from delta_tools.replay.playback import Playback, PlaybackStep

if TYPE_CHECKING:
    from delta_perception.backbone_stage import CameraView

MAX_WORST_FRAMES = 4
MIN_SEPARATION_S = 1.0  # of frame sets closer than this, only the worse is kept
JPEG_QUALITY = 82


class FrameErrors(NamedTuple):
    """The object and cell errors of one frame set. A field is None if it has no ground truth."""

    objects: MatchResult | None
    cells: CellErrors | None

    def count_errors(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        if self.objects:
            counts |= {
                "misses": len(self.objects.missed),
                "false_positives": len(self.objects.false_positives),
            }
        if self.cells:
            counts |= {f"cells_{name}": int(mask.sum()) for name, mask in self.cells._asdict().items()}
        return counts

    def compute_severity(self) -> tuple[int, int, int]:
        """Return a sort key: wrongly free cells first, then object errors, then all errors."""
        counts = self.count_errors()
        object_error_count = counts.get("misses", 0) + counts.get("false_positives", 0)
        return counts.get("cells_wrongly_free", 0), object_error_count, sum(counts.values())

    def build_markers(self) -> list[MarkerSet]:
        markers = []
        if self.cells:
            markers += [
                MarkerSet("missed cells", style.MISSED_CELLS, cells=self.cells.missed),
                MarkerSet("wrongly occupied", style.FALSE_POSITIVE, cells=self.cells.wrongly_occupied),
                MarkerSet("wrongly free", style.MISSED, cells=self.cells.wrongly_free),
            ]
        if self.objects:
            marker_styles = ("matched", style.TEXT), ("missed", style.MISSED), ("false", style.FALSE_POSITIVE)
            markers += [
                MarkerSet(name, colour, points=[(point.x, point.y) for point in points])
                for (name, colour), points in zip(marker_styles, self.objects, strict=True)
            ]
        return markers


@dataclass(frozen=True)
class _WorstFrame:
    severity: tuple[int, int, int]
    summary: dict[str, Any]
    scene: PreviewScene
    views: list["CameraView"]


class WorstFrames:
    """Retains the MAX_WORST_FRAMES most severe frame sets that are at least MIN_SEPARATION_S apart."""

    def __init__(self, playback: Playback) -> None:
        self._playback = playback
        self._frames: list[_WorstFrame] = []  # worst first

    def add_candidate(self, step: PlaybackStep, errors: FrameErrors) -> None:
        severity = errors.compute_severity()
        distant_frames = [
            frame
            for frame in self._frames
            if abs(frame.summary["time_s"] - step.elapsed_s) >= MIN_SEPARATION_S
        ]
        competitors = [
            frame for frame in self._frames if all(frame is not distant for distant in distant_frames)
        ] or self._frames[MAX_WORST_FRAMES - 1 :]
        if not any(severity) or any(severity <= competitor.severity for competitor in competitors):
            return
        result = step.result
        summary = {"frame_set": step.index, "stamp_ns": result.stamp_ns, "time_s": round(step.elapsed_s, 3)}
        scene = PreviewScene(
            result.stamp_ns,
            result.ground_frame,
            result.grid,
            result.occupancy,
            list(result.detections),
            errors.build_markers(),
        )
        candidate = _WorstFrame(
            severity, summary | errors.count_errors(), scene, self._playback.get_views(step)
        )
        self._frames = sorted([*distant_frames, candidate], key=lambda frame: frame.severity, reverse=True)[
            :MAX_WORST_FRAMES
        ]

    def get_summary(self) -> list[dict[str, Any]]:
        return [frame.summary for frame in self._frames]

    def render_images(self) -> list[bytes]:
        """Return one encoded JPEG image per frame set, in the order of `get_summary`."""
        images = []
        for frame in self._frames:
            pixels = PreviewRenderer(self._playback.rig.names, frame.views, frame.scene).render_still(
                frame.views, frame.scene
            )
            options = [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY]
            images.append(cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1].tobytes())
        return images
