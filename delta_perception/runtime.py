"""Heap and OpenMP configuration. The executables apply it; importing the library does not."""

import atexit
import ctypes
import gc
import os
import platform
import sys

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
OPENMP_SPIN_COUNT = 2000  # enough to bridge the gap between two torch operations


def set_up_runtime() -> None:
    """Configure malloc, OpenMP and garbage collection at exit. Call this before importing torch."""
    _reuse_large_blocks()
    _shorten_busy_waits()
    atexit.register(_skip_final_garbage_collection)


def _skip_final_garbage_collection() -> None:
    """Skip the garbage collection at exit, which takes half a second.

    Do nothing if Triton is loaded (tracing imports it), because Triton lists every remaining object.
    """
    if "triton" not in sys.modules:
        gc.freeze()


def _reuse_large_blocks() -> None:
    """Keep large blocks on the heap: page faults for each new image or grid cost more than filling it."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)


def _shorten_busy_waits() -> None:
    """Limit the spinning of torch's idle threads, which takes milliseconds of CPU from the next stage."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))
