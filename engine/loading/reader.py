"""Reads one rank's slices of the weights into their final place."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from stallwatch.engine.models.sharding import Slice, WeightTable


class WeightReader:
    def __init__(
        self,
        table: WeightTable,
        files: dict[str, str] | None,
        dtype: torch.dtype,
        device: torch.device,
        on_tensor: Callable[[], None],
    ) -> None:
        """`files` names each checkpoint tensor's file. Without it the weights are random."""
        self._table = table
        self._files = files
        self._dtype = dtype
        self._device = device
        self._on_tensor = on_tensor
        self._open_files: dict[str, Any] = {}

    def __call__(self, name: str) -> Tensor | None:
        slices = self._table.get(name)
        if slices is None:
            return None
        axis, lengths = slices[0].axis, [len(part.span) for part in slices]
        shape = list(slices[0].shape)
        shape[axis] = sum(lengths)
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        for part, place in zip(slices, tensor.split_with_sizes(lengths, axis), strict=True):
            place.copy_(self._random(part) if self._files is None else self._stored(part, self._files[part.name]))
            self._on_tensor()
        return tensor

    def _stored(self, part: Slice, path: str) -> Tensor:
        if path not in self._open_files:
            self._open_files[path] = safe_open(path, framework="pt")
        values: Tensor = self._open_files[path].get_slice(part.name)[part.index]
        return values

    def _random(self, part: Slice) -> Tensor:
        """Seeded by name and cut from the whole, so that any number of ranks runs the same model."""
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(part.name.encode()))
        whole = torch.empty(part.shape, dtype=self._dtype, device=self._device)
        if part.name.endswith("norm.weight"):
            return whole.fill_(1)[part.index]
        bound = part.shape[-1] ** -0.5
        return whole.uniform_(-bound, bound, generator=generator)[part.index]
