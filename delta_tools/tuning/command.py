"""The `delta-perception tune` command, which tunes a model's change thresholds on a bag."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from delta_perception.settings import BackboneSettings
from delta_tools.options import add_settings_options

DEFAULT_BUDGET = 0.015


@partial(
    add_settings_options,
    descriptions=dict.fromkeys(("dense", "threshold_scale"), "Rejected: applies only to running a model."),
)
def run_tune_command(
    bag: Annotated[Path, typer.Argument(metavar="BAG", help="A recording in which objects move.")],
    *,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The model file to write.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace MODEL and its plot.")] = False,
    budget: Annotated[
        float,
        typer.Option(metavar="NUMBER", help="The error allowed: the mean score that a detection may lose."),
    ] = DEFAULT_BUDGET,
    camera: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Use only this camera, by name or image topic. May be repeated."),
    ] = None,
    max_frames: Annotated[
        int | None,
        typer.Option(metavar="N", help="Tune on N frame sets. By default 150 on a GPU and 30 on a CPU."),
    ] = None,
    backbone: BackboneSettings,
) -> None:
    """Tune a model's change thresholds on a recording from your cameras.

    Writes the model with its new thresholds, for use as --model, and a plot of speed against agreement.
    """
    from delta_tools.tuning.run import get_plot_path, tune_bag

    report = tune_bag(
        bag, out, backbone, budget, cameras=camera or (), max_frames=max_frames, overwrite=overwrite
    )
    for warning in report.warnings:
        typer.echo(f"Warning: {warning}", err=True)
    typer.echo(f"{report.format_summary()}\nUse it with --model {out}\nThe plot is {get_plot_path(out)}")
