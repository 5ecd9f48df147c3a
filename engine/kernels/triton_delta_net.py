"""`delta_net.delta_net` in Triton: the convolution, and the delta rule for decodes and for chunks.

Lengths and slots are read from device memory, so a CUDA graph depends only on the batch size. A program of the rule
has one sequence, one head and some columns of its state, which stay in registers from the first token to the last.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stallwatch.engine.kernels.delta_net import L2_EPS, DeltaNetWeights, RecurrentBatch

_L2_EPS = tl.constexpr(L2_EPS)
_BLOCK = 16  # tokens; the least that tl.dot takes
_CHANNEL_TILE = 256
_VALUE_TILE = 32


class _ChunkTiles(NamedTuple):
    block: int
    """Tokens."""
    values: int
    num_warps: int
    num_stages: int


_CHUNK_TILES = _ChunkTiles(32, 64, 4, 3)
_FLOAT32_CHUNK_TILES = _ChunkTiles(16, 16, 8, 1)  # products without tensor cores keep their operands in registers


@triton.jit
def _input_at(qkv, conv, tokens, readable, has_past, ROW: tl.constexpr, CHANNELS: tl.constexpr, PAST: tl.constexpr):
    """Tokens before the step's first, at negative indices, come from the sequence's slot."""
    new = tl.load(qkv + tokens * ROW, mask=readable & (tokens >= 0), other=0.0)
    old = tl.load(conv + (tokens + PAST) * CHANNELS, mask=readable & (tokens < 0) & has_past, other=0.0)
    return tl.where(tokens >= 0, new, old)


@triton.jit(do_not_specialize=["slots", "offsets", "starts", "counts"])
def _conv_kernel(
    qkv, weight, conv, result, slots, offsets, starts, counts,
    ROW: tl.constexpr, CHANNELS: tl.constexpr, PAST: tl.constexpr,
    TILE_T: tl.constexpr, TILE_P: tl.constexpr, TILE_C: tl.constexpr,
):  # fmt: skip
    """A program has a tile of one sequence's tokens and channels. Only the first reads the slot, so it writes it."""
    first, sequence = tl.program_id(0) * TILE_T, tl.program_id(2)
    count = tl.load(counts + sequence).to(tl.int32)
    if first >= count:
        return
    channels = tl.program_id(1) * TILE_C + tl.arange(0, TILE_C)[None, :]
    offset, has_past = tl.load(offsets + sequence), tl.load(starts + sequence) > 0
    inputs = qkv + offset * ROW + channels
    past = conv + tl.load(slots + sequence) * (PAST * CHANNELS) + channels
    tokens = first + tl.arange(0, TILE_T)[:, None]
    real = (tokens < count) & (channels < CHANNELS)
    total = tl.zeros([TILE_T, TILE_C], tl.float32)
    for tap in tl.static_range(PAST + 1):
        factor = tl.load(weight + tap * CHANNELS + channels, mask=channels < CHANNELS, other=0.0)
        tapped = _input_at(inputs, past, tokens + tap - PAST, real, has_past, ROW, CHANNELS, PAST)
        total += tapped.to(tl.float32) * factor
    activated = (total * tl.sigmoid(total)).to(result.dtype.element_ty)
    tl.store(result + (offset + tokens) * CHANNELS + channels, activated, mask=real)
    if first == 0:
        rows = tl.arange(0, TILE_P)[:, None]
        kept = (rows < PAST) & (channels < CHANNELS)
        last = _input_at(inputs, past, count - PAST + rows, kept, has_past, ROW, CHANNELS, PAST)
        tl.debug_barrier()  # other threads may not have read the old rows yet
        tl.store(past + rows * CHANNELS, last, mask=kept)


@triton.jit
def _load_tokens(
    mixed, ba, decay_rates, step_biases, tokens, real, head, columns,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """`tokens` and `real` are columns. A token that isn't real writes nothing, and lets nothing decay."""
    dims = tl.arange(0, TILE_K)[None, :]
    rows = mixed + tokens * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
    at, in_key = rows + head // (HEADS // KEY_HEADS) * KEY_DIM + dims, real & (dims < KEY_DIM)
    query = tl.load(at, mask=in_key, other=0.0).to(tl.float32)
    key = tl.load(at + KEY_HEADS * KEY_DIM, mask=in_key, other=0.0).to(tl.float32)
    query *= tl.rsqrt((tl.sum(query * query, 1)[:, None] + _L2_EPS) * KEY_DIM)
    key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] + _L2_EPS)
    value_at = rows + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns
    value = tl.load(value_at, mask=real & (columns < VALUE_DIM), other=0.0).to(tl.float32)
    logits = ba + tokens * (2 * HEADS) + head
    strength = tl.sigmoid(tl.load(logits, mask=real, other=0.0).to(tl.float32))
    step = tl.load(logits + HEADS, mask=real, other=0.0).to(tl.float32) + tl.load(step_biases + head)
    softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
    return query, key, value, tl.where(real, strength, 0.0), tl.where(real, softplus * tl.load(decay_rates + head), 0.0)


@triton.jit(do_not_specialize=["slots", "offsets", "starts", "counts"])
def _delta_token_kernel(
    mixed, ba, decay_rates, step_biases, states, result, slots, offsets, starts, counts,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TILE_K: tl.constexpr, TILE_V: tl.constexpr,
):  # fmt: skip
    """One token at a time: for decodes, and for chunks on a card without tensor cores."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    if tl.load(counts + sequence) == 0:  # a graph's padding
        return
    dims, columns = tl.arange(0, TILE_K)[:, None], tl.program_id(2) * TILE_V + tl.arange(0, TILE_V)[None, :]
    state_at = states + ((tl.load(slots + sequence) * HEADS + head) * KEY_DIM + dims) * VALUE_DIM + columns
    in_state = (dims < KEY_DIM) & (columns < VALUE_DIM)
    state = tl.load(state_at, mask=in_state & (tl.load(starts + sequence) > 0), other=0.0)
    offset = tl.load(offsets + sequence) + tl.zeros([1, 1], tl.int64)
    for index in range(tl.load(counts + sequence).to(tl.int32)):
        token = offset + index
        query, key, value, strength, log_decay = _load_tokens(
            mixed, ba, decay_rates, step_biases, token, token >= 0, head, columns,
            HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM, TILE_K,
        )  # fmt: skip
        state *= tl.exp(log_decay)
        state += tl.trans(key) * (strength * (value - tl.sum(tl.trans(key) * state, 0)[None, :]))
        read = tl.sum(tl.trans(query) * state, 0)[None, :].to(result.dtype.element_ty)
        tl.store(result + (token * HEADS + head) * VALUE_DIM + columns, read, mask=columns < VALUE_DIM)
    tl.store(state_at, state, mask=in_state)


@triton.constexpr_function
def _log2(size):
    return size.bit_length() - 1


@triton.jit
def _invert_unit_lower(lower, SIZE: tl.constexpr, PRECISION: tl.constexpr):
    """The inverse of 1 + `lower` below its diagonal, from those of ever larger blocks on the diagonal."""
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows == columns + 1) & (rows % 2 == 1), -lower, 0.0))
    for level in tl.static_range(1, _log2(SIZE)):
        corners = tl.where(((rows ^ columns) >> level == 1) & (rows > columns), lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _block_at(
    blocks, tokens, head, HEADS: tl.constexpr, TILE_K: tl.constexpr, ALL_V: tl.constexpr, BLOCK: tl.constexpr
):
    """Where each token's faded query, faded key, recalling key, solved value and overlaps begin."""
    queries = blocks + (tokens * HEADS + head) * (3 * TILE_K + ALL_V + BLOCK)
    return queries, queries + TILE_K, queries + 2 * TILE_K, queries + 3 * TILE_K, queries + 3 * TILE_K + ALL_V


@triton.jit(do_not_specialize=["offsets", "counts"])
def _delta_block_kernel(
    mixed, ba, decay_rates, step_biases, blocks, decays, offsets, counts,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TILE_K: tl.constexpr, ALL_V: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The part of `delta_net._delta_rule` that needs no state, so that all blocks of tokens run at once."""
    first, head, sequence = tl.program_id(0) * BLOCK, tl.program_id(1), tl.program_id(2)
    count = tl.load(counts + sequence).to(tl.int32)
    if first >= count:
        return
    rows, others = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    dims, columns = tl.arange(0, TILE_K)[None, :], tl.arange(0, ALL_V)[None, :]
    first_token, real = tl.load(offsets + sequence) + first, first + rows < count
    query, key, value, strength, log_decay = _load_tokens(
        mixed, ba, decay_rates, step_biases, first_token + rows, real, head, columns,
        HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM, TILE_K,
    )  # fmt: skip
    dtype: tl.constexpr = blocks.dtype.element_ty
    queries, keys, recallers, values, overlaps = _block_at(
        blocks, first_token + rows, head, HEADS, TILE_K, ALL_V, BLOCK
    )
    elapsed, total = tl.sum(tl.where(others <= rows, tl.trans(log_decay), 0.0), 1)[:, None], tl.sum(log_decay)
    tl.store(decays + first_token * HEADS + head, tl.exp(total))
    tl.store(queries + dims, (query * tl.exp(elapsed)).to(dtype), mask=real)
    tl.store(keys + dims, (key * tl.exp(tl.minimum(total - elapsed, 0.0))).to(dtype), mask=real)
    between = tl.exp(tl.where(others <= rows, elapsed - tl.trans(elapsed), -float("inf")))
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    tl.store(overlaps + others, (between * tl.dot(query, tl.trans(key), input_precision="ieee")).to(dtype), mask=real)
    lower = strength * between * tl.dot(key, tl.trans(key), input_precision="ieee")
    solver = _invert_unit_lower(lower, BLOCK, "ieee" if dtype == tl.float32 else "tf32") * tl.trans(strength)
    tl.store(values + columns, tl.dot(solver.to(dtype), value, input_precision="ieee").to(dtype), mask=real)
    faded_solver = (solver * tl.trans(tl.exp(elapsed))).to(dtype)
    tl.store(recallers + dims, tl.dot(faded_solver, key, input_precision="ieee").to(dtype), mask=real)


@triton.jit(do_not_specialize=["slots", "offsets", "starts", "counts"])
def _delta_chunk_kernel(
    blocks, decays, states, result, slots, offsets, starts, counts,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TILE_K: tl.constexpr, TILE_V: tl.constexpr, ALL_V: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Takes the state from block to block. It is transposed, since only a left operand can stay in registers."""
    sequence, head = tl.program_id(2), tl.program_id(1)
    count = tl.load(counts + sequence).to(tl.int32)
    if count == 0:  # a graph's padding
        return
    dims, columns = tl.arange(0, TILE_K), tl.program_id(0) * TILE_V + tl.arange(0, TILE_V)[:, None]
    state_at = states + ((tl.load(slots + sequence) * HEADS + head) * KEY_DIM + dims[None, :]) * VALUE_DIM + columns
    in_state = (dims < KEY_DIM)[None, :] & (columns < VALUE_DIM)
    state = tl.load(state_at, mask=in_state & (tl.load(starts + sequence) > 0), other=0.0)
    offset, members = tl.load(offsets + sequence), tl.arange(0, BLOCK)
    dtype: tl.constexpr = blocks.dtype.element_ty
    for first in range(0, count, BLOCK):
        tokens, real = offset + first + members[None, :], first + members[None, :] < count
        queries, keys, recallers, values, overlaps = _block_at(blocks, tokens, head, HEADS, TILE_K, ALL_V, BLOCK)
        decay, narrow = tl.load(decays + (offset + first) * HEADS + head), state.to(dtype)
        recalled = tl.dot(narrow, tl.load(recallers + dims[:, None], mask=real, other=0.0), input_precision="ieee")
        read = tl.dot(narrow, tl.load(queries + dims[:, None], mask=real, other=0.0), input_precision="ieee")
        written = (tl.load(values + columns, mask=real, other=0.0).to(tl.float32) - recalled).to(dtype)
        faded_keys = tl.trans(tl.load(keys + dims[:, None], mask=real, other=0.0))
        state = tl.dot(written, faded_keys, state * decay, input_precision="ieee")
        read = tl.dot(written, tl.load(overlaps + members[:, None], mask=real, other=0.0), read, input_precision="ieee")
        tl.store(result + (tokens * HEADS + head) * VALUE_DIM + columns, read.to(dtype), real & (columns < VALUE_DIM))
    tl.store(state_at, state, mask=in_state)


def _advance_chunks(tensors: Sequence[Tensor], chunks: Sequence[Tensor], max_count: int, sizes: dict[str, int]) -> None:
    """`tensors` and `chunks` are as `_delta_token_kernel` takes them."""
    (mixed, *gates, state, result), (_, offsets, _, counts) = tensors, chunks
    num_heads, value_dim = result.shape[1:]
    block, value_tile, num_warps, num_stages = _FLOAT32_CHUNK_TILES if mixed.dtype == torch.float32 else _CHUNK_TILES
    all_values = max(value_tile, triton.next_power_of_2(value_dim))
    blocks = mixed.new_empty((len(mixed), num_heads, 3 * sizes["TILE_K"] + all_values + block))
    decays = mixed.new_empty((len(mixed), num_heads), dtype=torch.float32)
    sizes = sizes | {"ALL_V": all_values, "BLOCK": block}
    _delta_block_kernel[triton.cdiv(max_count, block), num_heads, len(counts)](
        mixed, *gates, blocks, decays, offsets, counts, **sizes, num_warps=num_warps
    )
    del sizes["KEY_HEADS"]
    _delta_chunk_kernel[triton.cdiv(value_dim, value_tile), num_heads, len(counts)](
        blocks, decays, state, result, *chunks, **sizes, TILE_V=value_tile, num_warps=num_warps, num_stages=num_stages
    )


def delta_net(
    weights: DeltaNetWeights,
    batch: RecurrentBatch,
    qkv: Tensor,
    ba: Tensor,
    conv: Tensor,
    state: Tensor,
    uses_tensor_cores: bool,
) -> Tensor:
    (_, num_heads, key_dim, value_dim), (_, past, channels), layout = state.shape, conv.shape, batch.layout
    mixed, result = qkv.new_empty(qkv.shape), qkv.new_empty((len(qkv), num_heads, value_dim))
    if len(batch.slots) > layout.num_decodes + len(batch.chunks):  # in a graph, no sequence has the padding tokens
        result.zero_()
    columns = batch.slots, layout.offsets, layout.starts, layout.counts
    channel_tiles, value_tiles = triton.cdiv(channels, _CHANNEL_TILE), triton.cdiv(value_dim, _VALUE_TILE)
    conv_sizes = {
        "ROW": qkv.stride(0),
        "CHANNELS": channels,
        "PAST": past,
        "TILE_P": triton.next_power_of_2(past),
        "TILE_C": _CHANNEL_TILE,
    }
    rule_tensors = mixed, ba, weights.decay_rates, weights.step_biases, state, result
    rule_sizes = {
        "HEADS": num_heads,
        "KEY_HEADS": (channels - num_heads * value_dim) // (2 * key_dim),
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "TILE_K": max(16, triton.next_power_of_2(key_dim)),
    }
    token_options = rule_sizes | {"TILE_V": _VALUE_TILE, "num_warps": 8}
    if count := layout.num_decodes:
        _conv_kernel[1, channel_tiles, count](qkv, weights.conv, conv, mixed, *columns, TILE_T=1, **conv_sizes)
        _delta_token_kernel[count, num_heads, value_tiles](*rule_tensors, *columns, **token_options)
    if num_chunks := len(batch.slots) - count:
        chunks, tile = [column[count:] for column in columns], max(_BLOCK, triton.next_power_of_2(past))
        _conv_kernel[triton.cdiv(layout.max_count, tile), channel_tiles, num_chunks](
            qkv, weights.conv, conv, mixed, *chunks, TILE_T=tile, **conv_sizes
        )
        if uses_tensor_cores and not batch.by_token:
            _advance_chunks(rule_tensors, chunks, layout.max_count, rule_sizes)
        else:
            _delta_token_kernel[num_chunks, num_heads, value_tiles](*rule_tensors, *chunks, **token_options)
    return result
