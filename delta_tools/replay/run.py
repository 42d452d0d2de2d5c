"""Runs the backbone and fusion stages over a bag, concurrently with reading, decoding and writing."""

import json
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from bev_fusion.settings import FusionSettings
from delta_perception.settings import BackboneSettings
from delta_tools.bags import Bag
from delta_tools.output_directory import stage_output_directory
from delta_tools.pipelining import write_items_in_subprocess
from delta_tools.replay.outputs import OUTPUT_FILES, REPORT_FILE, ReplayOutput, open_outputs
from delta_tools.replay.playback import Playback, PlaybackConfig

REPORT_FORMAT_VERSION = 1
WRITE_QUEUE_SIZE = 8


def replay_bag(
    path: Path,
    out: Path,
    backbone: BackboneSettings,
    fusion: FusionSettings,
    *,
    cameras: Sequence[str] = (),
    max_frames: int | None = None,
    use_depth: bool = True,
    preview: bool = True,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Replay the bag at `path`, write the output files to `out`, and return the contents of report.json."""
    with (
        stage_output_directory(out, OUTPUT_FILES, overwrite=overwrite) as staging_directory,
        Bag(path) as bag,
    ):
        playback = Playback(bag, PlaybackConfig(backbone, fusion, cameras, max_frames, use_depth))
        open_writer = partial(open_outputs, staging_directory, playback.rig.names, preview=preview)
        with (
            write_items_in_subprocess(open_writer, queue_size=WRITE_QUEUE_SIZE) as write,
            closing(playback.run_steps()) as steps,
        ):
            for step in steps:
                with playback.statistics.measure_duration("output_wait"):
                    views = (
                        [SimpleNamespace(**vars(view)) for view in playback.get_views(step)]
                        if preview
                        else []
                    )
                    write(ReplayOutput(step.result, step.work_share, views))
        report = {"format": REPORT_FORMAT_VERSION} | playback.build_report()
        (staging_directory / REPORT_FILE).write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    return report
