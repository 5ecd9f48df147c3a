"""Compiles every Triton kernel for real GPUs, without one. Prints how many variants of each that took.

A script, because Triton can't compile in a process that has switched its interpreter on.
"""

import json
import sys
from collections import defaultdict

import torch
import triton
from triton.backends.compiler import GPUTarget

from stallwatch.engine.kernels.backend import triton_kernels
from support.batches import random_batch

capability, dtype, head_dim = int(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3])
variants = defaultdict(set)
shared_bytes = []


class AbsentGpu:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", capability, 32)


def compile_only(kernel, grid):
    def launch(*arguments, **options):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
        assert compiled.asm["cubin"]
        variants[kernel.__name__].add(compiled.hash)
        shared_bytes.append(compiled.metadata.shared)

    return launch


triton.runtime.driver.set_active(AbsentGpu())
triton.JITFunction.__getitem__ = compile_only
kernels = triton_kernels()
for sequences in ([(0, 1), (0, 2)], [(5, 1)] * 16 + [(3, 70)], [(90, 1)] * 131 + [(0, 16), (16, 17)]):
    layout, queries, keys, values = random_batch(sequences, 8, 2, head_dim, dtype, "cpu")
    kernels.attention(layout)(queries, keys, values, int(sys.argv[4]) or None)
    rows, tokens = len(sequences), len(queries)
    heads, rotation = (torch.zeros(tokens, count, head_dim, dtype=dtype) for count in (12, 2))
    kernels.fused.rotate_and_store(heads, rotation, torch.arange(tokens + rows)[rows:], keys, values)
    kernels.fused.add_and_norm(x := heads.flatten(1), x, x[0], 1e-5)
    kernels.fused.gate(x)
    settings = torch.ones(2, rows + 1)[:, 1:]
    kernels.sample(torch.zeros(rows, 50257, dtype=dtype), *settings, layout.starts, layout.counts)
json.dump({"variants": {k: len(v) for k, v in variants.items()}, "shared_bytes": max(shared_bytes)}, sys.stdout)
