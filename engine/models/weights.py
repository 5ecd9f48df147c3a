"""Makes a rank's matrices out of its tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels.backend import Kernels
from stallwatch.engine.kernels.linear import Linear, LinearFactory
from stallwatch.engine.kernels.products import GroupedLinear
from stallwatch.engine.loading.reader import WeightReader
from stallwatch.engine.models.lora import Lora


class Weights:
    """Tensors are read as the layers ask for them, so a repacked matrix never exists twice for long."""

    def __init__(
        self,
        reader: WeightReader,
        make_linear: LinearFactory,
        kernels: Kernels,
        stored_dtype: torch.dtype | None = None,
        make_head: LinearFactory | None = None,
        lora: Lora | None = None,
    ) -> None:
        """`stored_dtype`: that of the embeddings and matrices, if `make_linear` repacks them for the CPU."""
        self._reader = reader
        self.dtype, self._stored_dtype = reader.dtype, stored_dtype
        self._make_linear, self._make_head = make_linear, make_head or make_linear
        self.lora = lora
        self.fused = kernels.fused
        self.products = kernels.products
        self.delta_net = kernels.delta_net
        self.kv_scales = reader.kv_scales

    def __contains__(self, name: str) -> bool:
        return name in self._reader

    def tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        return self._reader.tensor(name, dtype)

    def embedding(self, name: str) -> Tensor:
        return self.tensor(name, self._stored_dtype)

    def head(self, tied_to: Tensor | None) -> Linear:
        if tied_to is None:
            return self._linear("head", self._make_head)
        return self.products.linear(tied_to, None, self._make_head)

    def linear(self, name: str) -> Linear:
        linear = self._linear(name, self._make_linear)
        return self.lora.adapted(name, linear) if self.lora else linear

    def _linear(self, name: str, plain: LinearFactory) -> Linear:
        matrices = self._reader.matrices(name, self._stored_dtype, borrows=self._stored_dtype is not None)
        bias = self._bias(name)
        biases = [None] * len(matrices) if bias is None else bias.split_with_sizes(list(map(len, matrices)))
        parts = [self.products.linear(*each, plain) for each in zip(matrices, biases, strict=True)]
        return parts[0] if len(parts) == 1 else lambda x: torch.cat([part(x) for part in parts], dim=1)

    def grouped_linear(self, names: list[str]) -> GroupedLinear:
        """`names` has the same matrix of each expert."""
        matrices = [matrix for name in names for matrix in self._reader.matrices(name, self._stored_dtype)]
        if len(matrices) > len(names) or len(set(map(type, matrices))) > 1:
            raise SetupError(
                f"The experts of layer {names[0].partition('.')[0]} are not all quantised alike, or their gate and up "
                "projections differ in act-order. Use a checkpoint without act-order, whose experts have one scheme."
            )
        has_biases = f"{names[0]}.bias" in self
        biases = torch.stack([self.tensor(f"{name}.bias") for name in names]) if has_biases else None
        return self.products.grouped_linear(matrices, biases, self._make_linear)

    def _bias(self, name: str) -> Tensor | None:
        return self.tensor(f"{name}.bias") if f"{name}.bias" in self else None
