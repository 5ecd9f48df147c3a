"""The Triton kernels of `products.py`. None of their sizes depends on a value, so graphs can record them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from stallwatch.engine.kernels import four_bit, fp8
from stallwatch.engine.kernels.four_bit import FourBitMatrix, to_panels
from stallwatch.engine.kernels.fp8 import Fp8Matrix
from stallwatch.engine.kernels.linear import Linear, LinearFactory
from stallwatch.engine.kernels.products import GroupedLinear, Matrix, Products, Routing, SigmoidGate, all_are

_PANEL = tl.constexpr(four_bit.PANEL)
_SYMMETRIC_ZERO = tl.constexpr(four_bit.SYMMETRIC_ZERO)
_FP8_MAX, _MIN_PEAK = tl.constexpr(fp8.FP8_MAX), tl.constexpr(fp8.MIN_PEAK)
_GATE_TILE = 1024
_FEW_PAIRS = 32  # an expert


@triton.jit
def _quantise_kernel(x, result, scales, GATES: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    real = columns < WIDTH
    if GATES:
        gates = tl.load(x + token * 2 * WIDTH + columns, mask=real, other=0.0).to(tl.float32)
        ups = tl.load(x + (token * 2 + 1) * WIDTH + columns, mask=real, other=0.0).to(tl.float32)
        row = gates * tl.sigmoid(gates) * ups
    else:
        row = tl.load(x + token * WIDTH + columns, mask=real, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row), 0), _MIN_PEAK) / _FP8_MAX
    tl.store(scales + token, scale)
    tl.store(result + token * WIDTH + columns, (row / scale).to(tl.float8e4nv), mask=real)


@triton.jit
def _route_kernel(
    scores, expert_scales, shares, chosen,
    RENORMALISES: tl.constexpr, EXPERTS: tl.constexpr, PER_TOKEN: tl.constexpr,
    TILE_E: tl.constexpr, TILE_P: tl.constexpr,
):  # fmt: skip
    token, experts, places = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_E), tl.arange(0, TILE_P)
    row = tl.load(scores + token * EXPERTS + experts, mask=experts < EXPERTS, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, 0))
    # A graph's padding may be NaN, and must still choose experts that exist.
    left = tl.where(experts < EXPERTS, tl.where(weights == weights, weights, 0.0), -1.0)
    best_weights, best = tl.zeros([TILE_P], tl.float32), tl.zeros([TILE_P], tl.int32)
    for place in range(PER_TOKEN):
        weight = tl.max(left, 0)
        expert = tl.min(tl.where(left == weight, experts, TILE_E), 0)
        best_weights, best = tl.where(places == place, weight, best_weights), tl.where(places == place, expert, best)
        left = tl.where(experts == expert, -1.0, left)
    best_weights /= tl.sum(best_weights, 0) if RENORMALISES else tl.sum(weights, 0)
    if expert_scales is not None:
        best_weights *= tl.load(expert_scales + best).to(tl.float32)
    tl.store(shares + token * PER_TOKEN + places, best_weights, mask=places < PER_TOKEN)
    tl.store(chosen + token * PER_TOKEN + places, best, mask=places < PER_TOKEN)


@triton.jit
def _sigmoid_gate_kernel(gates_and_ups, result, slope, cubic, limit, offset, WIDTH: tl.constexpr, TILE: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    row, real = gates_and_ups + token * 2 * WIDTH + columns, columns < WIDTH
    gates, ups = tl.load(row, mask=real).to(tl.float32), tl.load(row + WIDTH, mask=real).to(tl.float32)
    gates = tl.where(gates > limit, limit, gates)  # unlike a minimum, this keeps NaN
    ups = tl.where(ups > limit, limit, tl.where(ups < -limit, -limit, ups))
    gated = gates * tl.sigmoid(gates * (slope + cubic * gates * gates)) * (ups + offset)
    tl.store(result + token * WIDTH + columns, gated.to(result.dtype.element_ty), mask=real)


@triton.jit
def _find_tile(starts, tile, EXPERTS: tl.constexpr, TILE_E: tl.constexpr, TILE_M: tl.constexpr):
    """Each expert's pairs fill tiles of their own. Returns this one's expert and its span, empty past the last."""
    experts = tl.arange(0, TILE_E)
    firsts = tl.load(starts + experts, mask=experts < EXPERTS, other=0).to(tl.int32)
    stops = tl.load(starts + experts + 1, mask=experts < EXPERTS, other=0).to(tl.int32)
    counts = (stops - firsts + TILE_M - 1) // TILE_M
    place = tile - (tl.cumsum(counts, 0) - counts)
    is_own = (place >= 0) & (place < counts)
    expert = tl.sum(tl.where(is_own, experts, 0), 0)
    return expert, tl.sum(tl.where(is_own, firsts + place * TILE_M, 0), 0), tl.sum(tl.where(is_own, stops, 0), 0)


@triton.jit
def _load_4_bits(
    words, scales, zeros, panels, lanes, step,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """[TILE_K, TILE_N] in float32. A tile lies within one group."""
    word_rows = step * (TILE_K // 8) + tl.arange(0, TILE_K // 8)
    packed = tl.load(words + (panels[None, :] * (WIDTH // 8) + word_rows[:, None]) * _PANEL + lanes[None, :])
    codes = tl.reshape((packed[:, None, :] >> (4 * tl.arange(0, 8))[None, :, None]) & 15, (TILE_K, TILE_N))
    group_at = (panels * (WIDTH // GROUP) + step * TILE_K // GROUP) * _PANEL + lanes
    scale = tl.load(scales + group_at)
    if scales.dtype.element_ty == tl.uint8:
        # A code's bits, moved to a float16's sign, lowest exponent bits and first mantissa bit, are 2 ** -14 of it.
        halves = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.uint16).to(tl.float16, bitcast=True)
        values = halves.to(tl.float32) * 16384.0 * (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)[None, :]
    elif zeros is None:
        values = (codes - _SYMMETRIC_ZERO).to(tl.float32) * scale.to(tl.float32)[None, :]
    else:
        values = (codes - tl.load(zeros + group_at).to(tl.int32)[None, :]).to(tl.float32) * scale.to(tl.float32)[
            None, :
        ]
    return values


@triton.jit(do_not_specialize=["num_pairs", "pairs_a_row"])
def _matmul_kernel(
    x, weights, scales, zeros, sources, biases, order, starts, result, num_pairs, pairs_a_row,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, X_WIDTH: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
    TILE_E: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """A program has a tile of one expert's pairs, and a tile of its rows. `GROUP` is 0 unless the weights are 4-bit."""
    row_tiles: tl.constexpr = (ROWS + TILE_N - 1) // TILE_N
    tile, rows = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * TILE_N + tl.arange(0, TILE_N)
    if order is None:
        expert, first, stop = tile * 0, tile * TILE_M, num_pairs
    else:
        expert, first, stop = _find_tile(starts, tile, EXPERTS, TILE_E, TILE_M)
    if first < stop:
        places = first + tl.arange(0, TILE_M)
        pairs = tl.minimum(places, stop - 1).to(tl.int64)  # the last one fills the tile, so loads need no mask
        if order is not None:
            pairs = tl.load(order + pairs)
        own_rows, columns = tl.minimum(rows, ROWS - 1), tl.arange(0, TILE_K)
        inputs_at = x + (pairs // pairs_a_row)[:, None] * X_WIDTH
        expert_rows = expert.to(tl.int64) * ROWS + own_rows
        if GROUP:  # in whole panels, which lets the loads be vectors
            num_panels: tl.constexpr = (ROWS + _PANEL - 1) // _PANEL
            panels = expert.to(tl.int64) * num_panels + tl.minimum(rows // _PANEL, num_panels - 1)
        total = tl.zeros([TILE_M, TILE_N], tl.float32)
        for step in range((WIDTH + TILE_K - 1) // TILE_K):
            real = columns < WIDTH - step * TILE_K
            taken = step * TILE_K + columns
            if sources is not None:
                taken = tl.load(sources + expert * WIDTH + taken)
            inputs = tl.load(inputs_at + taken[None, :], mask=real[None, :], other=0.0)
            if GROUP:
                values = _load_4_bits(weights, scales, zeros, panels, rows % _PANEL, step, WIDTH, GROUP, TILE_N, TILE_K)
            else:
                at = expert_rows[None, :] * WIDTH + step * TILE_K + columns[:, None]
                values = tl.load(weights + at, mask=real[:, None], other=0.0)
            total = tl.dot(inputs, values.to(inputs.dtype), total, input_precision="ieee")
        if not GROUP and scales is not None:
            total *= tl.load(scales + expert_rows)[None, :]
        if biases is not None:
            total += tl.load(biases + expert_rows).to(tl.float32)[None, :]
        is_real = (places < stop)[:, None] & (rows < ROWS)[None, :]
        tl.store(result + pairs[:, None] * ROWS + rows[None, :], total.to(result.dtype.element_ty), mask=is_real)


@dataclass(frozen=True)
class _Stack:
    """Matrices of one shape, as `_matmul_kernel` takes them."""

    weights: Tensor
    num_rows: int
    scales: Tensor | None = None
    zeros: Tensor | None = None
    columns: Tensor | None = None
    group_size: int = 0


def _stack(matrices: Sequence[Matrix]) -> _Stack:
    num_rows = len(matrices[0])
    if all_are(matrices, FourBitMatrix):
        panels = to_panels(matrices)
        return _Stack(panels.words, num_rows, panels.scales, panels.zeros, panels.columns, panels.group_size)
    if all_are(matrices, Fp8Matrix):
        values = torch.stack([each.values.view(torch.uint8) for each in matrices]).view(fp8.FP8)
        return _Stack(values, num_rows, torch.stack([each.scales for each in matrices]))
    assert all_are(matrices, Tensor)
    return _Stack(torch.stack(list(matrices)), num_rows)


def _multiply(stack: _Stack, biases: Tensor | None, x: Tensor, routing: Routing | None = None) -> Tensor:
    count, num_pairs = len(stack.weights), len(routing.order) if routing else len(x)
    columns = stack.columns
    if columns is not None and count == 1:  # once for all programs, whose loads then stay vectors
        x, columns = x.index_select(1, columns[0]), None
    # Only two shapes of tile, so that start-up's smallest and largest step compile all that there are.
    tile_m, tile_n = (16, 32) if num_pairs <= _FEW_PAIRS * count else (64, 64)
    deepest = 32 if x.dtype == torch.float32 else 128 if tile_m == 16 else 64
    num_tiles = min(num_pairs, triton.cdiv(num_pairs, tile_m) + count - 1)
    result = x.new_empty((num_pairs, stack.num_rows))
    _matmul_kernel[(num_tiles * triton.cdiv(stack.num_rows, tile_n),)](
        x.contiguous(), stack.weights, stack.scales, stack.zeros, columns, biases,
        routing and routing.order, routing and routing.starts, result, num_pairs, num_pairs // len(x),
        EXPERTS=count, ROWS=stack.num_rows, X_WIDTH=x.shape[1],
        WIDTH=x.shape[1] if columns is None else columns.shape[1], GROUP=stack.group_size,
        TILE_E=triton.next_power_of_2(count), TILE_M=tile_m, TILE_N=tile_n,
        TILE_K=min(stack.group_size or deepest, deepest), num_warps=4, num_stages=3,
    )  # fmt: skip
    return result


class TritonProducts(Products):
    def four_bit_linear(self, matrix: FourBitMatrix, bias: Tensor | None) -> Linear:
        return functools.partial(_multiply, _stack([matrix]), bias)

    def grouped_linear(self, matrices: Sequence[Matrix], biases: Tensor | None, plain: LinearFactory) -> GroupedLinear:
        return functools.partial(_multiply, _stack(matrices), biases)

    def quantise_to_fp8(self, x: Tensor, gates: bool) -> tuple[Tensor, Tensor]:
        width = x.shape[1] // 2 if gates else x.shape[1]
        result, scales = x.new_empty((len(x), width), dtype=fp8.FP8), x.new_empty((len(x), 1), dtype=torch.float32)
        tile = triton.next_power_of_2(width)
        _quantise_kernel[(len(x),)](
            x.contiguous(), result, scales, GATES=gates, WIDTH=width, TILE=tile, num_warps=min(max(tile // 512, 1), 32)
        )
        return result, scales

    def choose(
        self, scores: Tensor, per_token: int, renormalises: bool, expert_scales: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        shape = (len(scores), per_token)
        shares, chosen = scores.new_empty(shape, dtype=torch.float32), scores.new_empty(shape, dtype=torch.int64)
        _route_kernel[(len(scores),)](
            scores, expert_scales, shares, chosen, RENORMALISES=renormalises, EXPERTS=scores.shape[1],
            PER_TOKEN=per_token, TILE_E=triton.next_power_of_2(scores.shape[1]),
            TILE_P=triton.next_power_of_2(per_token), num_warps=1,
        )  # fmt: skip
        return shares, chosen

    def sigmoid_gate(self, gate: SigmoidGate, gates_and_ups: Tensor) -> Tensor:
        num_rows, width = len(gates_and_ups), gates_and_ups.shape[1] // 2
        result, grid = gates_and_ups.new_empty((num_rows, width)), (num_rows, triton.cdiv(width, _GATE_TILE))
        _sigmoid_gate_kernel[grid](gates_and_ups, result, *map(float, gate), WIDTH=width, TILE=_GATE_TILE)
        return result
