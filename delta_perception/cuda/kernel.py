"""Kernel loading and launch. A kernel's only argument is a struct, mirrored by a `ctypes.Structure`."""

import ctypes
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from delta_perception.cuda.compiler import KernelSource, compile_kernel
from delta_perception.cuda.devices import get_architecture


def _check_result(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA driver error: {status.name}")
    return values[0] if values else None


class CudaKernel:
    """A compiled kernel, loaded on one device."""

    def __init__(self, source: KernelSource, device: torch.device) -> None:
        import cupy
        from cuda.bindings import driver

        self._driver = driver
        self._device = device
        self._can_overlap = torch.cuda.get_device_capability(device) >= (9, 0)
        with cupy.cuda.Device(device.index):
            cupy.cuda.runtime.setDevice(device.index)  # binds the context to this thread
            module = cupy.cuda.Module()
            module.load(compile_kernel(source, get_architecture(device)))
            self._function = module.get_function(source.name)
            self._context = _check_result(driver.cuCtxGetCurrent())
        self._handle = driver.CUfunction(self._function.ptr)

    def set_shared_memory_limit(self, shared_bytes: int) -> None:
        """Set the dynamic shared memory limit. Required before a launch with more than 48 KB."""
        attribute = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _check_result(self._driver.cuFuncSetAttribute(self._handle, attribute, shared_bytes))

    def count_resident_blocks(self, threads: int, shared_bytes: int = 0) -> int:
        """Return the number of blocks that can be resident on the device simultaneously."""
        with torch.cuda.device(self._device):
            query = self._driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
            per_multiprocessor: int = _check_result(query(self._handle, threads, shared_bytes))
        return per_multiprocessor * torch.cuda.get_device_properties(self._device).multi_processor_count

    def launch(
        self,
        blocks: int | tuple[int, ...],
        threads: int,
        arguments: ctypes.Structure,
        *,
        shared_bytes: int = 0,
        overlap: bool = False,
    ) -> None:
        """Enqueue the kernel on torch's current stream, so that torch's graphs capture it too.

        With `overlap` it may start before the previous kernel finishes (sm_90 and newer), and must call
        `wait_for_previous_kernel()` before it accesses memory that any earlier kernel uses.
        """
        driver = self._driver
        config = driver.CUlaunchConfig()
        grid = (blocks,) if isinstance(blocks, int) else blocks
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        config.hStream = driver.CUstream(torch._C._cuda_getCurrentRawStream(self._device.index))
        if overlap and self._can_overlap:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        pointer = ctypes.c_void_p(ctypes.addressof(arguments))
        # A thread that has not used CUDA yet has no context, and torch.cuda.device() would not give it one.
        _check_result(driver.cuCtxPushCurrent(self._context))
        try:
            _check_result(driver.cuLaunchKernelEx(config, self._handle, ctypes.addressof(pointer), 0))
        finally:
            driver.cuCtxPopCurrent()


@cache
def load_kernel(source: KernelSource, device: torch.device) -> CudaKernel:
    """Return the cached kernel for `source`. `device` must have an index, as a tensor's device does."""
    return CudaKernel(source, device)


def load_kernels(sources: Iterable[KernelSource], device: torch.device) -> list[CudaKernel]:
    """Compile `sources` in parallel, and load them like `load_kernel`."""
    sources, architecture = list(sources), get_architecture(device)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source: compile_kernel(source, architecture), set(sources)))
    return [load_kernel(source, device) for source in sources]
