"""Which tensors stand for one matrix in each quantised format. No torch: `decoding.py` reads their values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec import Struct

from stallwatch.engine.errors import SetupError
from stallwatch.engine.model_config.quantization import SUPPORTED, Quantization

FourBitFormat = Literal["compressed-tensors", "awq", "gptq", "mxfp4"]
_FLOATS = ("BF16", "F16", "F32", "F64")
_WORDS = ("I32",)
_FP8_SCALE_ENDINGS = ("_scale", "_scale_inv")  # both multiply
_USE_ITS_CONFIG = "Use the config.json that came with these weights."


class Encoding(Struct, frozen=True, array_like=True):
    format: Literal["fp8"] | FourBitFormat
    block: tuple[int, int]
    """How many rows and columns share a scale."""
    zeros_less_one: bool = False


@dataclass(frozen=True)
class Header:
    where: str
    dtype: str
    shape: list[int]


class Identified(NamedTuple):
    names: dict[str, str]
    """By role: `values`, and any of `scales`, `zeros`, `groups` and `unused`."""
    encoding: Encoding | None = None


class _Expected(NamedTuple):
    ending: str
    """In place of `.weight`."""
    dtypes: tuple[str, ...]
    shape: list[int]
    is_optional: bool = False


def _compressed_tensors(rows: int, columns: int, groups: int) -> dict[str, _Expected]:
    return {
        "values": _Expected(".weight_packed", _WORDS, [rows, _words_for(columns)]),
        "scales": _Expected(".weight_scale", _FLOATS, [rows, groups]),
        "zeros": _Expected(".weight_zero_point", _WORDS, [_words_for(rows), groups], is_optional=True),
        "groups": _Expected(".weight_g_idx", ("I32", "I64"), [columns], is_optional=True),
        "unused": _Expected(".weight_shape", ("I32", "I64"), [2], is_optional=True),
    }


def _awq(rows: int, columns: int, groups: int) -> dict[str, _Expected]:
    return {
        "values": _Expected(".qweight", _WORDS, [columns, _words_for(rows)]),
        "scales": _Expected(".scales", _FLOATS, [groups, rows]),
        "zeros": _Expected(".qzeros", _WORDS, [groups, _words_for(rows)]),
    }


def _gptq(rows: int, columns: int, groups: int) -> dict[str, _Expected]:
    return _awq(rows, columns, groups) | {
        "values": _Expected(".qweight", _WORDS, [_words_for(columns), rows]),
        "groups": _Expected(".g_idx", ("I32", "I64"), [columns], is_optional=True),
    }


def _mxfp4(rows: int, _columns: int, groups: int) -> dict[str, _Expected]:
    return {
        "values": _Expected(".weight_blocks", ("U8",), [rows, groups, 16]),
        "scales": _Expected(".weight_scales", ("U8",), [rows, groups]),
    }


_FOUR_BIT: dict[FourBitFormat, Callable[[int, int, int], dict[str, _Expected]]] = {
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}


def identify(
    name: str, shape: list[int], transposed: bool, headers: Mapping[str, Header], quantization: Quantization | None
) -> Identified | None:
    """How the checkpoint holds the tensor `name`, or None if it doesn't."""
    if (header := headers.get(name)) is None:
        if quantization is None or quantization.method == "fp8" or len(shape) != 2:
            return None
        return _four_bit(name.removesuffix(".weight"), shape, headers, quantization.method, quantization)
    is_fp8 = header.dtype == "F8_E4M3" and len(shape) == 2
    if header.dtype not in _FLOATS and not (is_fp8 and quantization):
        raise SetupError(f"{header.where} is quantised ({header.dtype}) in a way that config.json omits. {SUPPORTED}")
    _require_shape(header, shape[::-1] if transposed else shape)
    if not (is_fp8 and quantization):
        return Identified({"values": name})
    for scale in (name + ending for ending in _FP8_SCALE_ENDINGS if name + ending in headers):
        block = _fp8_block(headers[scale].shape, shape, transposed, quantization)
        if block and headers[scale].dtype in _FLOATS:
            return Identified({"values": name, "scales": scale}, Encoding("fp8", block))
    raise SetupError(
        f"{header.where} is in FP8, but has no scale for the tensor, its rows or its blocks. Use another checkpoint."
    )


def _fp8_block(
    scale_shape: list[int], shape: list[int], transposed: bool, quantization: Quantization
) -> tuple[int, int] | None:
    rows, columns = shape
    if math.prod(scale_shape) == 1:
        return rows, columns
    if transposed:
        return None
    for block in quantization.fp8_blocks:
        if min(block) > 0 and scale_shape == [math.ceil(rows / block[0]), math.ceil(columns / block[1])]:
            return block
    return (1, columns) if scale_shape in ([rows], [rows, 1]) else None


def _four_bit(
    base: str, shape: list[int], headers: Mapping[str, Header], format_: FourBitFormat, quantization: Quantization
) -> Identified | None:
    rows, columns = shape
    sizes = (size if size > 0 else columns for size in quantization.group_sizes or (-1,))
    candidates = [(size, _FOUR_BIT[format_](rows, columns, math.ceil(columns / size))) for size in sizes]
    size, expected = candidates[0]
    if (values := headers.get(base + expected["values"].ending)) is None:
        return None
    if scales := headers.get(base + expected["scales"].ending):
        size, expected = next((each for each in candidates if each[1]["scales"].shape == scales.shape), candidates[0])
    names = {}
    for role, wanted in expected.items():
        if header := headers.get(base + wanted.ending):
            if header.dtype not in wanted.dtypes:
                raise SetupError(f"{header.where} is in {header.dtype}, which {format_} doesn't use there. {SUPPORTED}")
            _require_shape(header, wanted.shape)
            names[role] = base + wanted.ending
        elif not wanted.is_optional:
            raise SetupError(f"{values.where} has no {wanted.ending[1:]} beside it. Download the whole model again.")
    return Identified(names, Encoding(format_, (1, size), quantization.zeros_less_one))


def _require_shape(header: Header, shape: list[int]) -> None:
    if header.shape != shape:
        raise SetupError(
            f"{header.where} has the shape {header.shape}, but config.json implies {shape}. {_USE_ITS_CONFIG}"
        )


def _words_for(num_codes: int) -> int:
    return math.ceil(num_codes / 8)
