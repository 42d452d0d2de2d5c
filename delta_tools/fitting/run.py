"""Produces a trained, tuned and validated model file from bags."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import islice, product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.decoders.lift_splat.views import build_model_grid
from bev_fusion.grid import FREE, OCCUPIED
from delta_perception.cameras import Camera
from delta_perception.cuda import select_device
from delta_perception.engine.tuning import MIN_FRAME_COUNT
from delta_perception.errors import InputError
from delta_perception.models.lift_splat.config import ModelConfig
from delta_perception.models.lift_splat.encoder import LiftSplatModel
from delta_perception.models.model_file import ENCODER_KEY, LIFT_SPLAT, ModelFile, check_model_writable
from delta_perception.models.recorded_rig import RecordedRig
from delta_perception.settings import BackboneSettings
from delta_tools.fitting.model_config import build_model_config, configure_outputs, load_backbone_weights
from delta_tools.fitting.recordings import Recordings
from delta_tools.fitting.report import FitReport, score_outputs
from delta_tools.fitting.request import FitRequest
from delta_tools.fitting.samples import TrainingSamples
from delta_tools.fitting.teacher import collect_samples, validate_frame_set_count
from delta_tools.fitting.training import train_model
from delta_tools.progress import create_progress_bar
from delta_tools.tuning.adapter import ModelThresholds
from delta_tools.tuning.distilled import DistilledTuningAdapter

MIN_CLASS_OBSERVATIONS, MIN_HELD_OUT_OBJECTS = 30, 5  # per training class; over all classes
MIN_LABELLED_CELLS = 200  # of obstacles or floor, over all training samples
TUNING_BUDGETS = (0.06, 0.03, 0.012)
MAX_TUNING_ATTEMPTS = 3
TUNING_FRAMES = {"cuda": 45, "cpu": 15}


def fit_bags(request: FitRequest, log_message: Callable[[str], object] = print) -> FitReport:
    """Fit a model and write it to `request.output_path`, even if it fails the report's checks.

    `log_message` receives a description of the cameras and the grid before labelling starts.
    """
    check_model_writable(request.output_path, overwrite=request.overwrite)
    device = select_device(request.backbone.device)
    with ExitStack() as exit_stack:
        recordings = Recordings(request, exit_stack)
        validate_frame_set_count(recordings.frame_set_count)
        cameras = recordings.cameras
        config = build_model_config(
            cameras, request.backbone, recordings.area, request.fusion.cell_size_m, recordings.has_ranges
        )
        backbone_weights = load_backbone_weights(request.backbone_weights)
        log_message(_format_fit_plan(recordings, config, device))
        training_samples, held_out_samples = collect_samples(recordings, request, config, device)
        warnings = recordings.get_warnings()
    model_file, report = fit_samples(
        training_samples, held_out_samples, cameras, config, backbone_weights, request.steps
    )
    notes = {
        "teacher": Path(request.backbone.model).name,
        "labels": "model-labelled",
        "trunk": Path(request.backbone_weights).name,
        "steps": request.steps,
        "faults": report.failed_checks,
        "held_out": asdict(report),
    }
    replace(model_file, notes={"fit": notes}).write(request.output_path, overwrite=request.overwrite)
    return replace(report, warnings=warnings + report.warnings)


def _format_fit_plan(recordings: Recordings, config: ModelConfig, device: torch.device) -> str:
    grid, (height, width) = build_model_grid(config), config.input_size
    return (
        f"Cameras: {', '.join(camera.name for camera in recordings.cameras)}, "
        f"as images of {width}x{height}.\n"
        f"Depth or lidar: {', '.join(recordings.range_topics) or 'none, so it learns objects only'}.\n"
        f"Grid: x from {grid.x_min:g} to {grid.x_max:g} m and y from {grid.y_min:g} to {grid.y_max:g} m, in "
        f"cells of {grid.cell_size:g} m.\nLabelling, training and tuning follow, on {device}."
    )


def fit_samples(
    training_samples: TrainingSamples,
    held_out_samples: TrainingSamples,
    cameras: Sequence[Camera],
    config: ModelConfig,
    backbone_weights: Mapping[str, Tensor],
    steps: int,
) -> tuple[ModelFile, FitReport]:
    """Train on `training_samples`, then tune thresholds and score the model on `held_out_samples`."""
    config, warnings = _select_trainable_outputs(config, training_samples, held_out_samples)
    model_file = ModelFile(
        LIFT_SPLAT,
        asdict(config),
        train_model(training_samples, config, backbone_weights, steps),
        rig=RecordedRig(tuple(cameras)),
    )
    with torch.no_grad():
        adapter = DistilledTuningAdapter(
            model_file,
            LiftSplatModel(model_file, BackboneSettings(), training_samples.device),
            training_samples.rectifiers,
        )
        clip = held_out_samples.images[: len(held_out_samples)]
        thresholds = _tune_thresholds(adapter, clip)
        if not thresholds:
            warnings.append(
                "The model finds too little that moves at the recording's end to tune thresholds on, so it "
                "skips only what is exactly equal. Unless it is poor, run `delta-perception tune` on a "
                "recording with more movement."
            )
        adapter.apply_thresholds(thresholds or {})
        work_shares: list[float] = []
        objects, occupancy = score_outputs(_run_clip(adapter, clip, work_shares), held_out_samples, config)
    has_floor_labels = config.head_settings["free_space"]
    work_share = float(np.mean(work_shares[1:]))
    report = FitReport(
        len(training_samples),
        len(held_out_samples),
        objects,
        occupancy,
        has_floor_labels,
        work_share,
        warnings,
    )
    config = replace(config, head_settings={**config.head_settings, "free_space": report.has_free_space})
    return replace(model_file, settings=asdict(config), thresholds=thresholds or {}), report


def _tune_thresholds(adapter: DistilledTuningAdapter, images: Tensor) -> ModelThresholds | None:
    """Return thresholds tuned on the first informative clip of `images`, or None if there is none.

    Clips with less motion need a smaller error budget, so TUNING_BUDGETS are tried in descending order.
    """
    clips = [clip for clip in images.split(TUNING_FRAMES[images.device.type]) if len(clip) >= MIN_FRAME_COUNT]
    with create_progress_bar(100, "percent of the tuning") as progress:
        searches = (
            adapter.search_thresholds(
                [clip], budget, lambda fraction: progress.update(int(100 * fraction) - progress.n)
            )
            for budget, clip in product(TUNING_BUDGETS, clips)
        )
        thresholds = None
        # One borderline object in a search's few validation frames can reject every threshold.
        for thresholds in islice(filter(None, searches), MAX_TUNING_ATTEMPTS):
            if thresholds[ENCODER_KEY].input:
                break
    return thresholds


def _run_clip(
    adapter: DistilledTuningAdapter, clip: Tensor, work_shares: list[float]
) -> Iterator[HeadOutput]:
    """Yield the head output of each frame set in `clip`, and append its work share to `work_shares`."""
    for images in clip:
        yield adapter.compute_head_output(images)
        work_shares.append(adapter.networks[0][1].last_frame.work_share)


def _select_trainable_outputs(
    config: ModelConfig, training_samples: TrainingSamples, held_out_samples: TrainingSamples
) -> tuple[ModelConfig, list[str]]:
    """Return `config` with the outputs that have enough training labels, and warnings about the others."""
    training_counts, held_out_counts = (
        training_samples.count_classes(config),
        held_out_samples.count_classes(config),
    )
    classes = [name for name, count in training_counts.most_common() if count >= MIN_CLASS_OBSERVATIONS]
    has_obstacles = training_samples.count_cells(OCCUPIED) >= MIN_LABELLED_CELLS
    if not classes and not has_obstacles:
        raise InputError(
            f"There is nothing to learn: in {len(training_samples)} frame sets the teacher detects "
            f"{training_counts.total()} objects on the grid, and a class needs {MIN_CLASS_OBSERVATIONS}. "
            "Record people or vehicles that move through the cameras' view, and check with replay that they "
            "are detected. Or record obstacles with a depth camera or a lidar."
        )
    has_held_out_objects = sum(held_out_counts[name] for name in classes) >= MIN_HELD_OUT_OBJECTS
    if not held_out_samples.count_cells(OCCUPIED) if has_obstacles else not has_held_out_objects:
        raise InputError(
            "The end of the recording, which is held out, has no labels to validate a model on. Record "
            "with objects or obstacles in view until the end, or give such a bag last."
        )
    warnings = []
    if rare_classes := [
        f"{name} ({count})" for name, count in training_counts.items() if name not in classes
    ]:
        warnings.append(f"The model will not find what was seen too seldom: {', '.join(rare_classes)}.")
    if unvalidated_classes := [name for name in classes if not held_out_counts[name]]:
        warnings.append(
            f"The recording's end has no {', '.join(unvalidated_classes)}, so that is not checked."
        )
    if len(training_samples.cell_states) and not has_obstacles:
        warnings.append("The depth or lidar shows too few obstacles on the grid to learn any, or free space.")
    has_floor_labels = has_obstacles and training_samples.count_cells(FREE) >= MIN_LABELLED_CELLS
    return configure_outputs(config, classes, obstacles=has_obstacles, free_space=has_floor_labels), warnings
