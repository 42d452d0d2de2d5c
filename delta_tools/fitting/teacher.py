"""Runs the teacher model to label as many frame sets as a fixed memory budget holds."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import torch

from bev_fusion.decoders.lift_splat.views import build_model_grid
from bev_fusion.pipeline import PerceptionPipeline
from delta_perception.errors import InputError
from delta_perception.models.lift_splat.config import ModelConfig
from delta_tools.fitting.model_config import compute_covered_area
from delta_tools.fitting.recordings import RecordedFrameSet, Recordings
from delta_tools.fitting.request import FitRequest
from delta_tools.fitting.samples import TrainingSamples, compute_sample_bytes, create_rectifiers
from delta_tools.fitting.surfaces import SurfaceLabeller
from delta_tools.pipelining import map_items_in_threads
from delta_tools.progress import create_progress_bar

HELD_OUT_FRACTION = 0.15
MIN_TRAINING_SAMPLES, MIN_HELD_OUT_SAMPLES = 48, 12
MAX_TRAINING_SAMPLES = {"cuda": 600, "cpu": 200}  # on a CPU, limited by the teacher's run time
MAX_HELD_OUT_SAMPLES = {"cuda": 120, "cpu": 45}
MAX_BYTES = 2**31
LABELLING_THREADS = 4
SEQUENCE_LENGTH = 15  # consecutive frame sets, as threshold tuning requires


def select_frame_sets(count: int, sample_bytes: int, device: torch.device) -> tuple[set[int], set[int]]:
    """Split `count` frame sets into training indices and held-out indices.

    Training indices are evenly spaced. Held-out indices are consecutive sequences spread over the end.
    """
    capacity = MAX_BYTES // sample_bytes
    if capacity < MIN_TRAINING_SAMPLES + MIN_HELD_OUT_SAMPLES:
        raise InputError(
            f"Only {capacity} frame sets of this size fit in the {MAX_BYTES >> 30} GiB sample buffer, and "
            f"fitting needs at least {MIN_TRAINING_SAMPLES + MIN_HELD_OUT_SAMPLES}. Give a smaller "
            "--input-size, or fewer cameras (--camera)."
        )
    tail_count = max(round(count * HELD_OUT_FRACTION), MIN_HELD_OUT_SAMPLES)
    tail_start, max_held_out = count - tail_count, min(MAX_HELD_OUT_SAMPLES[device.type], capacity // 4)
    held_out = set(range(tail_start, count))
    if tail_count > max_held_out:
        sequence_starts = (
            np.linspace(tail_start, count - SEQUENCE_LENGTH, max_held_out // SEQUENCE_LENGTH)
            .astype(int)
            .tolist()
        )
        held_out = {
            sequence_start + offset for sequence_start in sequence_starts for offset in range(SEQUENCE_LENGTH)
        }
    training_count = min(tail_start, MAX_TRAINING_SAMPLES[device.type], capacity - len(held_out))
    return set(np.linspace(0, tail_start - 1, training_count).round().astype(int).tolist()), held_out


def validate_frame_set_count(count: int) -> None:
    if count < (min_count := MIN_TRAINING_SAMPLES + MIN_HELD_OUT_SAMPLES):
        raise InputError(
            f"The recording has {count} frame sets, and fitting needs at least {min_count}. Record a few "
            "minutes in which people or obstacles move through all of the cameras' view."
        )


def collect_samples(
    recordings: Recordings, request: FitRequest, config: ModelConfig, device: torch.device
) -> tuple[TrainingSamples, TrainingSamples]:
    """Label the selected frame sets, and return the training samples and the held-out samples."""
    cameras, has_ranges = recordings.cameras, recordings.has_ranges
    split_indices = select_frame_sets(
        recordings.frame_set_count, compute_sample_bytes(len(cameras), config, has_ranges), device
    )
    rectifiers = create_rectifiers(cameras, config, device)
    training_samples, held_out_samples = (
        TrainingSamples(rectifiers, config, len(indices), has_ranges) for indices in split_indices
    )
    samples_by_index = dict.fromkeys(split_indices[0], training_samples) | dict.fromkeys(
        split_indices[1], held_out_samples
    )
    grid = build_model_grid(config, cameras[0].ground_z)
    labeller = SurfaceLabeller(training_samples.cameras, grid, request.backbone)

    # The teacher's area extends beyond the model's grid, since objects outside it are still in the images.
    areas = np.array(
        [compute_covered_area(cameras, request.backbone), (grid.x_min, grid.x_max, grid.y_min, grid.y_max)]
    )
    area = np.where([True, False] * 2, areas.min(0), areas.max(0)).tolist()
    # Dense inference, since the selected frame sets are far apart in time.
    pipeline = PerceptionPipeline(
        replace(request.backbone, input_size=(), dense=True),
        replace(request.fusion, area=area, cell_size_m=0.0, dense=True),
        [camera.name for camera in cameras],
    )

    def compute_range_labels(
        item: tuple[RecordedFrameSet, np.ndarray | None],
    ) -> tuple[RecordedFrameSet, tuple[np.ndarray, np.ndarray] | None]:
        recorded, cloud = item
        return recorded, labeller(list(recorded.frame_set.frames.values()), cloud) if has_ranges else None

    camera_faults: dict[str, str] = {}
    with ExitStack() as exit_stack:
        recorded_sets = exit_stack.enter_context(closing(recordings.read_frame_sets()))
        selected_sets = (
            (recorded, recorded.load_cloud())
            for recorded in recorded_sets
            if recorded.frame_set_index in samples_by_index
        )
        progress = exit_stack.enter_context(create_progress_bar(len(samples_by_index), "frame sets labelled"))
        for (frame_set_index, frame_set, _), range_labels in exit_stack.enter_context(
            closing(
                map_items_in_threads(
                    compute_range_labels,
                    selected_sets,
                    thread_count=LABELLING_THREADS,
                    queue_size=LABELLING_THREADS,
                )
            )
        ):
            result = pipeline.process(frame_set).result
            camera_faults |= result.left_out
            if not result.left_out:
                samples_by_index[frame_set_index].add_sample(
                    list(frame_set.frames.values()), result.detections, range_labels
                )
            progress.update()
    if (
        len(training_samples) < MIN_TRAINING_SAMPLES * 3 // 4
        or len(held_out_samples) < MIN_HELD_OUT_SAMPLES * 3 // 4
    ):
        raise InputError(
            f"Only {len(training_samples)} training frame sets and {len(held_out_samples)} held-out frame "
            "sets have a usable image from every camera. Record for longer with all cameras running, or "
            f"exclude one with --camera. {' '.join(camera_faults.values())}".strip()
        )
    return training_samples, held_out_samples
