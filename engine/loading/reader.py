"""Reads one rank's slices of the weights into their final place."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels import four_bit, fp8
from stallwatch.engine.kernels.four_bit import FourBitMatrix
from stallwatch.engine.kernels.fp8 import Fp8Matrix
from stallwatch.engine.kernels.products import Matrix, all_are
from stallwatch.engine.loading.checkpoint import TensorLocation
from stallwatch.engine.loading.decoding import decode_4_bits, decode_fp8
from stallwatch.engine.loading.kv_scales import kv_scale_name
from stallwatch.engine.loading.pinned_copy import PinnedCopier
from stallwatch.engine.model_config.quantization import Rounding
from stallwatch.engine.model_config.sharding import Slice, WeightTable

_MAPPED_BYTES = 128 << 20


class WeightReader:
    def __init__(
        self,
        table: WeightTable,
        files: dict[str, TensorLocation] | None,
        dtype: torch.dtype,
        device: torch.device,
        on_tensor: Callable[[], None],
        rounding: Rounding | None = None,
        keeps_fp8: bool = False,
    ) -> None:
        """`files` says where each checkpoint tensor is. Without it the weights are random."""
        self._table = table
        self._files = files
        self.dtype = dtype
        self._device = device
        self._on_tensor = on_tensor
        self._rounding = rounding
        self._keeps_fp8 = keeps_fp8
        self._copier = PinnedCopier()
        self._open_files: dict[str, Any] = {}
        self._mapped_bytes = 0
        self._scratch = torch.empty(0, dtype=torch.uint8)

    def __contains__(self, name: str) -> bool:
        return name in self._table

    def tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """By default in the model's dtype, however it is stored."""
        slices = self._table[name]
        parts = [_dequantised(self._part(part)) for part in slices]
        return self._join(parts, slices[0].axis, dtype)

    def kv_scales(self, layer: int, num_kv_heads: int) -> Tensor | None:
        """Returns [2, num_kv_heads] in float32, for keys and values, if the layer's cache is to be scaled."""
        locations = [(self._files or {}).get(kv_scale_name(layer, of)) for of in "kv"]
        if not any(locations):
            return None
        scales = torch.ones(2, num_kv_heads)
        for row, location in enumerate(locations):
            if location:
                scales[row] = self._mapped(location).flatten()
                if not (scales.isfinite() & (scales > 0)).all():
                    problem = f"{location.name} in {location.path} is not a positive number"
                    raise SetupError(f"{problem}, so it can't scale an FP8 cache. Leave out --kv-cache-dtype.")
        return scales.to(self._device)

    def matrices(self, name: str, dtype: torch.dtype | None = None, borrows: bool = False) -> list[Matrix]:
        """Their rows make up the matrix. It is one, unless its parts are quantised in different ways.

        `borrows` is for a caller that repacks it on the CPU. It is then valid only until the next call.
        """
        slices = self._table[name]
        parts = [self._part(part) for part in slices]
        if borrows and all_are(parts, Tensor):
            return [self._borrowed(parts, slices[0].axis, dtype or self.dtype)]
        if all_are(parts, FourBitMatrix) and all(part.stacks_with(parts[0]) for part in parts[1:]):
            return [four_bit.stack_rows(parts)]
        if any(isinstance(part, FourBitMatrix) for part in parts):
            return [part if isinstance(part, FourBitMatrix) else self._wide_or_fp8([part], 0, dtype) for part in parts]
        return [self._wide_or_fp8(parts, slices[0].axis, dtype)]

    def _borrowed(self, parts: Sequence[Tensor], axis: int, dtype: torch.dtype) -> Tensor:
        """Uses no new memory, whose first touch would take longer than the copy."""
        if len(parts) == 1 and parts[0].dtype == dtype and parts[0].is_contiguous():
            return parts[0]
        shape = _joined_shape(parts, axis)
        num_bytes = math.prod(shape) * dtype.itemsize
        if len(self._scratch) < num_bytes:
            self._scratch = torch.empty(num_bytes, dtype=torch.uint8)
        return self._copy_into(self._scratch[:num_bytes].view(dtype).view(shape), parts, axis)

    def _wide_or_fp8(self, parts: Sequence[Matrix], axis: int, dtype: torch.dtype | None) -> Matrix:
        if all_are(parts, Fp8Matrix) and sum(map(len, parts)) % 16 == parts[0].values.shape[1] % 16 == 0:  # for cuBLAS
            values = torch.cat([part.values.view(torch.uint8) for part in parts]).view(fp8.FP8)
            return Fp8Matrix(values, torch.cat([part.scales for part in parts]))
        return self._join([_dequantised(part) for part in parts], axis, dtype)

    def _join(self, parts: list[Tensor], axis: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(_joined_shape(parts, axis), dtype=dtype or self.dtype, device=self._device)
        return self._copy_into(tensor, parts, axis)

    def _copy_into(self, tensor: Tensor, parts: Sequence[Tensor], axis: int) -> Tensor:
        lengths = [part.shape[axis] for part in parts]
        for part, destination in zip(parts, tensor.split_with_sizes(lengths, axis), strict=True):
            self._copier.copy(destination, part)
        return tensor

    def _part(self, part: Slice) -> Matrix:
        self._on_tensor()
        location = self._files[part.name] if self._files else None
        if location and location.encoding:
            stored = {role: self._mapped(each) for role, each in {"values": location, **location.companions}.items()}
            if location.encoding.format != "fp8":
                return decode_4_bits(stored, location.encoding, *_rows_and_columns(part), self._device)
            stored["values"] = stored["values"].T if part.transposed else stored["values"]
            return self._in_fp8(*decode_fp8(stored, location.encoding, *_rows_and_columns(part), self._device))
        whole = self._mapped(location) if location else self._random(part)
        whole = whole.T if location and part.transposed else whole
        if self._rounding and part.kind == "projection":
            return self._rounded(whole, *_rows_and_columns(part))
        return whole[part.index]

    def _rounded(self, whole: Tensor, rows: slice, columns: slice) -> Matrix:
        """Whole rows are rounded, so that any number of ranks runs the same model."""
        values = whole[rows].to(self._device)
        if self._rounding == "fp8":
            narrow, scales = fp8.quantise(values)
            return self._in_fp8(narrow[:, columns].float() * scales, scales)
        groups = torch.arange(columns.start, columns.stop) // four_bit.MIN_GROUP
        return four_bit.select_columns(*four_bit.round_to_4_bits(values), groups, columns.start)

    def _in_fp8(self, values: Tensor, row_scales: Tensor) -> Matrix:
        return Fp8Matrix(fp8.narrow(values, row_scales), row_scales) if self._keeps_fp8 else values

    def _mapped(self, location: TensorLocation) -> Tensor:
        """A view of the mapped file: only what is taken from it is read."""
        if self._mapped_bytes > _MAPPED_BYTES and self._device.type == "cpu":
            # What has been read counts as the process's memory until its mapping ends, with the last view of it.
            self._open_files, self._mapped_bytes = {}, 0
        if location.path not in self._open_files:
            self._open_files[location.path] = safe_open(location.path, framework="pt")
        tensor: Tensor = self._open_files[location.path].get_tensor(location.name)
        if view := location.view:
            tensor = tensor[view.expert]
            tensor = tensor.T if view.transposed else tensor.reshape(tensor.shape or [1])
            tensor = tensor[slice(*view.rows)]
        self._mapped_bytes += tensor.nbytes
        return tensor

    def _random(self, part: Slice) -> Tensor:
        """Seeded by name, so that any number of ranks runs the same model."""
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(part.name.encode()))
        whole = torch.empty(part.shape, dtype=self.dtype, device=self._device)
        if part.kind == "norm":
            return whole.fill_(1)
        bound = part.shape[-1] ** -0.5
        return whole.uniform_(-bound, bound, generator=generator)


def _joined_shape(parts: Sequence[Tensor], axis: int) -> list[int]:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return shape


def _rows_and_columns(part: Slice) -> tuple[slice, slice]:
    own = slice(part.span.start, part.span.stop)
    return (slice(0, part.shape[0]), own) if part.axis else (own, slice(0, part.shape[1]))


def _dequantised(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantised()
