"""Matrix products of float32 activations with weights that are packed once for `matmul.c`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.kernels.cpu.launch import constant, launch
from stallwatch.engine.kernels.cpu.memory import huge_page_empty

_FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.int8: 4}
_DOT_FORMATS = {torch.bfloat16: 3, torch.int8: 5}
_PAIRS = {torch.bfloat16: torch.int32, torch.int8: torch.int16}
_ROUNDED_ROWS = 1024  # at a time, since a whole LM head in float32 can be gigabytes


def has_bfloat16_dot() -> bool:
    return bool(constant("has_bfloat16_dot"))


class PackedLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, rounds_inputs: bool = False) -> None:
        """Keeps the weights in `dtype`. `rounds_inputs` allows the processor's bfloat16 dot product, if it has one."""
        self.num_columns, self.depth = weight.shape
        self._can_dot = rounds_inputs and dtype in _DOT_FORMATS and has_bfloat16_dot()
        self._bias, self._format = bias, (_DOT_FORMATS if self._can_dot else _FORMATS)[dtype]
        self.panels = _pack(weight, dtype, in_pairs=self._can_dot or dtype == torch.bfloat16)

    def __call__(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 1)) if self.depth % 2 else x.contiguous()
        num_rows, num_pairs = x.shape[0], (self.depth + 1) // 2
        format_, rounded = self.format_for(x)
        product = x.new_empty((num_rows, self.num_columns))
        launch("matmul", x, self.panels, self._bias, product, rounded, num_rows, num_pairs, self.num_columns, format_)
        return product

    def format_for(self, x: Tensor) -> tuple[int, Tensor | None]:
        """The kernel's format, and room for `x` as pairs of bfloat16 if it needs that."""
        if self._can_dot:  # for one row too, or a token's result would depend on its batch
            return self._format, x.new_empty((x.shape[0], x.shape[1] // 2), dtype=torch.int32)
        return self._format, None


class Int8Linear:
    """Rounds the weights to 8 bits, with a scale for each row."""

    def __init__(self, weight: Tensor, bias: Tensor | None, rounds_inputs: bool = False) -> None:
        codes, self._scales = torch.empty_like(weight, dtype=torch.int8), torch.empty(len(weight))
        for first in range(0, len(weight), _ROUNDED_ROWS):
            rows = slice(first, first + _ROUNDED_ROWS)
            values = weight[rows].float()
            self._scales[rows] = (values.abs().amax(1) / 127).clamp_(min=1e-30)
            codes[rows] = (values / self._scales[rows, None]).round_()
        self._packed, self._bias = PackedLinear(codes, None, torch.int8, rounds_inputs), bias

    def __call__(self, x: Tensor) -> Tensor:
        product = self._packed(x).mul_(self._scales)
        return product if self._bias is None else product + self._bias


def _pack(weight: Tensor, dtype: torch.dtype, in_pairs: bool) -> Tensor:
    """`in_pairs`: a column's weights for two inputs stay together."""
    matrix = (F.pad(weight, (0, 1)) if weight.shape[1] % 2 else weight).to(dtype).contiguous()
    item = _PAIRS[dtype] if in_pairs else dtype
    num_items, width = matrix.shape[1] * dtype.itemsize // item.itemsize, constant("panel_width")
    panels = huge_page_empty((-(-len(matrix) // width), num_items, width), item)
    launch("pack_panels", matrix, panels, len(matrix), num_items, item.itemsize)
    return panels
