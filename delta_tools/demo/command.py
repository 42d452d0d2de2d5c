"""The `delta-perception demo` command, which plays a public recording through the ROS nodes."""

from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from delta_perception.ros.program import require_ros
from delta_perception.settings import BackboneSettings

DEFAULT_OUTPUT_ROOT = Path("demo-output")


def run_demo_command(
    *,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help=f"The output directory. Default: a new one in {DEFAULT_OUTPUT_ROOT}."
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace earlier results in DIR. Other files are kept.")
    ] = False,
    frames: Annotated[
        int, typer.Option(metavar="N", min=1, max=50, help="The number of frame sets to play.")
    ] = 12,
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A model on the hub, or a directory.")
    ] = BackboneSettings.model,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")
    ] = BackboneSettings.device,
) -> None:
    """Play a public four-camera recording through the two ROS nodes, and draw the result. Needs ROS."""
    require_ros()
    from delta_tools.demo.run import run_demo

    out = out or next(
        directory for number in count(1) if not (directory := DEFAULT_OUTPUT_ROOT / f"run-{number}").exists()
    )
    typer.echo(run_demo(out, frame_count=frames, model=model, device=device, overwrite=overwrite))
