"""Matrix products, in the form that is fastest for the device and dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]
LinearFactory = Callable[[Tensor, Tensor | None], Linear]
_WIDEN_ROWS = 2048


def plain_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return functools.partial(F.linear, weight=weight, bias=bias)


def widening_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """For CPUs without 16-bit arithmetic, where more than a few rows are several times faster in float32."""

    def multiply(x: Tensor) -> Tensor:
        if len(x) <= 2:
            return F.linear(x, weight, bias)
        wide = x.float()
        product = torch.cat([F.linear(wide, block.float()) for block in weight.split(_WIDEN_ROWS)], dim=-1)  # type: ignore[no-untyped-call]
        return (product if bias is None else product + bias).to(x.dtype)

    return multiply
