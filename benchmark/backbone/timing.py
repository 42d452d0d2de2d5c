"""Measures the wall-clock time per frame, from the call until the result is ready."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from delta_perception import DeltaNetwork

ROUNDS = 5


def time_frames(run: Callable[[Tensor], object], clip: Tensor) -> np.ndarray:
    """Return the milliseconds that `run` takes per frame, excluding the first, which initialises state."""
    synchronize = torch.cuda.current_stream().synchronize if clip.is_cuda else lambda: None
    times_s = []
    for frames in clip.unbind():
        start = time.perf_counter()
        run(frames)
        synchronize()
        times_s.append(time.perf_counter() - start)
    return 1000 * np.array(times_s[1:])


def time_dense_and_sparse(
    baseline: Callable[[Tensor], object], network: DeltaNetwork, clip: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ms per frame of `baseline` and `network`, in alternating rounds after a warm-up."""
    dense_ms, sparse_ms = [], []
    for _ in range(1 + ROUNDS):
        dense_ms.append(time_frames(baseline, clip))
        network.reset()
        sparse_ms.append(time_frames(lambda frames: network(frames, copy=False), clip))
    return np.concatenate(dense_ms[1:]), np.concatenate(sparse_ms[1:])


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
