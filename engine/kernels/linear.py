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


def packed_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """Float16 weights under float32 arithmetic: half the memory traffic, which is what bounds CPU decoding."""
    weight = weight.float()
    low, high = weight.aminmax()
    if max(-float(low), float(high)) > torch.finfo(torch.float16).max:
        return plain_linear(weight, bias)
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    operator = torch.ops.quantized.linear_dynamic_fp16.op

    def multiply(x: Tensor) -> Tensor:
        # torch would ask `packed` for overrides, and the C++ exception that answers costs as much as a small product.
        with torch._C.DisableTorchFunction():
            product: Tensor = operator(x, packed)
        return product

    return multiply


def can_pack() -> bool:
    """The operators are in a legacy namespace and need FBGEMM, so try them."""
    try:
        packed_linear(torch.ones(1, 1), None)(torch.ones(1, 1))
    except (AttributeError, RuntimeError):
        return False
    return True


def widening_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """For CPUs without 16-bit arithmetic, where more than a few rows are several times faster in float32."""

    def multiply(x: Tensor) -> Tensor:
        if len(x) <= 2:
            return F.linear(x, weight, bias)
        wide = x.float()
        product = torch.cat([F.linear(wide, block.float()) for block in weight.split(_WIDEN_ROWS)], dim=-1)  # type: ignore[no-untyped-call]
        return (product if bias is None else product + bias).to(x.dtype)

    return multiply
