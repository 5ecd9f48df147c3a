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
_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max


def plain_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return functools.partial(F.linear, weight=weight, bias=bias)


def packed_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """Float16 weights under float32 arithmetic: half the memory traffic, which is what bounds CPU decoding."""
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


def to_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The values in FP8, and the scales [rows, 1] that they are to be multiplied by."""
    wide = matrix.float()
    scales = wide.abs().amax(1, keepdim=True).clamp_(min=1e-12) / _FP8_MAX
    return _narrow(wide, scales), scales


def fits_fp8(weight: Tensor) -> bool:
    """cuBLAS takes only multiples of 16."""
    return all(size % 16 == 0 for size in weight.shape)


def fp8_linear(weight: Tensor, row_scales: Tensor, bias: Tensor | None) -> Linear:
    """Keeps the matrix in FP8, and rounds each token's inputs to FP8 too.

    The scales are applied afterwards, because only a product without them works on every card that has FP8.
    """
    narrow, column_scales = _narrow(weight.float(), row_scales).T, row_scales.T
    one = torch.ones((), device=weight.device)

    def multiply(x: Tensor) -> Tensor:
        inputs, token_scales = to_fp8(x)
        product = torch._scaled_mm(inputs, narrow, one, one, out_dtype=torch.float32)
        product = product.mul_(token_scales).mul_(column_scales)
        return (product if bias is None else product.add_(bias)).to(x.dtype)

    return multiply


def _narrow(values: Tensor, scales: Tensor) -> Tensor:
    return (values / scales).clamp_(-_FP8_MAX, _FP8_MAX).to(_FP8).contiguous()
