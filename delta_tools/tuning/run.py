"""Tunes a model on the first clip of a bag that contains moving objects, and saves it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import torch

from delta_perception.cache import write_file_atomically
from delta_perception.cameras import load_rig
from delta_perception.cuda import select_device
from delta_perception.engine.tuning import MIN_FRAME_COUNT, VALIDATION_SCALES
from delta_perception.errors import InputError
from delta_perception.models.model_file import check_model_writable, check_path_writable
from delta_perception.models.recorded_rig import RecordedRig
from delta_perception.settings import BackboneSettings
from delta_tools.bags import Bag
from delta_tools.bags.cameras import find_cameras
from delta_tools.bags.frames import FrameSetReader
from delta_tools.progress import create_progress_bar
from delta_tools.tuning.adapter import ModelThresholds, TuningAdapter, TuningMetrics, compute_held_out_start
from delta_tools.tuning.clips import Clip
from delta_tools.tuning.registry import prepare_tuning
from delta_tools.tuning.report import TuningReport

DEFAULT_FRAME_COUNTS = {"cuda": 150, "cpu": 30}
MAX_BUDGET = 0.25


def get_plot_path(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.stem}_tuning.png")


@torch.no_grad()
def tune_bag(
    bag_path: Path,
    output_path: Path,
    settings: BackboneSettings,
    budget: float,
    *,
    cameras: Sequence[str] = (),
    max_frames: int | None = None,
    overwrite: bool = False,
) -> TuningReport:
    """Tune on the bag at `bag_path`. Write the model file `output_path`, and the plot next to it."""
    _check_options(settings, budget, max_frames)
    check_model_writable(output_path, overwrite=overwrite)
    check_path_writable(get_plot_path(output_path), overwrite=overwrite)
    device = select_device(settings.device)
    with Bag(bag_path) as bag:
        rig = find_cameras(bag, load_rig(settings.rig) if settings.rig else None, selected=cameras)
        reader = FrameSetReader(bag, rig, settings)
        initial_cameras = reader.read_initial_cameras()
        if reader.expected_count < MIN_FRAME_COUNT:
            raise InputError(
                f"Tuning needs at least {MIN_FRAME_COUNT} frame sets, and {bag_path} has "
                f"{reader.expected_count}. Give a longer recording."
            )
        file, clips, adapter, records_rig = prepare_tuning(settings, initial_cameras, device)
        length = min(
            max_frames or DEFAULT_FRAME_COUNTS[device.type], clips.compute_max_length(adapter.bytes_per_frame)
        )
        if length < MIN_FRAME_COUNT:
            raise InputError(
                f"Only {length} frame sets fit in memory, and tuning needs at least {MIN_FRAME_COUNT}. Tune "
                "on fewer cameras (--camera)."
            )
        with closing(reader.read()) as frame_sets:
            thresholds, report = tune_model_on_clips(
                adapter, clips.iterate_clips(frame_sets, length), budget, str(bag_path)
            )
        report = replace(report, warnings=bag.warnings + reader.get_warnings())

    if records_rig:
        file = replace(file, rig=None if clips.cameras_changed else RecordedRig(tuple(initial_cameras)))
    notes = {**file.notes, "tuning": {"budget": budget, "held_out": asdict(report.by_scale[1.0])}}
    plot = report.render_plot()
    replace(file, thresholds=thresholds, notes=notes).write(output_path, overwrite=overwrite)
    write_file_atomically(get_plot_path(output_path), plot)
    return report


def tune_model_on_clips(
    adapter: TuningAdapter, clips: Iterator[Clip], budget: float, source: str
) -> tuple[ModelThresholds, TuningReport]:
    """Tune on the first informative clip. `source` names the recording in the error if there is none."""
    first_frame = 0
    with create_progress_bar(100, "percent of the search") as bar:
        for clip in clips:
            frame_count = len(clip[0])
            if frame_count >= MIN_FRAME_COUNT and (
                thresholds := adapter.search_thresholds(
                    clip, budget, lambda done: bar.update(int(100 * done) - bar.n)
                )
            ):
                return _validate_thresholds(adapter, clip, thresholds, budget, first_frame)
            bar.write(
                f"Frame sets {first_frame} to {first_frame + frame_count - 1} have too few moving objects.",
                bar.fp,
            )
            first_frame += frame_count
    raise InputError(
        f"The model detects too few moving objects in every clip of {source}, so any threshold would pass. "
        "Record people or vehicles that move in view, and check with replay that they are detected. For slow "
        "motion or few objects, raise --max-frames."
    )


def _validate_thresholds(
    adapter: TuningAdapter, clip: Clip, thresholds: ModelThresholds, budget: float, first_frame: int
) -> tuple[ModelThresholds, TuningReport]:
    """Scale `thresholds` down until the networks, each tuned separately, together meet `budget`.

    The model's existing thresholds are returned instead if they meet `budget` with no more work.
    """
    held_out_start = compute_held_out_start(len(clip[0]))
    training_clip, held_out = (
        [frames[:held_out_start] for frames in clip],
        [frames[held_out_start:] for frames in clip],
    )
    dense = adapter.run_clip(held_out, None)

    def measure_thresholds(thresholds: ModelThresholds, scale: float = 1.0) -> TuningMetrics:
        return adapter.compute_metrics(
            dense, adapter.run_clip(held_out, _scale_thresholds(thresholds, scale))
        )

    for scale in (factor for factor in reversed(VALIDATION_SCALES) if factor <= 1):
        if (tuned := measure_thresholds(thresholds, scale)).error <= budget:
            break
    baseline = measure_thresholds(adapter.thresholds)
    is_unchanged = (
        baseline.error <= budget
        and baseline.work_share <= tuned.work_share
        and adapter.compute_error(
            *(adapter.run_clip(training_clip, variant).results for variant in (None, adapter.thresholds))
        )
        <= budget
    )
    thresholds = adapter.thresholds if is_unchanged else _scale_thresholds(thresholds, scale)
    return thresholds, TuningReport(
        device=str(clip[0].device),
        budget=budget,
        first_frame=first_frame,
        tuned_frame_count=held_out_start,
        held_out_frame_count=len(held_out[0]),
        confident_summary=f"{adapter.count_confident(dense.results)} {adapter.count_label}",
        dense=adapter.compute_metrics(dense, dense),
        baseline=baseline,
        is_unchanged=is_unchanged,
        by_scale={scale: measure_thresholds(thresholds, scale) for scale in VALIDATION_SCALES},
        warnings=[],
    )


def _scale_thresholds(thresholds: ModelThresholds, scale: float) -> ModelThresholds:
    return {key: network_thresholds.apply_scale(scale) for key, network_thresholds in thresholds.items()}


def _check_options(settings: BackboneSettings, budget: float, max_frames: int | None) -> None:
    if settings.dense or settings.threshold_scale != 1:
        raise InputError("--dense and --threshold-scale are for running a model. Omit them when tuning.")
    if not 0 < budget <= MAX_BUDGET:
        raise InputError(
            f"--budget is {budget}. Give a fraction above 0 and up to {MAX_BUDGET}, such as 0.01."
        )
    if max_frames is not None and max_frames < MIN_FRAME_COUNT:
        raise InputError(
            f"Tuning needs at least {MIN_FRAME_COUNT} frame sets, and --max-frames is {max_frames}. Raise "
            "--max-frames."
        )
