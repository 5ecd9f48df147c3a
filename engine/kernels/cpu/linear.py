"""Matrix products of float32 activations with weights that are packed once for `matmul.c`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.kernels.cpu.launch import constant, launch
from stallwatch.engine.kernels.cpu.memory import huge_page_empty

_FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_BFLOAT16_DOT = 3
_MIN_DOT_ROWS = 4  # memory bounds fewer, so rounding them would gain nothing


def has_bfloat16_dot() -> bool:
    return bool(constant("has_bfloat16_dot"))


class PackedLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, rounds_inputs: bool = False) -> None:
        """Keeps the weights in `dtype`. `rounds_inputs` allows the processor's bfloat16 dot product, if it has one."""
        self.num_columns, self.depth = weight.shape
        self.panels, self._bias, self._format = _pack(weight, dtype), bias, _FORMATS[dtype]
        self._can_dot = rounds_inputs and dtype == torch.bfloat16 and has_bfloat16_dot()

    def __call__(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 1)) if self.depth % 2 else x.contiguous()
        (num_rows, depth), (format_, rounded) = x.shape, self.format_for(x)
        product = x.new_empty((num_rows, self.num_columns))
        launch("matmul", x, self.panels, self._bias, product, rounded, num_rows, depth // 2, self.num_columns, format_)
        return product

    def format_for(self, x: Tensor) -> tuple[int, Tensor | None]:
        """The kernel's format, and room for `x` in bfloat16 if it needs that."""
        if self._can_dot and x.shape[0] >= _MIN_DOT_ROWS:
            return _BFLOAT16_DOT, x.new_empty(x.shape, dtype=torch.bfloat16)
        return self._format, None


def _pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    width = constant("panel_width")
    padding = (0, weight.shape[1] % 2, 0, -len(weight) % width)
    narrow = (F.pad(weight, padding) if any(padding) else weight).to(dtype).contiguous()
    if dtype == torch.bfloat16:  # a column's weights for two inputs stay together
        narrow = narrow.view(torch.int32)
    panels = narrow.view(-1, width, narrow.shape[1]).transpose(1, 2)
    return huge_page_empty(panels.shape, panels.dtype).copy_(panels)
