"""Times the default model's backbone as a function of the fraction of changed pixels."""

from pathlib import Path

import numpy as np

from benchmark.backbone.baseline import DenseBaseline
from benchmark.backbone.timing import print_header, print_row, time_dense_and_sparse
from benchmark.backbone.video import create_video_parser, load_default_thresholds
from benchmark.backbone.workloads import make_moving_blob_clip
from delta_perception import convert
from delta_perception.cuda import select_device
from delta_perception.models.detection2d.detr import load_detr

CHANGED_FRACTIONS = (0, 0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1)


def run_benchmark(model: str, data_directory: Path) -> None:
    device = select_device("cuda")
    backbone, example = (
        load_detr(model, device).backbone,
        make_moving_blob_clip(data_directory, 0, frame_count=1)[0].to(device),
    )
    baseline, network = (
        DenseBaseline(backbone, example),
        convert(backbone, example, load_default_thresholds()),
    )
    print_header("changed", "dense", "sparse", "speed-up", "frames run densely")
    for changed_fraction in CHANGED_FRACTIONS:
        clip = make_moving_blob_clip(data_directory, changed_fraction).to(device)
        dense_ms, sparse_ms = (times.mean() for times in time_dense_and_sparse(baseline, network, clip))
        network.reset()
        dense_flags = [(network(frames, copy=False), network.last_frame.dense)[1] for frames in clip]
        metrics = (f"{value:.2f}" for value in (dense_ms, sparse_ms, dense_ms / sparse_ms))
        print_row(f"{changed_fraction:.0%}", *metrics, f"{np.mean(dense_flags[1:]):.0%}")


if __name__ == "__main__":
    options = create_video_parser(__doc__).parse_args()
    run_benchmark(options.model, options.data)
