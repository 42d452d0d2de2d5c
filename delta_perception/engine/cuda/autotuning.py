"""Times each convolution's candidate tiles on first use, and caches the fastest on disk."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from delta_perception.cache import get_cache_directory, write_file_atomically
from delta_perception.cuda import capture_graph, load_kernels, synchronize_stream
from delta_perception.engine.cuda.arguments import LayerArguments
from delta_perception.engine.cuda.convolution import TILE_CONFIGS, ConvolutionKernel, TileConfig
from delta_perception.engine.cuda.state import DeviceState
from delta_perception.engine.layers import EngineLayer
from delta_perception.engine.runner import STORE_ALL

TYPICAL_MOTION_FRACTIONS = (0.04, 0.06, 0.09, 0.13)  # of the image area
OBJECT_SIDE_FRACTION = 0.12  # of the image's side
OBJECT_MARGIN_PIXELS = 2.5  # layer pixels recomputed around an object, so coarse layers recompute more
TIMING_REPEAT_COUNT = 5
MIN_AUTOTUNE_MULTIPLICATIONS = 1 << 24  # below this, the launch overhead dominates for every tile


def autotune_tiles(kernels: Mapping[EngineLayer, ConvolutionKernel], state: DeviceState) -> None:
    """Select the fastest sparse and dense tile of each kernel.

    `state` should hold a real frame. Parts of it are recomputed, with unchanged values.
    """
    large_kernels = {
        layer: kernel
        for layer, kernel in kernels.items()
        if layer.count_multiplications() * layer.shape.pixel_count > MIN_AUTOTUNE_MULTIPLICATIONS
    }
    cache_paths = {kernel: _get_cache_path(kernel, state.device) for kernel in large_kernels.values()}
    if not all(path.exists() for path in cache_paths.values()):
        load_kernels(
            [kernel.get_tile_source(tile) for kernel in cache_paths for tile in kernel.candidate_tiles],
            state.device,
        )
        sparse_times = sum(
            times / times.min(axis=0)
            for times in (
                _measure_tile_times(large_kernels, state, fraction) for fraction in TYPICAL_MOTION_FRACTIONS
            )
        )
        times_by_path = defaultdict(list)
        for path, times in zip(
            cache_paths.values(),
            np.stack([sparse_times, _measure_tile_times(large_kernels, state, None)]).T,
            strict=True,
        ):
            times_by_path[path].append(times)
        for path, layer_times in times_by_path.items():
            write_file_atomically(
                path,
                json.dumps([TILE_CONFIGS[index] for index in np.argmin(sum(layer_times), axis=0)]).encode(),
            )
    for kernel, path in cache_paths.items():
        kernel.tiles[False], kernel.tiles[True] = (
            TileConfig(*tile) for tile in json.loads(path.read_bytes())
        )
    load_kernels(
        [kernel.get_tile_source(tile) for kernel in cache_paths for tile in kernel.tiles.values()],
        state.device,
    )


def _get_cache_path(kernel: ConvolutionKernel, device: torch.device) -> Path:
    key = repr((torch.cuda.get_device_name(device), kernel.signature, kernel.candidate_tiles))
    return get_cache_directory("tiles") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _estimate_pixel_count(layer: EngineLayer, motion_fraction: float) -> int:
    object_side = OBJECT_SIDE_FRACTION * math.sqrt(layer.shape.height * layer.shape.width)
    return math.ceil(
        layer.shape.pixel_count * min(1, motion_fraction * (1 + OBJECT_MARGIN_PIXELS / object_side) ** 2)
    )


def _measure_tile_times(
    kernels: Mapping[EngineLayer, ConvolutionKernel], state: DeviceState, motion_fraction: float | None
) -> NDArray[np.float64]:
    """Return milliseconds `[tile, layer]`, for a dense frame if `motion_fraction` is None.

    The layers run in plan order, so the L2 cache holds what it would in a real frame.
    """
    arguments = [state.build_dense_arguments(layer) for layer in kernels]
    if motion_fraction is not None:
        pixel_list = torch.arange(
            max(layer_arguments.pixel_count for layer_arguments in arguments),
            dtype=torch.int32,
            device=state.device,
        )
        counts = pixel_list.new_tensor([_estimate_pixel_count(layer, motion_fraction) for layer in kernels])
        thresholds = torch.full_like(state.threshold_table[0], STORE_ALL)
        arguments = [
            layer_arguments.replace_fields(
                pixel_list=pixel_list.data_ptr(),
                pixel_list_length=count.data_ptr(),
                thresholds=thresholds.data_ptr(),
            )
            for layer_arguments, count in zip(arguments, counts, strict=True)
        ]
    times = np.full((len(TILE_CONFIGS), len(kernels)), np.inf)
    for row, tile in zip(times, TILE_CONFIGS, strict=True):
        is_candidate = [tile in kernel.candidate_tiles for kernel in kernels.values()]
        if any(is_candidate):
            row[is_candidate] = _measure_launch_times(
                list(zip(kernels.values(), arguments, strict=True)), tile, state.device
            )[is_candidate]
    return times


def _measure_launch_times(
    launches: list[tuple[ConvolutionKernel, LayerArguments]], tile: TileConfig, device: torch.device
) -> NDArray[np.float64]:
    create_event = partial(torch.cuda.Event, enable_timing=True, external=True)
    events = [create_event() for _ in range(len(launches) + 1)]

    def launch_kernels() -> None:
        events[0].record()
        for (kernel, arguments), event in zip(launches, events[1:], strict=True):
            kernel.launch(arguments, overlap=False, tile=tile if tile in kernel.candidate_tiles else None)
            event.record()

    graph, _ = capture_graph(launch_kernels, device)
    times = []
    for _ in range(TIMING_REPEAT_COUNT):
        graph.replay()
        synchronize_stream(device)
        times.append([start.elapsed_time(end) for start, end in pairwise(events)])
    return np.median(times, axis=0)
