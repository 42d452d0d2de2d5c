"""The `delta-perception make-bag` command, which converts videos or image directories to a ROS 2 bag."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from delta_perception.errors import InputError
from delta_perception.settings import format_suggestion

TOPIC_NAME_PATTERN = re.compile(r"[A-Za-z_]\w*(/[A-Za-z_]\w*)*", re.ASCII)
NON_MEDIA_SUFFIXES = (".yaml", ".yml", ".json", ".csv", ".txt", ".xml")
MIN_RATE_HZ, MAX_RATE_HZ = 0.001, 10_000


class ImageFormatOption(StrEnum):
    JPEG = "jpeg"
    PNG = "png"
    RAW = "raw"


def run_make_bag_command(
    footage: Annotated[
        list[str],
        typer.Argument(
            metavar="[CAMERA=]PATH",
            help="Each camera's video, image directory or image; or one directory that contains them all. "
            "Without CAMERA=, a file or directory must have its camera's name.",
        ),
    ],
    *,
    rig: Annotated[
        Path, typer.Option(metavar="FILE", help="A rig file with each camera's intrinsics and pose.")
    ],
    out: Annotated[Path, typer.Option(metavar="BAG", help="The new bag's directory.")],
    depth: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[CAMERA=]PATH", help="A camera's aligned depth: 16-bit PNG files. May be repeated."
        ),
    ] = None,
    depth_scale: Annotated[
        float, typer.Option(metavar="N", min=1, help="The depth files' units per metre.")
    ] = 1000,
    camera: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Use only this camera of the rig. May be repeated."),
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(
            metavar="HZ", help="Frames per second. Default: a video's frame rate, or 10 for images."
        ),
    ] = None,
    numbered: Annotated[
        bool,
        typer.Option("--numbered", help="Take each image's frame number from the last number in its name."),
    ] = False,
    start: Annotated[int, typer.Option(metavar="N", min=0, help="Skip the first N frames.")] = 0,
    step: Annotated[int, typer.Option(metavar="N", min=1, help="Keep every Nth frame.")] = 1,
    max_frames: Annotated[int | None, typer.Option(metavar="N", min=1, help="Stop after N frames.")] = None,
    image_format: Annotated[
        ImageFormatOption, typer.Option("--format", help="How the bag stores the images.")
    ] = ImageFormatOption.JPEG,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing bag in BAG.")] = False,
) -> None:
    """Make a standard ROS 2 bag from videos or image directories and a rig file."""
    from delta_perception.cameras import load_rig
    from delta_tools.bags import video_bag
    from delta_tools.bags.video_sources import VideoFrame, read_video_source
    from delta_tools.progress import create_progress_bar

    if rate is not None and not MIN_RATE_HZ <= rate <= MAX_RATE_HZ:
        raise InputError(
            f"--rate is {rate:g}. Give the frames per second, from {MIN_RATE_HZ} to {MAX_RATE_HZ}."
        )
    camera_rig = load_rig(rig)
    selected_names = [_validate_camera_name(name, camera_rig.names) for name in camera or camera_rig.names]
    camera_rig = replace(
        camera_rig,
        cameras=tuple(rig_camera for rig_camera in camera_rig.cameras if rig_camera.name in selected_names),
    )
    for name in camera_rig.names:
        if not TOPIC_NAME_PATTERN.fullmatch(name):
            raise InputError(
                f"The camera name {name!r} cannot be part of a ROS topic. In {rig}, give it a name of "
                "letters, digits and underscores that starts with a letter."
            )
    colour_paths, depth_paths = (
        _map_paths_to_cameras(footage, camera_rig.names),
        _map_paths_to_cameras(depth or [], camera_rig.names),
    )
    warnings: list[str] = []
    with create_progress_bar(None, "images") as progress:

        def read_frames(path: Path, rate_hz: float | None) -> Iterator[VideoFrame]:
            frames = read_video_source(path, rate_hz, numbered=numbered, warn=warnings.append)
            skipped_count, frame = sum(1 for _ in islice(frames, start)), None
            for frame in islice(islice(frames, 0, None, step), max_frames):
                yield frame
                progress.update()
            if skipped_count and frame is None:
                raise InputError(f"--start is {start}, but {path} has only {skipped_count} frames. Lower it.")

        def get_depth_rate(name: str) -> float | None:
            """Return the depth rate in Hz: `--rate`, or else the frame rate of the camera's video."""
            if rate or name not in colour_paths or colour_paths[name].is_dir():
                return rate
            second_frame = next(islice(read_video_source(colour_paths[name]), 1, None), None)
            return 1e9 / second_frame.time_ns if second_frame else None

        format_name: Any = image_format.value
        image_count = video_bag.make_bag(
            out,
            camera_rig,
            {name: read_frames(path, rate) for name, path in colour_paths.items()},
            depth={name: read_frames(path, get_depth_rate(name)) for name, path in depth_paths.items()},
            depth_units_per_m=depth_scale,
            image_format=format_name,
            overwrite=overwrite,
        )
    for warning in warnings:
        typer.echo(f"Warning: {warning}", err=True)
    typer.echo(f"{image_count} images from {', '.join(camera_rig.names)} are in {out}")


def _map_paths_to_cameras(arguments: Sequence[str], camera_names: Sequence[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for argument in arguments:
        for name, path in _resolve_source_argument(argument, camera_names):
            if paths.setdefault(name, path) != path:
                raise InputError(
                    f"Both {paths[name]} and {path} are for camera {name}. Give one as {name}=PATH."
                )
    return paths


def _resolve_source_argument(argument: str, camera_names: Sequence[str]) -> list[tuple[str, Path]]:
    """Return the (camera name, path) pairs that one `[CAMERA=]PATH` argument specifies."""
    name, separator, path_text = argument.partition("=")
    is_named = separator and not Path(argument).exists()
    path = Path(path_text if is_named else argument).expanduser()
    if not path.exists():
        raise InputError(f"There is no video, image or directory at {path}. Check the path.")
    if is_named:
        return [(_validate_camera_name(name, camera_names), path)]
    if path.stem in camera_names:
        return [(path.stem, path)]
    entries = sorted(path.iterdir()) if path.is_dir() else []
    if matches := [
        (entry.stem, entry)
        for entry in entries
        if entry.stem in camera_names and entry.suffix not in NON_MEDIA_SUFFIXES
    ]:
        return matches
    if len(camera_names) > 1:
        raise InputError(
            f"Cannot match {path} to a camera. Give it as CAMERA=PATH, with one "
            f"of: {', '.join(camera_names)}."
        )
    return [(camera_names[0], path)]


def _validate_camera_name(name: str, camera_names: Sequence[str]) -> str:
    if name not in camera_names:
        raise InputError(f"The rig has no camera {name!r}. {format_suggestion(name, list(camera_names))}")
    return name
