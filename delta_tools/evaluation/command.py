"""The `delta-perception evaluate` command, which scores bags against ground truth."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from bev_fusion.settings import FusionSettings
from delta_perception.errors import InputError
from delta_perception.settings import BackboneSettings
from delta_tools.evaluation.summary_metrics import (
    AGREEMENT_OPTION,
    LABELS_OPTION,
    METRICS,
    MetricLimit,
    format_limit_check,
    format_metric,
    parse_limits,
)
from delta_tools.options import CamerasOption, MaxFramesOption, OverwriteOption, add_settings_options

EXIT_BAG_FAILED, EXIT_LIMIT_VIOLATED = 1, 3  # 2 is a usage error
CORES_PER_JOB, MAX_DEFAULT_JOBS = 2, 4
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


@add_settings_options
def run_evaluate_command(
    bags: Annotated[
        list[Path], typer.Argument(metavar="BAG", help="Directories, or .mcap, .db3 or .bag files.")
    ],
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Output directory for the reports.")],
    labels: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CSV|TOPIC",
            help="A CSV file, or a Detection3DArray or OccupancyGrid topic. Give one for all bags or one for "
            "each. {bag} stands for a bag's path, and {name} for its name without the suffix.",
        ),
    ] = None,
    lidar: Annotated[
        str,
        typer.Option(
            "--lidar",
            "--true-depth",
            metavar="TOPIC",
            help="A PointCloud2 or depth topic as the grid's ground truth.",
        ),
    ] = "",
    agreement: Annotated[
        bool | None,
        typer.Option(help="Compare with the dense network. The default without --labels and --lidar."),
    ] = None,
    min_limits: Annotated[
        list[str] | None,
        typer.Option(
            "--min", metavar="METRIC=VALUE", help=f"Fail if a bag's metric is lower: {', '.join(METRICS)}."
        ),
    ] = None,
    max_limits: Annotated[
        list[str] | None,
        typer.Option("--max", metavar="METRIC=VALUE", help="Fail if a bag's metric is higher."),
    ] = None,
    match_distance: Annotated[
        float, typer.Option(metavar="METRES", help="Maximum distance between a detection and its label.")
    ] = 0.5,
    max_gap: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="Maximum time between a label or a scan and its frame set."),
    ] = 0.05,
    min_points: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Minimum points per cell. By default 1 for a cloud, 3 for a depth image."
        ),
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="LABEL=CLASS", help="Score a labelled class as one of the model's."),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Bags to score in parallel. By default one per two cores, up to 4."
        ),
    ] = None,
    scheduler: Annotated[str, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = "",
    overwrite: OverwriteOption = False,
    camera: CamerasOption = None,
    depth: Annotated[
        bool | None,
        typer.Option(help="Use the cameras' aligned depth images. By default all but a ground-truth topic."),
    ] = None,
    max_frames: MaxFramesOption = None,
    backbone: BackboneSettings,
    fusion: FusionSettings,
) -> None:
    """Score recorded bags against labels, a lidar or the dense network.

    Writes report.json, report.html and scores.csv. Exits with 3 if a --min or --max is violated, and with 1
    if a bag cannot be scored.
    """
    if not (0 < match_distance < math.inf and 0 <= max_gap < math.inf):
        raise InputError(
            f"--match-distance is {match_distance:g} and --max-gap is {max_gap:g}. Both must be finite, "
            "--match-distance above 0 and --max-gap at least 0."
        )
    limits = parse_limits("min", min_limits or ()) + parse_limits("max", max_limits or ())
    if agreement is None:
        has_agreement_limit = any(
            METRICS[limit.metric].required_option == AGREEMENT_OPTION for limit in limits
        )
        agreement = has_agreement_limit or not (labels or lidar or backbone.dense)
    if agreement and backbone.dense:
        raise InputError("With --dense, agreement would compare the dense network with itself. Drop --dense.")
    sources = _resolve_label_sources(bags, labels or [""])
    _check_measurable(limits, sources, lidar, agreement)
    if scheduler:  # its workers have different working directories
        bags = [bag.absolute() for bag in bags]
        sources = [source.absolute() if isinstance(source, Path) else source for source in sources]
        backbone = replace(
            backbone, model=_make_path_absolute(backbone.model), rig=_make_path_absolute(backbone.rig)
        )
        fusion = replace(fusion, model=backbone.model, rig=backbone.rig)

    from delta_tools.evaluation.request import EvaluationRequest, ScoringConfig
    from delta_tools.evaluation.run import HTML_FILE, evaluate_bags
    from delta_tools.replay.playback import PlaybackConfig

    playback_config = PlaybackConfig(backbone, fusion, camera or (), max_frames, use_depth=depth is not False)
    scoring = ScoringConfig(match_distance, max_gap, min_points, _parse_class_mapping(rename or []))
    requests = [
        EvaluationRequest(
            bag, playback_config, scoring, source, lidar, agreement, ground_truth_is_input=bool(depth)
        )
        for bag, source in zip(bags, sources, strict=True)
    ]
    jobs = jobs or min(MAX_DEFAULT_JOBS, len(os.sched_getaffinity(0)) // CORES_PER_JOB) or 1
    report = evaluate_bags(
        requests, out, limits, jobs=min(jobs, len(bags)), scheduler=scheduler, overwrite=overwrite
    )
    for bag in report["bags"]:
        _print_bag_summary(bag)
    typer.echo(f"The report is {out / HTML_FILE}")
    if not report["passed"]:
        raise typer.Exit(
            EXIT_BAG_FAILED if any("error" in bag for bag in report["bags"]) else EXIT_LIMIT_VIOLATED
        )


def _resolve_label_sources(bags: list[Path], patterns: list[str]) -> list[Path | str]:
    """Expand the --labels `patterns` to a file path or a topic name for each bag."""
    if len(patterns) not in (1, len(bags)):
        raise InputError(
            f"There are {len(patterns)} --labels for {len(bags)} bags. Give one, or one for each."
        )
    sources: list[Path | str] = []
    for bag, pattern in zip(bags, patterns * (len(bags) // len(patterns)), strict=True):
        name = bag.resolve().name if bag.is_dir() else bag.stem
        text = pattern.replace("{bag}", str(bag)).replace("{name}", name)
        path = Path(text).expanduser()
        is_file = path.suffix.lower() in TABLE_SUFFIXES or (path.exists() and not path.is_dir())
        sources.append(path if is_file else text)
    return sources


def _check_measurable(
    limits: list[MetricLimit], sources: list[Path | str], lidar: str, agreement: bool
) -> None:
    has_occupancy = lidar or all(source and isinstance(source, str) for source in sources)
    for limit in limits:
        required_option = METRICS[limit.metric].required_option
        if not {"": True, LABELS_OPTION: all(sources), AGREEMENT_OPTION: agreement}.get(
            required_option, has_occupancy
        ):
            raise InputError(f"--{limit.bound} {limit.metric} cannot be checked without {required_option}.")


def _parse_class_mapping(arguments: list[str]) -> dict[str, str]:
    pairs = [text.rpartition("=") for text in arguments]
    for (label, _, target), text in zip(pairs, arguments, strict=True):
        if not (label and target):
            raise InputError(f"--rename {text} lacks a name. Write it as --rename van=car.")
    return {label: target for label, _, target in pairs}


def _make_path_absolute(name_or_path: str) -> str:
    path = Path(name_or_path).expanduser()
    return str(path.absolute()) if name_or_path and path.exists() else name_or_path


def _print_bag_summary(bag_report: dict[str, Any]) -> None:
    if "error" in bag_report:
        typer.echo(f"Error: {bag_report['bag']} was not scored. {bag_report['error']}", err=True)
        return
    typer.echo(f"{bag_report['bag']}: {bag_report['frame_sets']} frame sets on {bag_report['device']}")
    for name, value in bag_report["figures"].items():
        typer.echo(f"  {name:<18} {format_metric(name, value)}")
    for warning in bag_report["warnings"]:
        typer.echo(f"Warning: {warning}", err=True)
    for check in bag_report["checks"]:
        if not check["passed"]:
            typer.echo(f"Failed: {bag_report['bag']}: {format_limit_check(check)}", err=True)
