"""Calls `fused.c`. All tensors are contiguous, and float32 or int64, but for the cache."""

from __future__ import annotations

from torch import Tensor

from stallwatch.engine.kernels import fused
from stallwatch.engine.kernels.cpu.launch import launch


def add_and_norm(x: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    result = x.new_empty(x.shape)
    launch("add_and_norm", x, delta, weight, result, *x.shape, float(eps))
    return result


def rotate_and_store(
    heads: Tensor,
    rotation: Tensor | None,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
    norm: fused.HeadNorm | None = None,
) -> Tensor:
    if norm:
        heads = fused.normalise_heads(heads, keys.shape[2], norm)
    (num_tokens, num_all_heads, dim), num_kv_heads = heads.shape, keys.shape[2]
    num_heads = num_all_heads - 2 * num_kv_heads
    queries = heads.new_empty((num_tokens, num_heads, dim))
    sizes = num_tokens, num_heads, num_kv_heads, dim, keys.itemsize
    launch("rotate_and_store", heads, rotation, slots, queries, keys, values, *sizes)
    return queries


def gate(gates_and_ups: Tensor) -> Tensor:
    num_tokens, twice_the_width = gates_and_ups.shape
    result = gates_and_ups.new_empty((num_tokens, twice_the_width // 2))
    launch("gate", gates_and_ups, result, *result.shape)
    return result
