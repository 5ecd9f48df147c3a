"""Makes a rank's matrices and norms out of its tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels.backend import Kernels
from stallwatch.engine.kernels.linear import Linear, LinearFactory
from stallwatch.engine.kernels.products import GroupedLinear
from stallwatch.engine.loading.reader import WeightReader
from stallwatch.engine.model_config.spec import ModelSpec

Norm = Callable[[Tensor], Tensor]
AddAndNorm = Callable[[Tensor, Tensor | None], Tensor]
"""Adds its second argument to the first in place, and returns the norm of the sum."""


class Weights:
    """Tensors are read as the layers ask for them, so a repacked matrix never exists twice for long."""

    def __init__(self, reader: WeightReader, make_linear: LinearFactory, kernels: Kernels) -> None:
        self._reader = reader
        self.make_linear = make_linear
        self.fused = kernels.fused
        self.products = kernels.products

    def __contains__(self, name: str) -> bool:
        return name in self._reader

    def tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        return self._reader.tensor(name, dtype)

    def linear(self, name: str) -> Linear:
        matrices, bias = self._reader.matrices(name), self._bias(name)
        biases = [None] * len(matrices) if bias is None else bias.split_with_sizes(list(map(len, matrices)))
        parts = [self.products.linear(*each, self.make_linear) for each in zip(matrices, biases, strict=True)]
        return parts[0] if len(parts) == 1 else lambda x: torch.cat([part(x) for part in parts], dim=1)

    def grouped_linear(self, names: list[str]) -> GroupedLinear:
        """`names` has the same matrix of each expert."""
        matrices = [matrix for name in names for matrix in self._reader.matrices(name)]
        if len(matrices) > len(names) or len(set(map(type, matrices))) > 1:
            raise SetupError(
                f"The experts of layer {names[0].partition('.')[0]} are not all quantised alike, or their gate and up "
                "projections differ in act-order. Use a checkpoint without act-order, whose experts have one scheme."
            )
        has_biases = f"{names[0]}.bias" in self
        biases = torch.stack([self.tensor(f"{name}.bias") for name in names]) if has_biases else None
        return self.products.grouped_linear(matrices, biases, self.make_linear)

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
