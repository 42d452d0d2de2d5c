"""Compiles `.cu` files with CuPy and runs them on torch's memory and stream. Importable without CuPy."""

from delta_perception.cuda.compiler import KernelSource, compile_kernel
from delta_perception.cuda.devices import select_device, synchronize_stream
from delta_perception.cuda.graphs import capture_graph
from delta_perception.cuda.kernel import CudaKernel, load_kernel, load_kernels

__all__ = [
    "CudaKernel",
    "KernelSource",
    "capture_graph",
    "compile_kernel",
    "load_kernel",
    "load_kernels",
    "select_device",
    "synchronize_stream",
]
