"""LongRoPE through transformers, which picks the long factors by the last position of each call.

The first chunks of a long prompt would then get the short ones. So a long request's calls gain one far position.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.errors import SetupError

_Rotate = Callable[..., tuple[Tensor, ...]]


def rope_switch_len_of(rope: dict[str, Any], model: Any) -> int | None:
    """As `ModelSpec.rope_switch_len`. `rope` is the config's `rope_parameters`, which may be by type of layer."""
    if not any(isinstance(each, dict) and each.get("long_factor") for each in (rope, *rope.values())):
        return None
    if not (_rotaries(model) and "original_max_position_embeddings" in rope):
        raise SetupError("This model's form of LongRoPE is not supported. Use its variant with a short context.")
    return int(rope["original_max_position_embeddings"])


class LongRopeSwitch:
    """Set `is_long` before each call of the model: for all its sequences, or as a tensor with a value for each."""

    def __init__(self, model: Any, switch_len: int | None) -> None:
        self.is_long: bool | Tensor = False
        if switch_len:
            for rotary in _rotaries(model):
                rotary.forward = self._switched(rotary.forward, switch_len)

    def _switched(self, rotate: _Rotate, switch_len: int) -> _Rotate:
        def rotate_long(x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
            return tuple(table[:, :-1] for table in rotate(x, F.pad(position_ids, (0, 1), value=switch_len)))

        def forward(x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
            if isinstance(self.is_long, bool):
                return (rotate_long if self.is_long else rotate)(x, position_ids)
            is_long = self.is_long[:, None]
            tables = zip(rotate_long(x, position_ids), rotate(x, position_ids.masked_fill(is_long, 0)), strict=True)
            return tuple(long.where(is_long[..., None], short) for long, short in tables)

        return forward


def _rotaries(model: Any) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "rope_type", None) == "longrope"]
