"""Converts standard networks unmodified, and times each with a moving blob that covers 10% of the image."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmark.backbone.baseline import DenseBaseline, NormalizedNetwork
from benchmark.backbone.networks import NETWORKS, calibrate_untrained_norms
from benchmark.backbone.timing import print_header, print_row, time_dense_and_sparse
from benchmark.backbone.video import create_video_parser
from benchmark.backbone.workloads import make_moving_blob_clip
from delta_perception import DeltaNetwork, convert
from delta_perception.cuda import select_device
from delta_perception.engine.tuning import THRESHOLD_LEVELS, compute_relative_error

MAX_RELATIVE_ERROR = 0.05
HEADER = (
    "network",
    "untrained",
    "dense steps",
    "error at 0",
    "threshold",
    "error",
    "work",
    "dense",
    "sparse",
    "speed-up",
)


def build_network(name: str, weights: Path | None, frames: Tensor) -> nn.Module:
    torch.manual_seed(0)
    module = NormalizedNetwork(NETWORKS[name][1](weights)).to(frames.device).requires_grad_(False)
    calibrate_untrained_norms(module, frames)
    return module


def measure_error_and_work(
    network: DeltaNetwork, clip: Tensor, expected: list[object]
) -> tuple[float, float]:
    network.reset()
    results, reports = zip(*((network(frames), network.last_frame) for frames in clip), strict=True)
    error = compute_relative_error(expected[1:], list(results[1:]))
    return error, float(np.mean([report.work_share for report in reports[1:]]))


def benchmark_network(
    name: str, module: nn.Module, network: DeltaNetwork, baseline: DenseBaseline, clip: Tensor
) -> None:
    expected = [module(frames) for frames in clip]
    error_at_zero, _ = measure_error_and_work(network, clip, expected)
    network.thresholds = network.compute_relative_thresholds(1.0)
    for network.threshold_scale in reversed(THRESHOLD_LEVELS):
        error, work_share = measure_error_and_work(network, clip, expected)
        if error <= MAX_RELATIVE_ERROR:
            break
    dense_ms, sparse_ms = (times.mean() for times in time_dense_and_sparse(baseline, network, clip))
    print_row(
        name,
        NETWORKS[name][0],
        len(network.plan.steps) - len(network.plan.layers),
        f"{error_at_zero:.2%}",
        network.threshold_scale,
        f"{error:.1%}",
        f"{work_share:.0%}",
        *(f"{value:.2f}" for value in (dense_ms, sparse_ms, dense_ms / sparse_ms)),
    )


def main() -> None:
    parser = create_video_parser(__doc__)
    parser.add_argument("--weights", type=Path, help="a directory of NAME.safetensors, instead of the hub")
    parser.add_argument("--networks", nargs="+", choices=list(NETWORKS), default=list(NETWORKS))
    options = parser.parse_args()
    clip = make_moving_blob_clip(options.data, 0.1).to(select_device("cuda"))
    print_header(*HEADER)
    for name in options.networks:
        module = build_network(name, options.weights, clip[0])
        benchmark_network(name, module, convert(module, clip[0]), DenseBaseline(module, clip[0]), clip)


if __name__ == "__main__":
    main()
