"""Matrices in FP8, with a scale for each row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from stallwatch.engine.kernels import fused

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
MIN_PEAK = 1e-12
Quantise = Callable[[Tensor, bool], tuple[Tensor, Tensor]]
"""As `quantise`."""


@dataclass(frozen=True)
class Fp8Matrix:
    values: Tensor
    scales: Tensor
    """[rows, 1] in float32."""

    def __len__(self) -> int:
        return len(self.values)

    def dequantised(self) -> Tensor:
        return self.values.float() * self.scales


def quantise(rows: Tensor, gates: bool = False) -> tuple[Tensor, Tensor]:
    """The values in FP8, and the scales [rows, 1] that they are to be multiplied by. `gates`: of `fused.gate(rows)`."""
    wide = fused.gate(rows.float()) if gates else rows.float()
    scales = wide.abs().amax(1, keepdim=True).clamp_(min=MIN_PEAK) / FP8_MAX
    return narrow(wide, scales), scales


def narrow(values: Tensor, scales: Tensor) -> Tensor:
    return (values / scales).clamp_(-FP8_MAX, FP8_MAX).to(FP8).contiguous()


class Fp8Linear:
    """Rounds each token's inputs to FP8 too. With scales by row, only a product in bfloat16 works on every card."""

    def __init__(self, matrix: Fp8Matrix, bias: Tensor | None, quantise: Quantise) -> None:
        self._columns, self._scales = matrix.values.T, matrix.scales.view(1, -1)
        self._bias = None if bias is None else bias.bfloat16()
        self._quantise = quantise

    def __call__(self, x: Tensor, gates: bool = False) -> Tensor:
        """`gates` multiplies `fused.gate(x)`, which then never goes to memory in 16 bits."""
        inputs, scales = self._quantise(x, gates)
        product = torch._scaled_mm(
            inputs, self._columns, scales, self._scales, bias=self._bias, out_dtype=torch.bfloat16
        )
        return product.to(x.dtype)
