"""A video of the camera images, their recomputed regions, and the grid with its detections."""

from delta_tools.preview.renderer import PreviewRenderer
from delta_tools.preview.video import PreviewWriter

__all__ = ["PreviewRenderer", "PreviewWriter"]
