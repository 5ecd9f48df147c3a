"""The one layout that every 4-bit format is read into, and what it means in plain torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

PANEL = 16
"""Rows that are stored side by side."""
MIN_GROUP, MAX_GROUP = 32, 128
SYMMETRIC_ZERO = 8
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class FourBitMatrix:
    """A value is `(code - zero) * scale`. In MXFP4 it is the float that the code is, times `2 ** (scale - 127)`."""

    words: Tensor
    """[rows, width / 8] in int32, with the first code in the lowest bits."""
    scales: Tensor
    """[rows, groups]: floats, or bytes in MXFP4. A group is 32, 64 or 128 neighbours."""
    zeros: Tensor
    """[rows, groups] in uint8. In MXFP4 they are all 0."""
    columns: Tensor | None = None
    """[width]: the input that each column multiplies, if they aren't in order."""

    def __len__(self) -> int:
        return len(self.words)

    @property
    def group_size(self) -> int:
        return self.words.shape[1] * 8 // self.scales.shape[1]

    def dequantised(self) -> Tensor:
        values = dequantise(self.words, self.scales, self.zeros)
        if self.columns is None:
            return values
        return values.new_zeros(len(self), int(self.columns.max()) + 1).index_add_(1, self.columns, values)

    def stacks_with(self, other: FourBitMatrix) -> bool:
        if (self.group_size, self.scales.dtype) != (other.group_size, other.scales.dtype):
            return False
        if self.columns is None or other.columns is None:
            return self.columns is other.columns
        return torch.equal(self.columns, other.columns)


@dataclass(frozen=True)
class Panels:
    """Matrices of one shape as the kernels read them: each of their tensors as [matrices, rows / PANEL, ..., PANEL]."""

    words: Tensor
    scales: Tensor
    zeros: Tensor | None
    """None in MXFP4, and where all are `SYMMETRIC_ZERO`."""
    columns: Tensor | None
    """[matrices, width]"""
    num_rows: int

    @property
    def width(self) -> int:
        return self.words.shape[2] * 8

    @property
    def group_size(self) -> int:
        return self.width // self.scales.shape[2]

    def values(self, index: int, panels: slice = slice(None)) -> Tensor:
        """[rows, width] in float32, with the rows that fill the last panel."""
        words, scales = (each[index, panels].transpose(1, 2).flatten(0, 1) for each in (self.words, self.scales))
        zeros = None if self.zeros is None else self.zeros[index, panels].transpose(1, 2).flatten(0, 1)
        return dequantise(words, scales, zeros)


def unpack(words: Tensor) -> Tensor:
    """[..., n] in int32 to [..., 8 * n] in uint8."""
    pairs = words.flatten().contiguous().view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).view(*words.shape[:-1], -1)


def pack(codes: Tensor) -> Tensor:
    codes = F.pad(codes, (0, -codes.shape[-1] % 8))
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)


def dequantise(words: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    codes = unpack(words).view(*scales.shape, -1)
    if scales.dtype == torch.uint8:
        magnitudes = torch.tensor(_FP4_MAGNITUDES, device=words.device)
        values, scales = torch.cat((magnitudes, -magnitudes))[codes.int()], (scales.float() - 127).exp2()
    else:
        values = codes.float().sub_(SYMMETRIC_ZERO if zeros is None else zeros[..., None])
    return values.mul_(scales[..., None]).flatten(1)


def round_to_4_bits(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Words, scales and zeros, for groups of `MIN_GROUP` that each span their own range."""
    groups = F.pad(values.float(), (0, -values.shape[1] % MIN_GROUP)).view(len(values), -1, MIN_GROUP)
    low, high = groups.amin(2).clamp_(max=0), groups.amax(2).clamp_(min=0)
    scales = ((high - low) / 15).clamp_(min=1e-30).bfloat16()
    zeros = (-low / scales).round_().clamp_(0, 15)
    codes = (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, 15)
    return pack(codes.flatten(1).to(torch.uint8)), scales, zeros.to(torch.uint8)


def select_columns(words: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, first: int) -> FourBitMatrix:
    """The columns from `first` on. `groups`, which is on the host, says which scale each of them has.

    Act-order scatters a group's columns, and a rank's share may begin inside one. Then the columns are sorted by group,
    and each group is filled up with zeros.
    """
    sources, columns, is_padding = _arrangement(groups.long().numpy().tobytes())
    device = words.device
    scales, zeros = scales[:, sources.to(device)], zeros[:, sources.to(device)]
    if columns is None and first % 8 == 0:
        return FourBitMatrix(words[:, first // 8 : (first + len(groups)) // 8], scales, zeros)
    columns = None if columns is None else columns.to(device)
    codes = unpack(words)[:, first : first + len(groups)]
    if columns is not None:
        padding = zeros.repeat_interleave(len(columns) // len(sources), dim=1)
        codes = torch.where(is_padding.to(device), padding, codes[:, columns])
    return FourBitMatrix(pack(codes), scales, zeros, columns)


@functools.lru_cache(maxsize=16)  # thousands of experts have the same
def _arrangement(groups_as_bytes: bytes) -> tuple[Tensor, Tensor | None, Tensor]:
    """The stored group behind each of ours, the input behind each column, and which columns are padding."""
    groups = np.frombuffer(groups_as_bytes, np.int64)
    present, counts = np.unique(groups, return_counts=True)
    size = max(math.gcd(MAX_GROUP, *counts.tolist()), MIN_GROUP)
    widths = -(-counts // size) * size
    places = np.arange(len(groups)) + np.repeat((widths - counts).cumsum() - (widths - counts), counts)
    columns = np.full(widths.sum(), -1)
    columns[places] = groups.argsort(kind="stable")
    is_in_order = np.array_equal(columns, np.arange(len(groups)))
    sources = torch.from_numpy(np.repeat(present, widths // size))
    return sources, None if is_in_order else torch.from_numpy(columns.clip(0)), torch.from_numpy(columns < 0)


def stack_rows(parts: Sequence[FourBitMatrix]) -> FourBitMatrix:
    words, scales, zeros = (torch.cat([getattr(part, name) for part in parts]) for name in ("words", "scales", "zeros"))
    return FourBitMatrix(words, scales, zeros, parts[0].columns)


def to_panels(matrices: Sequence[FourBitMatrix], empty: Callable[..., Tensor] | None = None) -> Panels:
    """`empty` takes a shape and a dtype. The experts of a rank can differ in their padding, and so in width."""
    first, size = matrices[0], min(matrix.group_size for matrix in matrices)
    width = 8 * max(matrix.words.shape[1] for matrix in matrices)

    def gathered(name: str, length: int) -> Tensor:
        like: Tensor = getattr(first, name)
        shape = (len(matrices), -(-len(first) // PANEL), length, PANEL)
        result = empty(shape, like.dtype) if empty else like.new_empty(shape)
        for place, matrix in zip(result, matrices, strict=True):
            tensor = getattr(matrix, name)
            if name != "words" and matrix.group_size != size:
                tensor = tensor.repeat_interleave(matrix.group_size // size, dim=1)
            padded = F.pad(tensor, (0, length - tensor.shape[1], 0, -len(tensor) % PANEL))
            place.copy_(padded.reshape(-1, PANEL, length).transpose(1, 2))
        return result

    needs_zeros = first.scales.dtype != torch.uint8 and any((each.zeros != SYMMETRIC_ZERO).any() for each in matrices)
    columns = None
    if any(matrix.columns is not None for matrix in matrices):
        in_order = torch.arange(width, device=first.words.device)
        orders = (in_order[: 8 * each.words.shape[1]] if each.columns is None else each.columns for each in matrices)
        columns = torch.stack([F.pad(order, (0, width - len(order))) for order in orders])
    zeros = gathered("zeros", width // size) if needs_zeros else None
    return Panels(gathered("words", width // 8), gathered("scales", width // size), zeros, columns, len(first))
