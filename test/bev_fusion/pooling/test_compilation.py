from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from bev_fusion import pooling
from bev_fusion.pooling import transpose
from bev_fusion.pooling.variants import KERNEL_FILES, KernelVariant
from delta_perception.cuda import compile_kernel

# Every dtype and both values of each flag. All 80 combinations would take many minutes.
VARIANTS = [
    KernelVariant(torch.float16, 5, aligned=True, streaming=False),
    KernelVariant(torch.float32, 2, aligned=True, streaming=True),
    KernelVariant(torch.bfloat16, 1, aligned=False, streaming=True),
    KernelVariant(torch.float8_e4m3fn, 1, aligned=False, streaming=False),
]
ONE_KERNEL_PER_FILE = {file: kernel for kernel, file in KERNEL_FILES.items()}.values()
SOURCES = [
    *(variant.get_kernel_source(kernel) for variant in VARIANTS for kernel in ONE_KERNEL_PER_FILE),
    *transpose.KERNEL_SOURCES.values(),
]


def test_sources_cover_every_kernel_file():
    assert set(Path(pooling.__file__).parent.glob("*.cu")) == {source.path for source in SOURCES}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_87", "sm_89", "sm_90", "sm_120"])
def test_every_kernel_compiles(architecture):
    with ThreadPoolExecutor(2) as executor:
        cubins = executor.map(lambda source: compile_kernel(source, architecture), SOURCES)
    for source, cubin in zip(SOURCES, cubins, strict=True):
        assert source.name.encode() in cubin
