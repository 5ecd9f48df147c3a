"""A checkpoint's layer for multi-token prediction, which drafts from the model's own hidden states."""

from __future__ import annotations

import torch
from torch import Tensor

from stallwatch.engine.distributed import Group
from stallwatch.engine.model_config.sharding import shard_for
from stallwatch.engine.model_config.spec import ModelSpec
from stallwatch.engine.models.context import ForwardContext
from stallwatch.engine.models.decoder import Decoder
from stallwatch.engine.models.norms import make_norm
from stallwatch.engine.models.weights import Weights


class MultiTokenPredictor(Decoder):
    """A decoder of one layer, whose input joins a token's embedding with the hidden state that predicted the token."""

    def __init__(self, spec: ModelSpec, weights: Weights, max_tokens: int, vocabulary_of: Decoder | None) -> None:
        super().__init__(spec, shard_for(spec, 0, 1), Group(), weights, vocabulary_of)
        self._embedding_norm = make_norm("embedding_norm", spec, weights)
        self._hidden_norm = make_norm("hidden_norm", spec, weights)
        self._join = weights.linear("join")
        self.previous_hidden = torch.zeros(max_tokens, spec.hidden_size, dtype=self.dtype, device=self.device)
        """Fill in a row for each token before a pass. It stays in one place, so graphs can read it."""

    def _inputs(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        embedded = self._embedding_norm(super()._inputs(token_ids, context))
        hidden = self._hidden_norm(self.previous_hidden[: len(token_ids)])
        return self._join(torch.cat([embedded, hidden], dim=1))
