"""Times BEV pooling against its baselines, and prints the pooling tables of docs/benchmarks.md.

    python -m benchmark.pooling --data DATA [--device cpu] [--tables forward training]

DATA holds a calibration.json under each of nuscenes, terrace and plaza.
"""

import argparse
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor

from benchmark import pooling_baselines as baselines
from benchmark.pooling_maps import FRUSTUMS, build_default_model_map, make_blob_mask, make_random_layer
from benchmark.pooling_timing import (
    measure_peak_bytes,
    measure_retained_bytes,
    time_cold_cache_call,
    time_graph_replay,
    time_wall_clock,
)
from bev_fusion.pooling import IncrementalPool, ScatterMap, bev_pool, map_from_rays, pool, pool_pixels
from delta_perception.cuda import select_device

CHANNELS = 80
BLOB_SEEDS = range(5)
SCENES = ("terrace", "plaza", "nuscenes")
OBJECT_COUNT, OBJECT_CHANNELS = 40, 4

TableRow = tuple[str, list[float]]


class PoolingBenchmark:
    """Each `measure_*` method yields one table's rows. Times are in microseconds unless labelled."""

    def __init__(self, data_directory: Path, device: torch.device) -> None:
        self.data_directory, self.device = data_directory, device
        self.maps = {name: frustum.build_map(data_directory, device) for name, frustum in FRUSTUMS.items()}
        self.on_gpu = device.type == "cuda"
        self.dtype = torch.float16 if self.on_gpu else torch.float32
        self.timer = time_graph_replay if self.on_gpu else partial(time_wall_clock, call_count=2)

    def measure_sizes(self) -> Iterator[TableRow]:
        maps = self.maps.values()
        yield "points", [scatter_map.point_count for scatter_map in maps]
        yield "intervals", [len(scatter_map.interval_lengths) for scatter_map in maps]
        yield "longest interval", [int(scatter_map.interval_lengths.max()) for scatter_map in maps]
        builds = [
            partial(
                map_from_rays,
                *frustum.load_geometry(self.data_directory, self.device),
                frustum.grid,
                frustum.rounding,
            )
            for frustum in FRUSTUMS.values()
        ]
        yield "building, ms", [time_wall_clock(build, call_count=1) / 1000 for build in builds]
        if self.on_gpu:
            yield "peak memory of building, MB", [measure_peak_bytes(build) / 1e6 for build in builds]
            yield "memory of the map, MB", [measure_retained_bytes(build) / 1e6 for build in builds]

    def measure_forward(self) -> Iterator[TableRow]:
        yield "pool", self._time_pooling_on_maps(_bind_pool)
        if not self.on_gpu:
            yield (
                "index_add_",
                self._time_pooling_on_maps(
                    lambda scatter_map, *layer: partial(baselines.bind_index_add(scatter_map), *layer)
                ),
            )
            return
        yield "V2, fp32", self._time_pooling_on_maps(baselines.bind_pool_v2, torch.float32)
        yield "V2, fp16", self._time_pooling_on_maps(baselines.bind_pool_v2)
        yield (
            "V2, fp32, tuned",
            self._time_pooling_on_maps(partial(baselines.bind_pool_v2, tuned=True), torch.float32),
        )
        yield "cuSPARSE", self._time_pooling_on_maps(baselines.bind_sparse_product)
        yield "pool, cold cache", self._time_pooling_on_maps(_bind_pool, timer=time_cold_cache_call)
        yield (
            "V2, fp32, cold cache",
            self._time_pooling_on_maps(baselines.bind_pool_v2, torch.float32, timer=time_cold_cache_call),
        )
        yield "pool, eager", self._time_pooling_on_maps(_bind_pool, timer=time_wall_clock)
        yield "bare arrays", self._time_pooling_on_maps(_bind_bare_operator)
        yield "bev_pool, a map's arrays", self._time_pooling_on_maps(partial(_bind_bev_pool, bare=False))
        yield "bev_pool, bare arrays", self._time_pooling_on_maps(_bind_bev_pool)
        yield (
            "bev_pool, bare arrays, eager",
            self._time_pooling_on_maps(_bind_bev_pool, timer=time_wall_clock),
        )

    def measure_variants(self) -> Iterator[TableRow]:
        for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn):
            yield str(dtype).removeprefix("torch."), self._time_pooling_on_maps(_bind_pool, dtype)
        for channels in (64, 81, 128, 256):
            yield f"{channels} channels", self._time_pooling_on_maps(_bind_pool, channels=channels)
        for channels in (CHANNELS, 256) if self.on_gpu else ():
            for kernel in ("resident", "streaming"):
                yield (
                    f"{channels} channels, {kernel}",
                    self._time_pooling_on_maps(partial(_bind_pool, kernel=kernel), channels=channels),
                )

    def measure_incremental(self) -> Iterator[TableRow]:
        def time_masks(scatter_map: ScatterMap, masks: list[Tensor]) -> float:
            layer, incremental = (
                make_random_layer(scatter_map, CHANNELS, self.dtype),
                IncrementalPool(scatter_map),
            )
            return mean(self.timer(partial(incremental, *layer, mask, copy=False)) for mask in masks)

        cases = {
            "10%, 1 blob per camera": lambda scatter_map: [
                make_blob_mask(scatter_map, 1, seed) for seed in BLOB_SEEDS
            ],
            "10%, 4 blobs per camera": lambda scatter_map: [
                make_blob_mask(scatter_map, 4, seed) for seed in BLOB_SEEDS
            ],
            "nothing changed": lambda scatter_map: [make_blob_mask(scatter_map, 1, 0, changed_fraction=0)],
            "everything changed": lambda scatter_map: [make_blob_mask(scatter_map, 1, 0, changed_fraction=1)],
        }
        yield "full pass", self._time_pooling_on_maps(_bind_pool)
        for name, masks in cases.items():
            yield name, [time_masks(scatter_map, masks(scatter_map)) for scatter_map in self.maps.values()]

    def measure_training(self) -> Iterator[TableRow]:
        implementations: dict[str, Callable[[ScatterMap], Callable[[Tensor, Tensor], Tensor]]] = {
            "pool": lambda scatter_map: partial(pool, scatter_map),
            "bev_pool, bare arrays": lambda scatter_map: partial(
                _call_bev_pool, _make_bev_pool_arguments(scatter_map)
            ),
            "index_add_": baselines.bind_index_add,
        }
        for name, bind_implementation in implementations.items():
            steps = [
                _make_training_step(
                    bind_implementation(scatter_map), *make_random_layer(scatter_map, CHANNELS, self.dtype)
                )
                for scatter_map in self.maps.values()
            ]
            if self.on_gpu:
                yield name, [time_graph_replay(step, 5) for step in steps]
                yield f"{name}, peak MB", [measure_peak_bytes(step) / 1e6 for step in steps]
            yield (
                f"{name}, eager",
                [time_wall_clock(step, 10 if self.on_gpu else 1) for step in steps],
            )

    def measure_default_model(self) -> Iterator[TableRow]:
        def bind_pool_pixels(scatter_map: ScatterMap) -> Callable[[], Tensor]:
            pixels = torch.randperm(scatter_map.pixel_count)[:OBJECT_COUNT]
            layer = (
                torch.rand(OBJECT_COUNT, size, device=self.device)
                for size in (scatter_map.bin_count, OBJECT_CHANNELS)
            )
            return partial(pool_pixels, scatter_map, pixels, *layer)

        maps = [build_default_model_map(self.data_directory, scene, self.device) for scene in SCENES]
        layers = [
            (scatter_map, *make_random_layer(scatter_map, OBJECT_CHANNELS, torch.float32))
            for scatter_map in maps
        ]
        yield "points", [scatter_map.point_count for scatter_map in maps]
        yield "pool", [self.timer(_bind_pool(*layer)) for layer in layers]
        if self.on_gpu:
            yield "V2", [self.timer(baselines.bind_pool_v2(*layer)) for layer in layers]
        yield (
            "pool_pixels, eager",
            [time_wall_clock(bind_pool_pixels(scatter_map), 20) for scatter_map in maps],
        )

    def _time_pooling_on_maps(
        self,
        make_call: Callable[..., Callable[[], Tensor]],
        dtype: torch.dtype | None = None,
        channels: int = CHANNELS,
        timer: Callable[[Callable[[], Tensor]], float] | None = None,
    ) -> list[float]:
        """Time the call that `make_call` binds for each map, after checking its result."""
        times = []
        for scatter_map in self.maps.values():
            layer = make_random_layer(scatter_map, channels, dtype or self.dtype)
            call = make_call(scatter_map, *layer)
            out = call()
            out = out if out.shape[:-1] == scatter_map.bev_shape else out.movedim(1, -1)
            expected = baselines.bind_index_add(scatter_map)(*(tensor.float() for tensor in layer))
            torch.testing.assert_close(out.float(), expected, atol=1e-2, rtol=torch.finfo(out.dtype).eps)
            times.append((timer or self.timer)(call))
        return times


def _bind_pool(scatter_map: ScatterMap, depth: Tensor, feat: Tensor, **options: str) -> Callable[[], Tensor]:
    return partial(pool, scatter_map, depth, feat, **options)


def _make_bev_pool_arguments(scatter_map: ScatterMap, bare: bool = True) -> tuple:
    arrays = [array.clone() if bare else array for array in scatter_map.arrays]
    return *arrays[:3], (*scatter_map.bev_shape, CHANNELS), *arrays[3:]


def _call_bev_pool(arguments: tuple, depth: Tensor, feat: Tensor) -> Tensor:
    return bev_pool(depth, feat, *arguments)


def _bind_bev_pool(
    scatter_map: ScatterMap, depth: Tensor, feat: Tensor, bare: bool = True
) -> Callable[[], Tensor]:
    return partial(_call_bev_pool, _make_bev_pool_arguments(scatter_map, bare), depth, feat)


def _bind_bare_operator(scatter_map: ScatterMap, depth: Tensor, feat: Tensor) -> Callable[[], Tensor]:
    """Bind the operator to bare arrays, without `bev_pool`'s transpose to channels-first."""
    arrays = [array.clone() for array in scatter_map.arrays]
    return partial(torch.ops.bev_fusion.bev_pool, depth, feat, *arrays, scatter_map.bev_shape, 1.0, "auto")


def _make_training_step(
    forward: Callable[[Tensor, Tensor], Tensor], depth: Tensor, feat: Tensor
) -> Callable[[], object]:
    out_gradient = torch.randn_like(forward(depth, feat))

    def run_step() -> object:
        inputs = depth.detach().requires_grad_(), feat.detach().requires_grad_()
        return torch.autograd.grad(forward(*inputs), inputs, out_gradient)

    return run_step


def main() -> None:
    names = [name.removeprefix("measure_") for name in vars(PoolingBenchmark) if name.startswith("measure_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    data_directory = os.environ.get("DELTA_PERCEPTION_DATA")
    parser.add_argument("--data", type=Path, default=data_directory, required=not data_directory)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tables", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()

    warnings.filterwarnings("ignore", "Sparse")
    torch.manual_seed(0)
    device = select_device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    hardware = (
        torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"{hardware}, torch {torch.__version__}")
    benchmark = PoolingBenchmark(arguments.data, device)
    for name in arguments.tables:
        columns = SCENES if name == "default_model" else FRUSTUMS
        print(f"\n| {name} | {' | '.join(columns)} |\n|---|---|---|---|")
        for label, values in getattr(benchmark, f"measure_{name}")():
            cells = (f"{value:,.0f}" if value >= 100 else f"{value:.1f}" for value in values)
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
