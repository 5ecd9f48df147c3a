"""The steps of `fused.py` as one Triton kernel each. At batch 1 a launch costs more than the work that it does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GATE_TILE = 1024


@triton.jit
def _add_and_norm_kernel(
    x, delta, weight, result, eps, ADDS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
):  # fmt: skip
    columns = tl.arange(0, TILE)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + at, mask=real, other=0.0)
    if ADDS:
        row = (row.to(tl.float32) + tl.load(delta + at, mask=real, other=0.0).to(tl.float32)).to(row.dtype)
        tl.store(x + at, row, mask=real)
    wide = row.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + eps)
    tl.store(result + at, (normed * tl.load(weight + columns, mask=real).to(tl.float32)).to(row.dtype), mask=real)


@triton.jit
def _store(at, head, mask):
    """Into a cache of bytes goes FP8 (e4m3), rounded to even. Cards before 8.9 have no instruction for that."""
    if at.dtype.element_ty == tl.uint8:
        wide = head.to(tl.float32)
        size = tl.minimum(tl.abs(wide), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last digit is worth 2**-9
        code = tl.where(wide != wide, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        tl.store(at, (code | (wide.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8), mask=mask)
    else:
        tl.store(at, head, mask=mask)


@triton.jit(do_not_specialize=["slots"])
def _rotate_and_store_kernel(
    heads, rotation, slots, queries, keys, values,
    ROTATES: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    TILE_H: tl.constexpr, TILE_D: tl.constexpr,
):  # fmt: skip
    """A program has one token, and one KV head with all its query heads."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    members, dims = tl.arange(0, TILE_H), tl.arange(0, TILE_D)
    group = HEADS // KV_HEADS
    in_head, in_group = dims < DIM, (members < group)[:, None] & (dims < DIM)[None, :]
    heads += token * (HEADS + 2 * KV_HEADS) * DIM
    query_at, key_at = (kv_head * group + members)[:, None] * DIM, (HEADS + kv_head) * DIM
    query = tl.load(heads + query_at + dims[None, :], mask=in_group)
    key = tl.load(heads + key_at + dims, mask=in_head)
    if ROTATES:
        partners = (dims + DIM // 2) % DIM
        cos = tl.load(rotation + token * 2 * DIM + dims, mask=in_head).to(tl.float32)
        sin = tl.load(rotation + (token * 2 + 1) * DIM + dims, mask=in_head).to(tl.float32)
        query_partner = tl.load(heads + query_at + partners[None, :], mask=in_group).to(tl.float32)
        key_partner = tl.load(heads + key_at + partners, mask=in_head).to(tl.float32)
        query = (query.to(tl.float32) * cos[None, :] + query_partner * sin[None, :]).to(query.dtype)
        key = (key.to(tl.float32) * cos + key_partner * sin).to(key.dtype)
    tl.store(queries + token * HEADS * DIM + query_at + dims[None, :], query, mask=in_group)
    slot_at = (tl.load(slots + token) * KV_HEADS + kv_head) * DIM + dims
    _store(keys + slot_at, key, in_head)
    _store(values + slot_at, tl.load(heads + key_at + KV_HEADS * DIM + dims, mask=in_head), in_head)


@triton.jit
def _gate_kernel(gates_and_ups, result, WIDTH: tl.constexpr, TILE: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    row, real = gates_and_ups + token * 2 * WIDTH + columns, columns < WIDTH
    gates, ups = tl.load(row, mask=real).to(tl.float32), tl.load(row + WIDTH, mask=real).to(tl.float32)
    tl.store(result + token * WIDTH + columns, (gates * tl.sigmoid(gates) * ups).to(result.dtype.element_ty), mask=real)


def add_and_norm(x: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    result, tile = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    _add_and_norm_kernel[(len(x),)](
        x, x if delta is None else delta, weight, result, eps,
        ADDS=delta is not None, WIDTH=x.shape[1], TILE=tile, num_warps=min(max(tile // 512, 1), 16),
    )  # fmt: skip
    return result


def rotate_and_store(heads: Tensor, rotation: Tensor | None, slots: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    num_kv_heads, dim = keys.shape[2:]
    num_heads = heads.shape[1] - 2 * num_kv_heads
    queries = heads.new_empty((len(heads), num_heads, dim))
    if keys.dtype == torch.float8_e4m3fn:
        keys, values = keys.view(torch.uint8), values.view(torch.uint8)
    _rotate_and_store_kernel[len(heads), num_kv_heads](
        heads, heads if rotation is None else rotation, slots, queries, keys, values,
        ROTATES=rotation is not None, HEADS=num_heads, KV_HEADS=num_kv_heads, DIM=dim,
        TILE_H=triton.next_power_of_2(num_heads // num_kv_heads), TILE_D=triton.next_power_of_2(dim), num_warps=2,
    )  # fmt: skip
    return queries


def gate(gates_and_ups: Tensor) -> Tensor:
    num_tokens, width = len(gates_and_ups), gates_and_ups.shape[1] // 2
    result = gates_and_ups.new_empty((num_tokens, width))
    _gate_kernel[num_tokens, triton.cdiv(width, _GATE_TILE)](gates_and_ups, result, WIDTH=width, TILE=_GATE_TILE)
    return result
