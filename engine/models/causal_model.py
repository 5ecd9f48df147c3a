"""What `ModelRunner` needs of a model, be it our decoder or one of transformers'."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from stallwatch.engine.model_config.cache_spec import CacheSpec
from stallwatch.engine.model_config.spec import VisionSpec
from stallwatch.engine.models.context import ForwardContext
from stallwatch.engine.models.lora import Lora


class CausalSpec(Protocol):
    """The part of `ModelSpec` that every model has."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def rope_switch_len(self) -> int | None: ...

    @property
    def vision(self) -> VisionSpec | None: ...


class CausalModel(Protocol):
    dtype: torch.dtype
    device: torch.device
    lora: Lora | None

    @property
    def spec(self) -> CausalSpec: ...

    @property
    def cache_specs(self) -> Sequence[CacheSpec]: ...

    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        """The tokens of all requests lie end to end: [tokens] to [tokens, hidden]."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, vocabulary], the same on every rank."""
