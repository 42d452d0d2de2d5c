"""The `delta-perception fit` command, which trains a model for one rig on its recordings."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from bev_fusion.settings import FusionSettings
from delta_perception.settings import BackboneSettings
from delta_tools.fitting.request import DEFAULT_BACKBONE_WEIGHTS, DEFAULT_STEPS, FitRequest
from delta_tools.options import CamerasOption, add_settings_options

EXIT_POOR_MODEL = 3
OPTION_DESCRIPTIONS = {
    "input_size": "The new model's image size, in multiples of 16. Default: the largest camera's, at most "
    "576x1344.",
    "cell_size_m": "The side of the new model's grid cells. Default: 0.2 m, or 0.1 m with depth; coarser for "
    "a large area.",
}


@partial(
    add_settings_options, hidden=("threshold_scale", "learned_free_space"), descriptions=OPTION_DESCRIPTIONS
)
def run_fit_command(
    bags: Annotated[list[Path], typer.Argument(metavar="BAG", help="Recordings of one rig.")],
    *,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The model file to write.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace MODEL.")] = False,
    camera: CamerasOption = None,
    depth: Annotated[
        bool, typer.Option("--depth/--no-depth", help="Learn obstacles and floor from depth or a lidar.")
    ] = True,
    lidar: Annotated[
        str,
        typer.Option(
            "--lidar",
            metavar="TOPIC",
            help="A point cloud to learn from. By default the only one, in a bag without depth images.",
        ),
    ] = "",
    trunk: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="Initial ResNet-18 backbone: a Hugging Face model name or a weights file."
        ),
    ] = DEFAULT_BACKBONE_WEIGHTS,
    steps: Annotated[int, typer.Option(metavar="N", help="Training steps.")] = DEFAULT_STEPS,
    backbone: BackboneSettings,
    fusion: FusionSettings,
) -> None:
    """Train a fast model for your rig on its own recordings, with no labels.

    The teacher is --model. --input-size, --area and --cell-size-m configure the new model. The end of the
    recording is held out for a final report. Exits with 3 if the model scores poorly on it.
    """
    request = FitRequest(bags, out, backbone, fusion, camera or (), depth, lidar, trunk, steps, overwrite)
    from delta_tools.fitting.run import fit_bags

    report = fit_bags(request, partial(typer.echo, err=True))
    for warning in report.warnings:
        typer.echo(f"Warning: {warning}", err=True)
    typer.echo(report.format_summary(out))
    if report.failed_checks:
        raise typer.Exit(EXIT_POOR_MODEL)
