"""Reads one rank's slices of the weights into their final place."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from stallwatch.engine.kernels.linear import to_fp8
from stallwatch.engine.loading.checkpoint import TensorLocation
from stallwatch.engine.loading.pinned_copy import PinnedCopier
from stallwatch.engine.model_config.sharding import Slice, WeightTable


class WeightReader:
    def __init__(
        self,
        table: WeightTable,
        files: dict[str, TensorLocation] | None,
        dtype: torch.dtype,
        device: torch.device,
        on_tensor: Callable[[], None],
        rounds_to_fp8: bool = False,
    ) -> None:
        """`files` says where each checkpoint tensor is. Without it the weights are random."""
        self._table = table
        self._files = files
        self._dtype = dtype
        self._device = device
        self._on_tensor = on_tensor
        self._rounds_to_fp8 = rounds_to_fp8
        self._copier = PinnedCopier()
        self._open_files: dict[str, Any] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._table

    def read(self, name: str) -> tuple[Tensor, Tensor | None]:
        """The values and, if they came from FP8, for each row a scale that takes them back there."""
        slices = self._table[name]
        axis, lengths = slices[0].axis, [len(part.span) for part in slices]
        shape = list(slices[0].shape)
        shape[axis] = sum(lengths)
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        scales = []
        for part, destination in zip(slices, tensor.split_with_sizes(lengths, axis), strict=True):
            values, row_scales = self._part(part)
            self._copier.copy(destination, values)
            scales += [] if row_scales is None else [row_scales]
            self._on_tensor()
        return tensor, torch.cat(scales) if len(scales) == len(slices) else None

    def _part(self, part: Slice) -> tuple[Tensor, Tensor | None]:
        stored = self._files[part.name] if self._files else None
        if stored and stored.scale:
            return self._dequantised(part, stored, stored.scale)
        if self._rounds_to_fp8 and part.kind == "projection":
            # A scale is of the whole row, so that any number of ranks runs the same model.
            rows = part if part.axis == 0 else part.whole
            values, row_scales = to_fp8(self._values(rows, stored).to(self._device))
            rounded = values.float() * row_scales
            return rounded if part.axis == 0 else rounded[part.index], row_scales
        return self._values(part, stored), None

    def _dequantised(self, part: Slice, stored: TensorLocation, scale: TensorLocation) -> tuple[Tensor, Tensor]:
        rows, columns = (
            torch.arange(size, device=self._device)[part.index[-1] if axis == part.axis else slice(None)] // step
            for axis, (size, step) in enumerate(zip(part.shape, stored.scale_block, strict=True))
        )
        grid = self._open(scale).get_tensor(scale.name).to(self._device, torch.float32)
        by_row = grid.reshape(-(-part.shape[0] // stored.scale_block[0]), -1)[rows]
        values = self._values(part, stored).to(self._device).float()
        return values.mul_(by_row[:, columns]), by_row.amax(1, keepdim=True).clamp_(min=1e-30)

    def _values(self, part: Slice, stored: TensorLocation | None) -> Tensor:
        if stored is None:
            return self._random(part)
        tensor = self._open(stored).get_slice(stored.name)
        values: Tensor = tensor[(*part.index, slice(None))[:2][::-1]].T if part.transposed else tensor[part.index]
        return values

    def _open(self, stored: TensorLocation) -> Any:
        if stored.path not in self._open_files:
            self._open_files[stored.path] = safe_open(stored.path, framework="pt")
        return self._open_files[stored.path]

    def _random(self, part: Slice) -> Tensor:
        """Seeded by name and cut from the whole, so that any number of ranks runs the same model."""
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(part.name.encode()))
        whole = torch.empty(part.shape, dtype=self._dtype, device=self._device)
        if part.kind == "norm":
            return whole.fill_(1)[part.index]
        bound = part.shape[-1] ** -0.5
        return whole.uniform_(-bound, bound, generator=generator)[part.index]
