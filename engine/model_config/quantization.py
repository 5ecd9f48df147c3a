"""Reads `quantization_config`. What can't run is refused by name.

Which matrices are quantised is left to the checkpoint's tensors to say, as the lists in a config follow other names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NoReturn

from msgspec import Struct

from stallwatch.engine.errors import SetupError

Rounding = Literal["fp8", "int4"]
"""What an unquantised matrix can be rounded to as it loads."""
SUPPORTED = (
    "Use the model's AWQ or GPTQ checkpoint in 4 bits, one whose quant_method is fp8 or compressed-tensors (W4A16 or "
    "FP8), or the unquantised one, which --quantization int4 or fp8 rounds as it loads."
)
_OTHER_NAMES = {"awq_marlin": "awq", "gptq_marlin": "gptq"}  # vLLM's, which also choose its kernel


class Quantization(Struct, frozen=True):
    method: Literal["fp8", "compressed-tensors", "awq", "gptq", "mxfp4"]
    bits: Literal[4, 8]
    """Of the narrowest matrices."""
    fp8_blocks: tuple[tuple[int, int], ...] = ()
    """Rows and columns that may share a scale, besides a whole row or matrix."""
    group_sizes: tuple[int, ...] = ()
    """How many 4-bit values of a row may share a scale, besides all of them."""
    zeros_less_one: bool = False
    """GPTQ's first format stores its zero points so."""


def quantization_of(raw: dict[str, Any]) -> Quantization | None:
    given = raw.get("quantization_config") or raw.get("compression_config")
    if not given:
        return None
    method = given.get("quant_method", "unknown method")
    if method not in _READERS:
        _refuse(f"{method}, {given['quant_algo']}" if given.get("quant_algo") else method)
    return _READERS[method](given)


def check_flag(flag: str | None, stored: Quantization | None) -> None:
    """`--quantization` either asks for rounding, or names the format that the checkpoint has."""
    if stored is None:
        accepted = ["fp8", "int4"]
    else:
        accepted = [stored.method, "int4"] if stored.bits == 4 else ["fp8", "compressed-tensors"]
    if flag and _OTHER_NAMES.get(flag, flag) not in accepted:
        found = f"quantised with {stored.method}" if stored else "not quantised"
        remedy = "Leave out --quantization" + ("." if stored else ", or give it fp8 or int4 to round the weights.")
        raise SetupError(f"The model is not in the {flag} format: it is {found}. {remedy}")


def rounding_for(flag: str | None, stored: Quantization | None, has_weights: bool) -> Rounding | None:
    """Random weights are rounded to the width of the checkpoint that they stand for."""
    if stored:
        return None if has_weights else "fp8" if stored.bits == 8 else "int4"
    return None if flag is None else "fp8" if flag == "fp8" else "int4"


def _fp8(given: dict[str, Any]) -> Quantization:
    block = given.get("weight_block_size")
    return Quantization("fp8", 8, fp8_blocks=(tuple(block),) if block else ())


def _compressed_tensors(given: dict[str, Any]) -> Quantization:
    sparsity = given.get("sparsity_config") or {"format": "dense"}
    if sparsity.get("format") != "dense" or given.get("transform_config"):
        _refuse("compressed-tensors with sparsity or transforms")
    blocks, group_sizes = [], []
    for group in given["config_groups"].values():
        weights = group.get("weights") or {}
        kind, strategy = f"{weights.get('type')}{weights.get('num_bits')}", weights.get("strategy")
        if kind == "float8" and strategy in ("tensor", "channel", "block"):
            blocks += [tuple(weights["block_structure"])] if strategy == "block" else []
        elif kind == "int4" and strategy in ("channel", "group"):
            group_sizes.append(weights["group_size"] if strategy == "group" else -1)
        else:
            name = "NVFP4" if (kind, strategy) == ("float4", "tensor_group") else f"{kind} by {strategy}"
            _refuse(f"compressed-tensors, {name}")
    return Quantization("compressed-tensors", 4 if group_sizes else 8, tuple(blocks), tuple(group_sizes))


def _awq(given: dict[str, Any]) -> Quantization:
    bits, layout = given.get("bits", given.get("w_bit", 4)), given.get("version") or given.get("format") or "gemm"
    if bits != 4 or layout.lower() != "gemm":
        _refuse(f"awq, {bits} bits in the {layout} layout")
    return Quantization("awq", 4, group_sizes=(given.get("group_size", given.get("q_group_size", 128)),))


def _gptq(given: dict[str, Any]) -> Quantization:
    layout = given.get("checkpoint_format") or given.get("format") or "gptq"
    layout = "marlin" if given.get("is_marlin_format") else layout.lower()
    if given["bits"] != 4 or layout not in ("gptq", "gptq_v2"):
        _refuse(f"gptq, {given['bits']} bits in the {layout} layout")
    sizes = (each["group_size"] for each in (given.get("dynamic") or {}).values() if each and "group_size" in each)
    return Quantization("gptq", 4, group_sizes=(given.get("group_size", 128), *sizes), zeros_less_one=layout == "gptq")


def _refuse(method: str) -> NoReturn:
    raise SetupError(f"The model is quantised ({method}), which is not supported. {SUPPORTED}")


_READERS: dict[str, Callable[[dict[str, Any]], Quantization]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda _: Quantization("mxfp4", 4, group_sizes=(32,)),
}
