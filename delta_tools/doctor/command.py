"""The `delta-perception doctor` command, which checks the cameras, their calibration and the GPU."""

from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from delta_perception.settings import BackboneSettings
from delta_tools.options import CamerasOption, OverwriteOption

DEFAULT_OUTPUT_ROOT = Path("doctor-output")
SETTING_HELP = {setting.name: setting.description for setting in BackboneSettings.get_declared_settings()}


def run_doctor_command(
    bag: Annotated[
        Path | None, typer.Argument(metavar="[BAG]", help="A recording. Without one: the live ROS graph.")
    ] = None,
    *,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help=f"The output directory. Default: a new one in {DEFAULT_OUTPUT_ROOT}."
        ),
    ] = None,
    overwrite: OverwriteOption = False,
    rig: Annotated[str, typer.Option(metavar="FILE", help=SETTING_HELP["rig"])] = "",
    camera: CamerasOption = None,
    depth: Annotated[bool, typer.Option("--depth/--no-depth", help="Use the cameras' depth images.")] = True,
    frame: Annotated[str, typer.Option(metavar="GROUND_FRAME", help=SETTING_HELP["frame"])] = "",
    ground_height_m: Annotated[
        float, typer.Option(metavar="NUMBER", help=SETTING_HELP["ground_height_m"])
    ] = 0.0,
    device: Annotated[
        str, typer.Option(metavar="NAME", help=SETTING_HELP["device"])
    ] = BackboneSettings.device,
    seconds: Annotated[
        float, typer.Option(metavar="NUMBER", min=1, max=120, help="Seconds of messages to record or read.")
    ] = 5.0,
) -> None:
    """Check cameras, tf, QoS and the GPU, draw the calibration, and write a rig file. Exits 1 on a fault."""
    from delta_tools.doctor.run import run_doctor

    settings = BackboneSettings(device=device, rig=rig, frame=frame, ground_height_m=ground_height_m)
    out = out or next(
        directory for number in count(1) if not (directory := DEFAULT_OUTPUT_ROOT / f"run-{number}").exists()
    )
    report, has_faults = run_doctor(
        bag, out, settings, camera or (), seconds, overwrite=overwrite, use_depth=depth
    )
    typer.echo(report)
    raise typer.Exit(int(has_faults))
