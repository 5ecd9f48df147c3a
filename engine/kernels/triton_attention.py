"""Paged attention in Triton: one kernel for decodes, one for chunks, and the softmax loop that they share.

Lengths are read from device memory, so a CUDA graph depends only on the batch size. Nothing that varies
between steps is specialised on, because a compile in mid-service looks like a hang.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stallwatch.engine.kernels.layout import BatchLayout
from stallwatch.engine.kernels.torch_attention import TorchAttention
from stallwatch.engine.scheduler.plan import PAGE_SIZE

_PAGE = tl.constexpr(PAGE_SIZE)
_MAX_SPLITS = 32
_PROGRAMS_PER_MULTIPROCESSOR = 2


@triton.jit
def _attend(
    query, query_positions, keys, values, pages, first_key, end_key, scale,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr, TILE_D: tl.constexpr,
):  # fmt: skip
    """Online softmax in base 2. Returns the attended values and the log of each row's total weight."""
    dims = tl.arange(0, TILE_D)
    peak = tl.full([TILE_Q], -1e30, tl.float32)  # finite, so that a row that sees no key yields no NaN
    total = tl.zeros([TILE_Q], tl.float32)
    weighted = tl.zeros([TILE_Q, TILE_D], tl.float32)
    for tile in range(first_key, end_key, TILE_K):
        positions = tile + tl.arange(0, TILE_K)
        exists = positions < end_key
        page = tl.load(pages + positions // _PAGE, mask=exists, other=0).to(tl.int64)
        at = (page * _PAGE + positions % _PAGE)[:, None] * (KV_HEADS * DIM) + dims[None, :]
        readable = exists[:, None] & (dims < DIM)[None, :]
        key = tl.load(keys + at, mask=readable, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        age = query_positions[:, None] - positions[None, :]
        visible = exists[None, :] & (age >= 0)
        if WINDOW:
            visible = visible & (age < WINDOW)
        scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        value = tl.load(values + at, mask=readable, other=0.0)
        weighted = weighted * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak
    total = tl.maximum(total, 1e-30)
    return weighted / total[:, None], peak + tl.log2(total)


@triton.jit(do_not_specialize=["rows", "starts", "table_width"])
def _decode_kernel(
    queries, keys, values, parts, part_weights, page_table, rows, starts, table_width, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr, TILE_D: tl.constexpr,
):  # fmt: skip
    """A program has one sequence, one KV head with all its query heads, and one split of the context."""
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    num_splits = tl.num_programs(2)
    position = tl.load(starts + sequence).to(tl.int32)
    oldest = tl.maximum(position + 1 - WINDOW, 0) if WINDOW else 0
    span = tl.cdiv(position + 1 - oldest, num_splits * TILE_K) * TILE_K
    first_key = oldest + split * span

    members, dims = tl.arange(0, TILE_Q), tl.arange(0, TILE_D)
    heads = (sequence * KV_HEADS + kv_head) * GROUP + members
    real = (members < GROUP)[:, None] & (dims < DIM)[None, :]
    query = tl.load(queries + heads[:, None] * DIM + dims[None, :], mask=real, other=0.0)
    attended, log_weight = _attend(
        query, position + tl.zeros([TILE_Q], tl.int32), keys + kv_head * DIM, values + kv_head * DIM,
        page_table + tl.load(rows + sequence) * table_width,
        first_key, tl.minimum(first_key + span, position + 1), scale,
        KV_HEADS, DIM, WINDOW, TILE_Q, TILE_K, TILE_D,
    )  # fmt: skip
    part = heads * num_splits + split
    tl.store(parts + part[:, None] * DIM + dims[None, :], attended, mask=real)
    tl.store(part_weights + part, log_weight, mask=members < GROUP)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_kernel(
    parts, part_weights, result, num_splits, DIM: tl.constexpr, TILE_S: tl.constexpr, TILE_D: tl.constexpr
):
    """A program joins the splits of one query head."""
    head = tl.program_id(0)
    splits, dims = tl.arange(0, TILE_S), tl.arange(0, TILE_D)
    part = head * num_splits + splits
    log_weights = tl.load(part_weights + part, mask=splits < num_splits, other=-float("inf"))
    weights = tl.exp2(log_weights - tl.max(log_weights, 0))
    real = (splits < num_splits)[:, None] & (dims < DIM)[None, :]
    attended = tl.load(parts + part[:, None] * DIM + dims[None, :], mask=real, other=0.0)
    merged = tl.sum(attended * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(result + head * DIM + dims, merged.to(result.dtype.element_ty), mask=dims < DIM)


@triton.jit(do_not_specialize=["rows", "offsets", "starts", "counts", "table_width"])
def _chunk_kernel(
    queries, keys, values, result, page_table, rows, offsets, starts, counts, table_width, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr, TILE_D: tl.constexpr,
):  # fmt: skip
    """A program has one tile of a chunk's queries, for one head. Cached prefixes are just earlier keys."""
    first_query, head, sequence = tl.program_id(0) * TILE_Q, tl.program_id(1), tl.program_id(2)
    count = tl.load(counts + sequence).to(tl.int32)
    if first_query >= count:
        return
    start = tl.load(starts + sequence).to(tl.int32)
    oldest = tl.maximum(start + first_query + 1 - WINDOW, 0) if WINDOW else 0

    members, dims = first_query + tl.arange(0, TILE_Q), tl.arange(0, TILE_D)
    at = ((tl.load(offsets + sequence) + members) * (KV_HEADS * GROUP) + head)[:, None] * DIM + dims[None, :]
    real = (members < count)[:, None] & (dims < DIM)[None, :]
    kv_offset = head // GROUP * DIM
    attended, _ = _attend(
        tl.load(queries + at, mask=real, other=0.0), start + members, keys + kv_offset, values + kv_offset,
        page_table + tl.load(rows + sequence) * table_width,
        oldest, start + tl.minimum(first_query + TILE_Q, count), scale,
        KV_HEADS, DIM, WINDOW, TILE_Q, TILE_K, TILE_D,
    )  # fmt: skip
    tl.store(result + at, attended.to(result.dtype.element_ty), mask=real)


class TritonAttention:
    """Triton uses tensor cores only from compute capability 8.0 on. Before that, torch's attention takes the chunks,
    which are bound by arithmetic. Decodes are bound by memory, and must stay here to be part of a CUDA graph.
    """

    def __init__(self, layout: BatchLayout, uses_tensor_cores: bool, num_multiprocessors: int) -> None:
        self._layout = layout
        self._uses_tensor_cores = uses_tensor_cores
        self._programs_to_fill = _PROGRAMS_PER_MULTIPROCESSOR * num_multiprocessors
        self._num_chunks = len(layout.rows) - layout.num_decodes
        self._torch_chunks = TorchAttention(layout.chunks()) if self._num_chunks and not uses_tensor_cores else None

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        layout, num_decodes = self._layout, self._layout.num_decodes
        queries = queries.contiguous()
        result = torch.empty_like(queries)
        _, num_heads, dim = queries.shape
        num_kv_heads = keys.shape[2]
        group_size = num_heads // num_kv_heads
        tile_d = max(16, triton.next_power_of_2(dim))  # 16 is the least that tl.dot takes
        tile = 64 if tile_d <= 128 else 32  # within a small card's shared memory
        if not self._uses_tensor_cores or queries.dtype == torch.float32:
            tile = 16  # a product without tensor cores keeps its operands in registers
        shared = {
            "table_width": layout.page_table.stride(0),
            "scale": math.log2(math.e) / math.sqrt(dim),
            "KV_HEADS": num_kv_heads,
            "GROUP": group_size,
            "DIM": dim,
            "WINDOW": window or 0,
            "TILE_K": tile,
            "TILE_D": tile_d,
            "num_stages": 2,
            "num_warps": 4 if tile_d <= 128 else 8,
        }
        if num_decodes:
            num_splits = min(_MAX_SPLITS, triton.cdiv(self._programs_to_fill, num_decodes * num_kv_heads))
            parts = queries.new_empty((num_decodes, num_heads, num_splits, dim), dtype=torch.float32)
            part_weights = parts.new_empty(parts.shape[:-1])
            _decode_kernel[num_decodes, num_kv_heads, num_splits](
                queries, keys, values, parts, part_weights, layout.page_table, layout.rows, layout.starts,
                TILE_Q=max(16, triton.next_power_of_2(group_size)), **shared,
            )  # fmt: skip
            _merge_kernel[(num_decodes * num_heads,)](
                parts, part_weights, result, num_splits, DIM=dim, TILE_S=_MAX_SPLITS, TILE_D=tile_d
            )
        if self._torch_chunks:
            result[num_decodes:] = self._torch_chunks(queries[num_decodes:], keys, values, window)
        elif self._num_chunks:
            chunks = (x[num_decodes:] for x in (layout.rows, layout.offsets, layout.starts, layout.counts))
            _chunk_kernel[triton.cdiv(layout.max_count, tile), num_heads, self._num_chunks](
                queries, keys, values, result, layout.page_table, *chunks, TILE_Q=tile, **shared
            )
        return result
