"""Reads `quantization_config`. FP8 is the only quantisation that runs; any other is refused by name."""

from __future__ import annotations

from typing import Any, NoReturn

from stallwatch.engine.errors import SetupError
from stallwatch.engine.model_config.spec import Fp8


def fp8_of(raw: dict[str, Any]) -> Fp8 | None:
    given = raw.get("quantization_config") or raw.get("compression_config")
    if not given:
        return None
    method = given.get("quant_method", "unknown method")
    if method == "fp8":
        return Fp8(given.get("weight_block_size"))
    if method != "compressed-tensors":
        _refuse(method)
    if given.get("sparsity_config") or given.get("transform_config"):
        _refuse("compressed-tensors with sparsity or transforms")
    blocks = set()
    for group in given["config_groups"].values():
        weights = group.get("weights") or {}
        kind, strategy = f"{weights.get('type')}{weights.get('num_bits')}", weights.get("strategy")
        if kind != "float8" or strategy not in ("tensor", "channel", "block"):
            _refuse(f"compressed-tensors, {kind} by {strategy}")
        if strategy == "block":
            blocks.add(tuple(weights["block_structure"]))
    if len(blocks) > 1:
        _refuse("compressed-tensors with blocks of several sizes")
    return Fp8(*blocks)


def _refuse(method: str) -> NoReturn:
    raise SetupError(
        f"The model is quantised ({method}), which is not supported. Use its FP8 or unquantised checkpoint."
    )
