"""Simulated GPUs, on which the unchanged product runs its CUDA path with real numbers. See docs/gpu.md.

`host.py` is what tests use. `nvml.c` is the mock NVML, and the other modules put CUDA into torch and Triton.
"""
