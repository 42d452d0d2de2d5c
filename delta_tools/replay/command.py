"""The `delta-perception replay` command, which detects the objects in a bag, without ROS."""

from pathlib import Path
from typing import Annotated

import typer

from bev_fusion.settings import FusionSettings
from delta_perception.settings import BackboneSettings
from delta_tools.options import CamerasOption, MaxFramesOption, OverwriteOption, add_settings_options


@add_settings_options
def run_replay_command(
    bag: Annotated[Path, typer.Argument(metavar="BAG", help="A directory, or an .mcap, .db3 or .bag file.")],
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")],
    overwrite: OverwriteOption = False,
    camera: CamerasOption = None,
    depth: Annotated[bool, typer.Option(help="Use the cameras' aligned depth images.")] = True,
    max_frames: MaxFramesOption = None,
    preview: Annotated[bool, typer.Option(help="Write preview.mp4.")] = True,
    backbone: BackboneSettings,
    fusion: FusionSettings,
) -> None:
    """Detect the objects in a recorded bag, without running ROS.

    Writes detections.csv, report.json, preview.mp4, and a bag of the output topics.
    """
    from delta_tools.replay.run import replay_bag

    report = replay_bag(
        bag,
        out,
        backbone,
        fusion,
        cameras=camera or (),
        max_frames=max_frames,
        use_depth=depth,
        preview=preview,
        overwrite=overwrite,
    )
    for warning in report["warnings"]:
        typer.echo(f"Warning: {warning}", err=True)
    typer.echo(
        f"{report['frame_sets']} frame sets from {', '.join(report['cameras'])} on {report['device']}, "
        f"{report['timings']['frame_sets_per_second']:.1f} per second. "
        f"{report['detections']} detections; {report['work_skipped']:.0%} of the backbone's work skipped.\n"
        f"The results are in {out}"
    )
