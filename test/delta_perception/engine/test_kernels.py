"""The kernels compile for every supported architecture, and results do not depend on the tile."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, product

import pytest
import torch
from torch import nn

from delta_perception import convert
from delta_perception.cuda import KernelSource, compile_kernel, kernel
from delta_perception.engine.activations import ActivationType
from delta_perception.engine.cuda import convolution
from delta_perception.engine.cuda.arguments import KERNEL_DIRECTORY
from delta_perception.engine.cuda.camera_input import get_camera_input_sources
from delta_perception.engine.cuda.chunk_layers import ReductionType
from delta_perception.engine.cuda.convolution import TILE_CONFIGS, GatherMode
from delta_perception.engine.cuda.pixel_lists import COLLECT_SOURCE, END_FRAME_SOURCE
from test.delta_perception.engine import support
from test.delta_perception.engine.support import (
    FunctionModule,
    assert_outputs_close,
    disable_dense_mode,
    make_video,
    randomise_weights,
)


def generate_kernel_sources():
    """Yield sources that cover each value of each macro at least once."""
    yield from (
        tile.get_kernel_source(*macros)
        for tile, *macros in zip(TILE_CONFIGS, cycle(GatherMode), cycle(ActivationType))
    )
    for reduction, activation_type in zip(cycle(ReductionType), ActivationType):
        taps = {"ROW_TAPS": 1 + activation_type, "COLUMN_TAPS": 3}
        yield KernelSource.from_file(
            KERNEL_DIRECTORY / "resample.cu",
            "resample_window",
            LANES=8,
            ACTIVATION=activation_type,
            REDUCTION=reduction,
            **taps,
        )
    for lanes, is_product in product((1, 8), (False, True)):
        yield KernelSource.from_file(
            KERNEL_DIRECTORY / "combine.cu",
            "combine_terms",
            LANES=lanes,
            ACTIVATION=0,
            TERMS=2,
            IS_PRODUCT=is_product,
        )
    for channels, dtype in enumerate((torch.float64, torch.float16, torch.uint8, torch.float32), start=1):
        yield from get_camera_input_sources(channels, dtype)
    yield from (COLLECT_SOURCE, END_FRAME_SOURCE)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_87", "sm_89", "sm_90", "sm_90a", "sm_120"])
def test_every_kernel_compiles(architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sources = list(generate_kernel_sources())
    assert {source.path for source in sources} == set(KERNEL_DIRECTORY.glob("*.cu"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        cubins = pool.map(lambda source: compile_kernel(source, architecture), sources)
    for source, cubin in zip(sources, cubins, strict=True):
        assert cubin.startswith(b"\x7fELF")
        assert f".text.{source.name}\0".encode() in cubin


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True], ids=["native instructions", "portable instructions"])
def test_all_tile_configs_give_bitwise_equal_results(portable, monkeypatch):
    if portable:
        get_architecture = kernel.get_architecture
        monkeypatch.setattr(
            kernel, "get_architecture", lambda device: get_architecture(device).removesuffix("a")
        )
    kernel.load_kernel.cache_clear()

    def forward(layers, image):
        image = layers.stem(image).relu()
        return layers.window(layers.pointwise(image).relu()) + image

    layers = {
        "stem": nn.Conv2d(3, 256, 3),
        "pointwise": nn.Conv2d(256, 256, 1),
        "window": nn.Conv2d(256, 256, 3, 1, 1),
    }
    module = randomise_weights(FunctionModule(forward, **layers)).to(support.GPU)
    clip = [frame.to(support.GPU) for frame in make_video((2, 3, 15, 19), frame_count=3, blob_size=6)]
    monkeypatch.setattr("delta_perception.engine.cuda.runner.autotune_tiles", lambda *_: None)
    results = []
    for tile in TILE_CONFIGS:
        monkeypatch.setattr(convolution, "TILE_CONFIGS", [tile, TILE_CONFIGS[0]])
        network = disable_dense_mode(convert(module, clip[0], 0.02))
        results.append(torch.stack([network(frame) for frame in clip]))
        assert torch.equal(results[-1], results[0]), tile
    assert_outputs_close(results[0][0], module(clip[0]), support.GPU)
    kernel.load_kernel.cache_clear()
