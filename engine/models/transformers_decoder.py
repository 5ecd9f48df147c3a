"""A transformers model as `ModelRunner` takes it: with our paged attention in place of its own and of its cache."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from stallwatch.engine.models.context import ForwardContext
from stallwatch.engine.models.lora import Lora
from stallwatch.engine.models.transformers_batch import AttentionCall
from stallwatch.engine.models.transformers_longrope import LongRopeSwitch
from stallwatch.engine.models.transformers_probe import Probed


@dataclass(frozen=True)
class _Spec:
    vocab_size: int
    hidden_size: int
    rope_switch_len: int | None
    vision: None = None


class TransformersDecoder:
    lora: Lora | None = None

    def __init__(self, probed: Probed, rope_switch_len: int | None, dtype: torch.dtype, device: torch.device) -> None:
        self.spec = _Spec(probed.vocab_size, probed.hidden_size, rope_switch_len)
        self.cache_specs = probed.cache_specs
        self.dtype, self.device = dtype, device
        self._batch = probed.batch
        self._longrope = LongRopeSwitch(probed.batch.model, rope_switch_len)

    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        layers = itertools.count()  # by call, since a module may attend twice, or serve several layers

        def attend(call: AttentionCall) -> Tensor:
            heads = torch.cat((call.queries, call.keys, call.values), dim=1).to(self.dtype)
            return context.attend(next(layers), heads, None, call.sinks)

        if context.is_long is not None:
            self._longrope.is_long = context.is_long
        return self._batch.hidden(token_ids, context.positions, attend)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._batch.logits(hidden).to(self.dtype).contiguous()
