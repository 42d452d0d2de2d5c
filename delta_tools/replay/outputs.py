"""The files that replay writes for each frame set."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bev_fusion.outputs.messages import DETECTIONS, OCCUPANCY, OUTPUTS, build_output_messages
from bev_fusion.result import FusionResult
from delta_perception.interfaces import build_bag_message
from delta_tools.bags.writer import BagWriter, list_bag_files
from delta_tools.output_directory import escape_cell
from delta_tools.preview import PreviewWriter

DETECTIONS_FILE, REPORT_FILE, PREVIEW_FILE, BAG_DIRECTORY = (
    "detections.csv",
    "report.json",
    "preview.mp4",
    "bev_bag",
)
OUTPUT_FILES = (
    DETECTIONS_FILE,
    PREVIEW_FILE,
    *(f"{BAG_DIRECTORY}/{name}" for name in list_bag_files(BAG_DIRECTORY)),
    REPORT_FILE,
)
NUMBER_COLUMNS = ("x", "y", "z", "length", "width", "height", "yaw", "score")


@dataclass(frozen=True)
class ReplayOutput:
    """The stages' output for one frame set."""

    result: FusionResult
    work_share: float
    views: Sequence[Any]  # with CameraView's fields; that class would import torch in the writer process


@contextmanager
def open_outputs(
    directory: Path, camera_names: Sequence[str], *, preview: bool
) -> Iterator[Callable[[ReplayOutput], None]]:
    """Open the output files in `directory`, and yield a function that writes one `ReplayOutput`."""
    with ExitStack() as exit_stack:
        yield _ReplayOutputWriter(directory, exit_stack, camera_names, preview=preview).write


class _ReplayOutputWriter:
    """Writes each `ReplayOutput` to the output files in `directory`. `exit_stack` closes them."""

    def __init__(
        self, directory: Path, exit_stack: ExitStack, camera_names: Sequence[str], *, preview: bool
    ) -> None:
        csv_file = exit_stack.enter_context(
            (directory / DETECTIONS_FILE).open("w", encoding="utf-8", newline="")
        )
        self._csv_writer = csv.writer(csv_file, lineterminator="\n")
        self._csv_writer.writerow(["stamp_ns", "class", *NUMBER_COLUMNS])
        # Grids are mostly constant, so they compress well.
        self._bag_writer = exit_stack.enter_context(BagWriter(directory / BAG_DIRECTORY, compress=True))
        self._preview = None
        if preview:
            self._preview = exit_stack.enter_context(PreviewWriter(directory / PREVIEW_FILE, camera_names))

    def write(self, output: ReplayOutput) -> None:
        result = output.result
        for detection in result.detections:
            numbers = (f"{getattr(detection, name):z.4f}" for name in NUMBER_COLUMNS)
            self._csv_writer.writerow([result.stamp_ns, escape_cell(detection.label), *numbers])
        messages = {
            topic: build_bag_message(OUTPUTS[topic].message_type, fields)
            for topic, fields in build_output_messages(result).items()
        }
        for topic, message in messages.items():
            self._bag_writer.write(f"/{topic}", result.stamp_ns, message)
        if self._preview:
            self._preview.add_frame(
                output.views, messages[OCCUPANCY], messages.get(DETECTIONS), output.work_share
            )
