"""Executes a plan on a GPU: CUDA kernels, replayed as one CUDA graph per frame."""
