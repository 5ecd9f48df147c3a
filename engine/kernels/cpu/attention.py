"""Calls `attend_decodes.c` and `attend_chunks.c`, which read pages of float32 or bfloat16 where they lie."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from stallwatch.engine.kernels.cpu.launch import launch
from stallwatch.engine.kernels.layout import BatchLayout
from stallwatch.engine.kernels.torch_attention import TorchAttention


class CpuAttention:
    def __init__(self, layout: BatchLayout) -> None:
        self._layout = layout
        self._tables = layout.page_table, layout.rows, layout.offsets, layout.starts, layout.counts
        self._num_decodes, self._num_sequences = layout.num_decodes, len(layout.rows)
        threads = torch.get_num_threads()
        self._num_splits = min(threads, -(-4 * threads // max(layout.num_decodes, 1)))  # four tasks a thread will do
        self._sizes = layout.page_table.shape[1], self._num_decodes, self._num_sequences, self._num_splits

    @functools.cached_property
    def _torch_attention(self) -> TorchAttention:
        return TorchAttention(self._layout)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, sinks: Tensor | None = None
    ) -> Tensor:
        if keys.dtype == torch.float8_e4m3fn:
            return self._torch_attention(queries, keys, values, window, sinks)
        (_, num_heads, dim), num_kv_heads = queries.shape, keys.shape[2]
        result = queries.new_empty(queries.shape)
        partials = queries.new_empty((self._num_decodes, self._num_splits, num_heads, dim + 2))
        tensors = queries, keys, values, sinks, result, partials, *self._tables
        arguments = *tensors, *self._sizes, num_heads, num_kv_heads, dim, window or 0, keys.itemsize, dim**-0.5
        if self._num_decodes:
            launch("attend_decodes", *arguments)
        if self._num_decodes < self._num_sequences:
            launch("attend_chunks", *arguments)
        return result
