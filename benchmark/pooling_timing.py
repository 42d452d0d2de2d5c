"""Time and memory measurements for the pooling benchmark. Times are medians, in microseconds."""

import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median

import torch

Call = Callable[[], object]

REPLAY_COUNT = 9


def time_graph_replay(call: Call, calls_per_graph: int = 40) -> float:
    """Return the GPU time per call, over `calls_per_graph` consecutive calls in a CUDA graph."""
    for _ in range(2):
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for _ in range(calls_per_graph):
                call()
        finally:
            graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAY_COUNT + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = median(start.elapsed_time(end) for start, end in pairwise(events))
    return 1000 * milliseconds / calls_per_graph


def time_cold_cache_call(call: Call) -> float:
    """Return the time that `call` adds to a graph that reads four times the L2 size before each call."""
    eviction_buffer = torch.rand(torch.cuda.get_device_properties().L2_cache_size, device="cuda")
    return time_graph_replay(lambda: (eviction_buffer.sum(), call()), 20) - time_graph_replay(
        eviction_buffer.sum, 20
    )


def time_wall_clock(call: Call, call_count: int = 100, round_count: int = 5) -> float:
    """Return the wall-clock time per call, including Python overhead and device synchronisation."""

    def time_round() -> float:
        start = time.perf_counter()
        for _ in range(call_count):
            call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start) / call_count

    time_round()
    return median(time_round() for _ in range(round_count))


def measure_peak_bytes(call: Call) -> int:
    """Return the peak GPU memory that `call` allocates above the existing allocations."""
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - initial_bytes


def measure_retained_bytes(call: Call) -> int:
    """Return the GPU memory that the result of `call` retains."""
    initial_bytes = torch.cuda.memory_allocated()
    result = call()
    retained_bytes = torch.cuda.memory_allocated() - initial_bytes
    del result
    return retained_bytes
