"""Captures several networks, and the operations between them, as one CUDA graph per frame."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from delta_perception.cuda import capture_graph, synchronize_stream
from delta_perception.engine.network import DeltaNetwork


class Joint[Result]:
    """Runs `work` as one CUDA graph, or calls it directly if a network cannot be captured.

    `work` must call each of `networks` once and otherwise launch only fixed-shape GPU operations. It may read
    `changed_outputs()` and `last_frame.dense` after the call. Its result is valid until the next frame.
    One graph is captured for each combination of dense and sparse modes, on its first occurrence.
    """

    def __init__(self, networks: Sequence[DeltaNetwork], work: Callable[[], Result]) -> None:
        self._networks, self._work = networks, work
        self._graphs: dict[tuple[bool, ...], tuple[torch.cuda.CUDAGraph, Result]] = {}

    def __call__(self) -> Result:
        if not self._is_capturable():
            return self._work()
        dense_modes = tuple(network.next_frame_is_dense for network in self._networks)
        if dense_modes not in self._graphs:
            return self._capture_first_frame(dense_modes)
        graph, result = self._graphs[dense_modes]
        graph.replay()
        synchronize_stream(self._networks[0].device)
        is_valid = list(map(DeltaNetwork.finish_replayed_frame, self._networks, dense_modes))
        return result if all(is_valid) else self._work()

    def _is_capturable(self) -> bool:
        return bool(self._networks) and all(network.is_capturable for network in self._networks)

    def _capture_first_frame(self, dense_modes: tuple[bool, ...]) -> Result:
        result = self._work()
        if self._is_capturable():
            # Each network's `last_frame` still describes this frame, and selects the mode that is captured.
            with ExitStack() as stack:
                for network in self._networks:
                    stack.enter_context(network.enable_capture())
                self._graphs[dense_modes] = capture_graph(self._work, self._networks[0].device)
        return result
