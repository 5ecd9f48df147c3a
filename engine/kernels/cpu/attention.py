"""Calls `attention.c`, which reads pages of float32, bfloat16 or FP8 where they lie."""

from __future__ import annotations

from torch import Tensor

from stallwatch.engine.kernels.cpu.launch import launch
from stallwatch.engine.kernels.cpu.threads import threads
from stallwatch.engine.kernels.layout import BatchLayout

_DIM_STEP = 32  # `launch` checks that attention_block.h has the same
_MAX_SPLITS = 16
_MAX_SPREAD_TOKENS = 32


class CpuAttention:
    def __init__(self, layout: BatchLayout) -> None:
        self._tables = layout.page_table, layout.rows, layout.offsets, layout.starts, layout.counts
        self._num_splits = min(threads.most, _MAX_SPLITS)  # in every step, as it decides how sums round
        self._sizes = layout.page_table.shape[1], len(layout.rows), self._num_splits

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, sinks: Tensor | None = None
    ) -> Tensor:
        (num_tokens, num_heads, dim), num_kv_heads = queries.shape, keys.shape[2]
        result, partials = queries.new_empty(queries.shape), None
        if self._num_splits > 1 and num_tokens <= _MAX_SPREAD_TOKENS:
            partials = queries.new_empty((num_tokens, num_heads, self._num_splits, dim + -dim % _DIM_STEP + _DIM_STEP))
        tensors = queries, keys, values, sinks, result, partials, *self._tables
        sizes = num_tokens, *self._sizes, num_heads, num_kv_heads, dim
        launch("attend", *tensors, *sizes, window or 0, keys.itemsize, dim**-0.5)
        return result
