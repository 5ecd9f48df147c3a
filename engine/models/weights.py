"""Makes a rank's matrices and norms out of its tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.kernels.fused import Fused
from stallwatch.engine.kernels.linear import Linear, LinearFactory, fits_fp8, fp8_linear
from stallwatch.engine.loading.reader import WeightReader
from stallwatch.engine.model_config.spec import ModelSpec

Norm = Callable[[Tensor], Tensor]
AddAndNorm = Callable[[Tensor, Tensor | None], Tensor]
"""Adds its second argument to the first in place, and returns the norm of the sum."""


class Weights:
    """Tensors are read as the layers ask for them, so a repacked matrix never exists twice for long."""

    def __init__(
        self, reader: WeightReader, make_linear: LinearFactory, fused: Fused, multiplies_fp8: bool = False
    ) -> None:
        self._reader = reader
        self.make_linear = make_linear
        self.fused = fused
        self._multiplies_fp8 = multiplies_fp8

    def __contains__(self, name: str) -> bool:
        return name in self._reader

    def tensor(self, name: str) -> Tensor:
        return self._reader.read(name)[0]

    def linear(self, name: str) -> Linear:
        weight, row_scales = self._reader.read(name)
        if self._multiplies_fp8 and row_scales is not None and fits_fp8(weight):
            return fp8_linear(weight, row_scales, self._bias(name))
        return self.make_linear(weight, self._bias(name))

    def norm(self, name: str, spec: ModelSpec) -> Norm:
        weight, bias, eps = self.tensor(name), self._bias(name), spec.norm_eps
        shape = weight.shape[-1:]
        if spec.norm == "rms_plus_one":  # in 16 bits, the sum would lose most of the weight
            weight = weight.float() + 1
            return lambda x: torch.rms_norm(x.float(), shape, weight, eps).to(x.dtype)
        if spec.norm == "rms":
            return lambda x: torch.rms_norm(x, shape, weight, eps)
        if weight.dim() == 2:  # a row for each head
            return lambda x: F.layer_norm(x, shape, eps=eps) * weight
        return lambda x: F.layer_norm(x, shape, weight, bias, eps)

    def add_and_norm(self, name: str, spec: ModelSpec) -> AddAndNorm:
        if spec.norm == "rms":
            kernel, weight, eps = self.fused.add_and_norm, self.tensor(name), spec.norm_eps
            return lambda x, delta: kernel(x, delta, weight, eps)
        norm = self.norm(name, spec)
        return lambda x, delta: norm(x if delta is None else x.add_(delta))

    def _bias(self, name: str) -> Tensor | None:
        return self.tensor(f"{name}.bias") if f"{name}.bias" in self else None
