"""Calls the kernels of `cpu.c`. All tensors are contiguous, and float32 or int64."""

from __future__ import annotations

import ctypes
from dataclasses import replace

import torch
from torch import Tensor

from stallwatch.engine.kernels.cpu_build import library
from stallwatch.engine.kernels.layout import BatchLayout
from stallwatch.engine.kernels.torch_attention import TorchAttention


def _kernel(name: str, num_tensors: int, num_sizes: int, *more: type[ctypes.c_float]) -> ctypes._NamedFuncPointer:
    function = getattr(library(), name)
    function.argtypes = [*[ctypes.c_void_p] * num_tensors, *[ctypes.c_int64] * num_sizes, *more]
    function.restype = None
    return function  # type: ignore[no-any-return]


_add_and_norm = _kernel("add_and_norm", 4, 2, ctypes.c_float)
_rotate_and_store = _kernel("rotate_and_store", 6, 4)
_gate = _kernel("gate", 2, 2)
_attend_decodes = _kernel("attend_decodes", 7, 6)


def _at(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    assert tensor.is_contiguous()
    return tensor.data_ptr()


def add_and_norm(x: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    result = torch.empty_like(x)
    _add_and_norm(_at(x), _at(delta), _at(weight), _at(result), *x.shape, eps)
    return result


def rotate_and_store(heads: Tensor, rotation: Tensor | None, slots: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    (num_tokens, num_all_heads, dim), num_kv_heads = heads.shape, keys.shape[2]
    num_heads = num_all_heads - 2 * num_kv_heads
    queries = heads.new_empty((num_tokens, num_heads, dim))
    tensors = heads, rotation, slots, queries, keys, values
    _rotate_and_store(*map(_at, tensors), num_tokens, num_heads, num_kv_heads, dim)
    return queries


def gate(gates_and_ups: Tensor) -> Tensor:
    num_tokens, twice_the_width = gates_and_ups.shape
    result = gates_and_ups.new_empty((num_tokens, twice_the_width // 2))
    _gate(_at(gates_and_ups), _at(result), *result.shape)
    return result


class CpuAttention:
    """Chunks go to torch, whose matrix products suit them better."""

    def __init__(self, layout: BatchLayout) -> None:
        self._layout, count = layout, layout.num_decodes
        self._tables = tuple(map(_at, (layout.page_table, layout.rows, layout.starts)))
        self._chunks = None
        if count < len(layout.rows):
            columns = {name: getattr(layout, name)[count:] for name in ("rows", "starts", "counts")}
            offsets = layout.offsets[count:] - count
            self._chunks = TorchAttention(replace(layout, offsets=offsets, num_decodes=0, **columns))

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        count, result = self._layout.num_decodes, torch.empty_like(queries)
        sizes = self._layout.page_table.shape[1], count, queries.shape[1], *keys.shape[2:], window or 0
        _attend_decodes(_at(queries), _at(keys), _at(values), _at(result), *self._tables, *sizes)
        if self._chunks:
            result[count:] = self._chunks(queries[count:], keys, values, window)
        return result
