"""Times the default model's backbone on real video against the dense baseline, and compares detections."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmark.backbone.baseline import DenseBaseline
from benchmark.backbone.timing import print_header, print_row, time_dense_and_sparse
from benchmark.backbone.workloads import HELD_OUT, WORKLOADS
from delta_perception import Thresholds, convert
from delta_perception.cuda import select_device
from delta_perception.models.detection2d import detr
from delta_perception.models.detection2d.agreement import ScoredBoxes, match_confident_detections


def load_default_thresholds() -> Thresholds:
    return Thresholds.from_json(Path(detr.__file__).with_name("detr_thresholds.json").read_bytes())


def create_video_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    data_directory = os.environ.get("DELTA_PERCEPTION_DATA")
    parser.add_argument(
        "--data",
        type=Path,
        default=data_directory,
        required=not data_directory,
        help="the recordings directory",
    )
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="a directory or a hub model name")
    return parser


@torch.no_grad()
def find_people(model: detr.Detr, backbone: Callable[[Tensor], Tensor], clip: Tensor) -> ScoredBoxes:
    person_class_id, detections = model.labels.index("person"), []
    for frames in clip:
        features = backbone(frames)
        scores, boxes = model.transformer(
            features, model.transformer.build_positional_weights(*features.shape[2:])
        )
        detections.append(ScoredBoxes(scores[..., person_class_id, None], boxes))
    return ScoredBoxes.concatenate_batches(detections[1:])


def format_agreement(reference: ScoredBoxes, other: ScoredBoxes) -> str:
    """Format the fraction of the high-confidence detections in `reference` that have a match in `other`."""
    is_matched = match_confident_detections(reference, other)
    return f"{is_matched.double().mean():.1%} of {len(is_matched)}" if len(is_matched) else "no people"


def benchmark_workload(name: str, model: detr.Detr, clip: Tensor) -> None:
    baseline = DenseBaseline(model.backbone, clip[0])
    network = convert(model.backbone, clip[0], load_default_thresholds())
    work_shares = []

    def run_sparse_backbone(frames: Tensor) -> Tensor:
        features = network(frames, copy=False)
        work_shares.append(network.last_frame.work_share)
        return features

    dense_people, sparse_people = (find_people(model, run, clip) for run in (baseline, run_sparse_backbone))
    dense_ms, sparse_ms = time_dense_and_sparse(baseline, network, clip)
    print_row(
        name,
        "x".join(map(str, clip.shape[2:4])),
        f"{dense_ms.mean():.2f}",
        f"{sparse_ms.mean():.2f}",
        f"{np.percentile(sparse_ms, 99):.2f}",
        f"{dense_ms.mean() / sparse_ms.mean():.2f}",
        f"{np.mean(work_shares[1:]):.0%}",
        format_agreement(dense_people, sparse_people),
        format_agreement(sparse_people, dense_people),
    )


def main() -> None:
    parser = create_video_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    options = parser.parse_args()
    device = select_device("cuda")
    model = detr.load_detr(options.model, device)
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}; milliseconds per frame set")
    print_header(
        "workload",
        "size",
        "dense",
        "sparse",
        "sparse, p99",
        "speed-up",
        "work",
        "dense matched",
        "sparse matched",
    )
    for name in options.workloads:
        benchmark_workload(name, model, WORKLOADS[name](options.data, HELD_OUT).to(device))


if __name__ == "__main__":
    main()
