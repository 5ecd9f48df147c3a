"""Kernels in C for float32 activations, compiled for the machine that they run on."""
