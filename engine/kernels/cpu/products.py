"""The C kernels of `kernels/products.py`, for float32 activations."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from stallwatch.engine.kernels.cpu.launch import Argument, launch
from stallwatch.engine.kernels.cpu.linear import PackedLinear
from stallwatch.engine.kernels.cpu.memory import huge_page_empty
from stallwatch.engine.kernels.four_bit import FourBitMatrix, Panels, to_panels
from stallwatch.engine.kernels.linear import Linear, LinearFactory
from stallwatch.engine.kernels.products import (
    GroupedLinear,
    Matrix,
    Products,
    Routing,
    SigmoidGate,
    all_are,
    one_by_one,
)

_SCALE_FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.uint8: 3}


class CpuProducts(Products):
    def __init__(self, allows_8_bits: bool = False) -> None:
        """`allows_8_bits`: the inputs of 4-bit products may be rounded so far, where that is faster."""
        self._allows_8_bits = allows_8_bits

    def four_bit_linear(self, matrix: FourBitMatrix, bias: Tensor | None) -> Linear:
        return functools.partial(_multiply_4_bits, to_panels([matrix], huge_page_empty), bias, self._allows_8_bits)

    def grouped_linear(self, matrices: Sequence[Matrix], biases: Tensor | None, plain: LinearFactory) -> GroupedLinear:
        if all_are(matrices, FourBitMatrix):
            panels = to_panels(matrices, huge_page_empty)
            return functools.partial(_multiply_grouped_4_bits, panels, biases, self._allows_8_bits)
        experts = self.experts(matrices, biases, plain)
        if not all_are(experts, PackedLinear) or experts[0].depth % 2:  # its kernel takes two inputs a step
            return one_by_one(experts)
        addresses = torch.tensor([expert.panels.data_ptr() for expert in experts])
        return functools.partial(_multiply_grouped, experts, addresses, biases)

    def route(self, scores: Tensor, per_token: int, renormalises: bool, expert_scales: Tensor | None) -> Routing:
        num_tokens, count = scores.shape
        shares = scores.new_empty((num_tokens, per_token))
        chosen, order, starts = (torch.empty(n, dtype=torch.int64) for n in (shares.shape, shares.numel(), count + 1))
        launch("route", scores, expert_scales, shares, chosen, order, starts, *scores.shape, per_token, renormalises)
        return Routing(shares, chosen, order, starts)

    def combine(self, results: Tensor, routing: Routing, shared: tuple[Tensor, Tensor] | None = None) -> Tensor:
        total = results.new_empty((len(routing.shares), results.shape[1]))
        launch(
            "combine", results, routing.shares, *shared or (None, None), total, *routing.shares.shape, total.shape[1]
        )
        return total

    def sigmoid_gate(self, gate: SigmoidGate, gates_and_ups: Tensor) -> Tensor:
        result = gates_and_ups.new_empty((len(gates_and_ups), gates_and_ups.shape[1] // 2))
        launch("sigmoid_gate", gates_and_ups, result, *result.shape, *map(float, gate))
        return result


def _multiply_4_bits(panels: Panels, bias: Tensor | None, allows_8_bits: bool, x: Tensor) -> Tensor:
    product = x.new_empty((len(x), panels.num_rows))
    launch("four_bit_matmul", *_four_bit_args(panels, bias, x.contiguous(), product), allows_8_bits)
    return product


def _multiply_grouped_4_bits(
    panels: Panels, biases: Tensor | None, allows_8_bits: bool, x: Tensor, routing: Routing
) -> Tensor:
    grouping, (sorted_x, sorted_y, product) = _grouping(x, routing, x.shape[1], panels.num_rows)
    launch("grouped_four_bit_matmul", *grouping, *_four_bit_args(panels, biases, sorted_x, sorted_y), allows_8_bits)
    return product


def _multiply_grouped(
    experts: Sequence[PackedLinear], addresses: Tensor, biases: Tensor | None, x: Tensor, routing: Routing
) -> Tensor:
    grouping, (sorted_x, _, product) = _grouping(x, routing, experts[0].depth, experts[0].num_columns)
    format_, rounded = experts[0].format_for(sorted_x[: len(routing.shares)])  # no expert has more rows
    launch("grouped_matmul", *grouping, addresses, biases, rounded, format_)
    return product


def _four_bit_args(panels: Panels, bias: Tensor | None, x: Tensor, product: Tensor) -> tuple[Argument, ...]:
    width, group_size = panels.width, panels.group_size
    rounded = x.new_empty((len(x), width // 2 + 2 * width // group_size), dtype=torch.int32)
    tensors = x, panels.words, panels.scales, panels.zeros, panels.columns, bias, product, rounded
    return *tensors, *x.shape, width, panels.num_rows, group_size, _SCALE_FORMATS[panels.scales.dtype]


def _grouping(x: Tensor, routing: Routing, width: int, num_rows: int) -> tuple[tuple[Argument, ...], list[Tensor]]:
    """The fields of `struct grouping`, and its `sorted_x`, `sorted_y` and `y`."""
    num_pairs = len(routing.order)
    buffers = [x.new_empty((num_pairs, size)) for size in (width, num_rows, num_rows)]
    sizes = len(routing.starts) - 1, num_pairs, num_pairs // len(x), width, num_rows
    return (x.contiguous(), routing.order, routing.starts, *buffers, *sizes), buffers
