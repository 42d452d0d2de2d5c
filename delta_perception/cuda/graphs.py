"""CUDA graph capture."""

import gc
import threading
from collections.abc import Callable

import torch

# Beginning a capture synchronizes the device, which would invalidate a capture in progress.
_capture_lock = threading.Lock()


def create_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a stream from torch's high-priority pool, so that no other thread is using it."""
    return torch.cuda.Stream(device, priority=-1)


def capture_graph[Result](
    function: Callable[[], Result], device: torch.device
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Capture the GPU work of `function` without executing it. Other threads may keep using the GPU."""
    graph = torch.cuda.CUDAGraph()
    with _capture_lock, torch.cuda.device(device):
        gc_was_enabled = gc.isenabled()
        gc.disable()  # freeing another graph would invalidate the capture
        try:
            with torch.cuda.graph(
                graph, stream=create_capture_stream(device), capture_error_mode="thread_local"
            ):
                result = function()
        finally:
            if gc_was_enabled:
                gc.enable()
    return graph, result


class GraphedFunction[Result]:
    """Replays `function` as a CUDA graph on a GPU, and calls it directly on a CPU.

    `function` must read tensors at fixed addresses. On a GPU each call overwrites the previous result.
    """

    def __init__(self, function: Callable[[], Result], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._graph = None
        if device.type == "cuda":
            function()  # library initialization cannot be captured
            self._graph, self._result = capture_graph(function, device)

    def __call__(self) -> Result:
        if self._graph is None:
            return self._function()
        with torch.cuda.device(self._device):
            self._graph.replay()
        return self._result
