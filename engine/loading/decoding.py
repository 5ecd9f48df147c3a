"""Reads a part of a quantised matrix into the layout of our kernels. `formats.py` has the tensors' shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels.four_bit import SYMMETRIC_ZERO, FourBitMatrix, pack, select_columns, unpack
from stallwatch.engine.loading.formats import Encoding

Stored = Mapping[str, Tensor]
"""By role, and still in their files."""
_Rows = tuple[Tensor, Tensor, Tensor]
"""Words, scales and zeros as in a `FourBitMatrix`, but with all of the stored groups."""
_ONE_IN_EACH_CODE = 0x11111111


def decode_fp8(
    stored: Stored, encoding: Encoding, rows: slice, columns: slice, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The values in float32, and for each row a scale that takes them back to FP8."""
    values, (height, width) = stored["values"], encoding.block
    block_rows = torch.arange(rows.start, rows.stop, device=device) // height
    block_columns = torch.arange(columns.start, columns.stop, device=device) // width
    scales = stored["scales"].to(device, torch.float32).reshape(-(-len(values) // height), -1)[block_rows]
    wide = values[rows, columns].to(device).float()
    return wide.mul_(scales[:, block_columns]), scales.amax(1, keepdim=True).clamp_(min=1e-30)


def decode_4_bits(
    stored: Stored, encoding: Encoding, rows: slice, columns: slice, device: torch.device
) -> FourBitMatrix:
    word_columns = slice(columns.start // 8, -(-columns.stop // 8))
    words, scales, zeros = _READERS[encoding.format](stored, encoding, rows, word_columns, device)
    if "groups" not in stored:
        groups = torch.arange(columns.start, columns.stop) // encoding.block[1]
    elif (groups := stored["groups"][columns]).min() < 0 or groups.max() >= scales.shape[1]:
        raise SetupError("A g_idx in the checkpoint names a group that has no scale. Use another checkpoint.")
    return select_columns(
        words, scales.float() if scales.dtype == torch.float64 else scales, zeros, groups, columns.start % 8
    )


def _compressed_tensors(stored: Stored, _: Encoding, rows: slice, words: slice, device: torch.device) -> _Rows:
    scales = stored["scales"][rows].to(device)
    if "zeros" in stored:
        zeros = unpack(stored["zeros"].to(device).T).T[rows]
    else:
        zeros = torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8)
    return stored["values"][rows, words].to(device), scales, zeros


def _gptq(stored: Stored, encoding: Encoding, rows: slice, words: slice, device: torch.device) -> _Rows:
    zeros = stored["zeros"].to(device)
    if encoding.zeros_less_one:  # taken from whole words, so a zero point of 0 has borrowed from the next
        zeros = zeros + _ONE_IN_EACH_CODE
    return stored["values"][words, rows].to(device).T, stored["scales"][:, rows].to(device).T, unpack(zeros).T[rows]


def _awq(stored: Stored, _: Encoding, rows: slice, words: slice, device: torch.device) -> _Rows:
    def by_row(packed: Tensor) -> Tensor:
        """A word has eight rows: first the even ones, then the odd ones."""
        codes = unpack(packed[:, rows.start // 8 : -(-rows.stop // 8)].to(device))
        in_order = codes.view(len(codes), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)
        return in_order[rows.start % 8 :][: rows.stop - rows.start]

    codes = by_row(stored["values"][8 * words.start : 8 * words.stop])
    return pack(codes), stored["scales"][:, rows].to(device).T, by_row(stored["zeros"])


def _mxfp4(stored: Stored, _: Encoding, rows: slice, words: slice, device: torch.device) -> _Rows:
    blocks, scales = stored["values"][rows].flatten(1), stored["scales"][rows].to(device)
    own = blocks[:, 4 * words.start : 4 * words.stop].to(device, copy=True)  # a file's bytes needn't be aligned
    return own.view(torch.int32), scales, torch.zeros_like(scales)


_READERS: dict[str, Callable[[Stored, Encoding, slice, slice, torch.device], _Rows]] = {
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}
