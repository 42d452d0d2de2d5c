"""The `delta-perception import-checkpoint` command, which converts a published checkpoint to a model file."""

from pathlib import Path
from typing import Annotated

import typer


def run_import_checkpoint_command(
    checkpoint: Annotated[Path, typer.Argument(metavar="CKPT", help="A .pth or .safetensors file.")],
    *,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The model file to write.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace MODEL.")] = False,
    rig: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Rig file of the training cameras, if they are not those of nuScenes."
        ),
    ] = None,
) -> None:
    """Convert a BEVDet-R50 or FlashOcc-R50 checkpoint into a model file, for use as --model.

    No code in the checkpoint is run.
    """
    from delta_perception.cameras import load_rig
    from delta_perception.models.model_file import check_model_writable
    from delta_tools.checkpoints.importing import convert_checkpoint
    from delta_tools.checkpoints.reading import read_checkpoint

    check_model_writable(out, overwrite=overwrite)
    cameras = load_rig(rig).calibrated() if rig else ()
    model = convert_checkpoint(read_checkpoint(checkpoint), str(checkpoint), cameras)
    model.write(out, overwrite=overwrite)
    typer.echo(
        f"Imported {model.notes['imported']}. Use it with --model {out}\n"
        "Until `delta-perception tune` sets its thresholds, it skips only exactly unchanged inputs."
    )
