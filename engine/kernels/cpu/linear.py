"""Matrix products of float32 activations with weights that are packed once for `matmul.c`."""

from __future__ import annotations

from collections.abc import Callable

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


def packed_linear(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype, rounds_inputs: bool = False
) -> Callable[[Tensor], Tensor]:
    """Keeps the weights in `dtype`. `rounds_inputs` allows the processor's bfloat16 dot product, if it has one."""
    num_columns, depth = weight.shape
    panels, num_pairs = _pack(weight, dtype), -(-depth // 2)
    can_dot = rounds_inputs and dtype == torch.bfloat16 and has_bfloat16_dot()

    def multiply(x: Tensor) -> Tensor:
        x = F.pad(x, (0, 1)) if depth % 2 else x.contiguous()
        num_rows = x.shape[0]
        product, rounded, format_ = x.new_empty((num_rows, num_columns)), None, _FORMATS[dtype]
        if can_dot and num_rows >= _MIN_DOT_ROWS:
            rounded, format_ = x.new_empty(x.shape, dtype=torch.bfloat16), _BFLOAT16_DOT
        launch("matmul", x, panels, bias, product, rounded, num_rows, num_pairs, num_columns, format_)
        return product

    return multiply


def _pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    width = constant("panel_width")
    padding = (0, weight.shape[1] % 2, 0, -len(weight) % width)
    narrow = (F.pad(weight, padding) if any(padding) else weight).to(dtype).contiguous()
    if dtype == torch.bfloat16:  # a column's weights for two inputs stay together
        narrow = narrow.view(torch.int32)
    panels = narrow.view(-1, width, narrow.shape[1]).transpose(1, 2)
    return huge_page_empty(panels.shape, panels.dtype).copy_(panels)
