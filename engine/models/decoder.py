"""One rank's part of a decoder. `ModelSpec` makes it any of the native families."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.distributed import Group
from stallwatch.engine.model_config.sharding import Shard
from stallwatch.engine.model_config.spec import ModelSpec
from stallwatch.engine.models.mlp import MixtureOfExperts, Mlp
from stallwatch.engine.models.rotary import rotary_table, rotate_neighbours
from stallwatch.engine.models.weights import Weights

Attend = Callable[[int, Tensor, Tensor | None], Tensor]
"""Layer index, heads and rotation, as `fused.rotate_and_store` takes them, to the attended values."""


class Attention:
    def __init__(self, index: int, spec: ModelSpec, shard: Shard, weights: Weights) -> None:
        self._index = index
        self._head_dim, self._query_scale = spec.head_dim, spec.query_scale
        self._head_counts = [len(shard.heads), len(shard.kv_heads), len(shard.kv_heads)]
        self._rotates_neighbours = spec.rotates_neighbours
        self._qkv = weights.linear(f"{index}.qkv")
        self._qk_norms = [weights.norm(f"{index}.{x}_norm", spec) for x in "qk" if spec.qk_norm != "none"]
        self._output = weights.linear(f"{index}.output")

    def __call__(self, x: Tensor, rotation: Tensor | None, attend: Attend) -> Tensor:
        heads = self._qkv(x).view(x.shape[0], -1, self._head_dim)
        if self._qk_norms or self._query_scale != 1 or self._rotates_neighbours:
            self._adjust(heads, rotation)
        attended = attend(self._index, heads, None if self._rotates_neighbours else rotation)
        return self._output(attended.flatten(1))

    def _adjust(self, heads: Tensor, rotation: Tensor | None) -> None:
        """In place: what only some families do, and the fused kernels don't."""
        queries, keys, _ = heads.split_with_sizes(self._head_counts, dim=1)
        for part, norm in zip((queries, keys), self._qk_norms, strict=False):
            part.copy_(norm(part))
        if self._query_scale != 1:
            queries *= self._query_scale
        if self._rotates_neighbours and rotation is not None:
            for part in (queries, keys):
                part.copy_(rotate_neighbours(part, rotation))


class Layer:
    def __init__(self, index: int, spec: ModelSpec, shard: Shard, group: Group, weights: Weights) -> None:
        self._sum = group.sum
        self.has_own_rope = bool(spec.window_rope and spec.windows[index])
        self._attention_norm = weights.add_and_norm(f"{index}.attention_norm", spec)
        self._attention = Attention(index, spec, shard, weights)
        self._mlp_norm = weights.add_and_norm(f"{index}.mlp_norm", spec) if f"{index}.mlp_norm" in weights else None
        self._after_attention, self._after_mlp = (
            weights.norm(name, spec) if name in weights else None
            for name in (f"{index}.after_attention_norm", f"{index}.after_mlp_norm")
        )
        self._mlp: Callable[[Tensor], Tensor] = (
            MixtureOfExperts(str(index), spec, spec.experts, weights)
            if spec.experts and index in spec.experts.layers
            else Mlp(str(index), spec, weights)
        )

    def __call__(self, x: Tensor, delta: Tensor | None, rotation: Tensor | None, attend: Attend) -> Tensor:
        """Returns what is still to be added to `x`, so that the next layer's norm can do that in passing."""
        normed = self._attention_norm(x, delta)
        attended = self._attention(normed, rotation, attend)
        if self._mlp_norm is None:
            return self._sum(attended + self._mlp(normed))
        attended = self._sum(attended)
        normed = self._mlp_norm(x, self._after_attention(attended) if self._after_attention else attended)
        mixed = self._sum(self._mlp(normed))
        return self._after_mlp(mixed) if self._after_mlp else mixed


class Decoder:
    def __init__(self, spec: ModelSpec, shard: Shard, group: Group, weights: Weights, max_len: int) -> None:
        self.spec = spec
        self.shard = shard
        self._group = group
        self._embedding = weights.tensor("embedding")
        self.dtype, self.device = self._embedding.dtype, self._embedding.device
        self._embedding_scale = float(torch.tensor(spec.embedding_scale, dtype=self.dtype))  # rounded, as in training
        self._positions = weights.tensor("positions") if "positions" in weights else None
        self._rotations, self._window_rotations = (
            rotary_table(rope, spec.head_dim, max_len, spec.rotates_neighbours).to(self.device, self.dtype)
            if rope
            else None
            for rope in (spec.rope, spec.window_rope)
        )
        self._layers = [Layer(index, spec, shard, group, weights) for index in range(spec.num_layers)]
        self._norm = weights.add_and_norm("norm", spec)
        self._head = weights.make_linear(self._embedding, None) if spec.tied_embeddings else weights.linear("head")

    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The tokens of all requests lie end to end: [tokens] to [tokens, hidden]."""
        x = self._embed(token_ids)
        if self._embedding_scale != 1:
            x = x * self._embedding_scale
        if self._positions is not None:
            x = x + self._positions[positions]
        rotation, window_rotation = (
            None if table is None else table[positions] for table in (self._rotations, self._window_rotations)
        )
        delta = None
        for layer in self._layers:
            delta = layer(x, delta, window_rotation if layer.has_own_rope else rotation, attend)
        return self._norm(x, delta)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, vocabulary], the same on every rank."""
        logits = self._head(hidden)
        if self.spec.logit_scale != 1:
            logits = logits * self.spec.logit_scale
        if cap := self.spec.logit_cap:
            logits = (logits / cap).tanh() * cap
        return self._group.join_columns(logits, self.spec.vocab_size)

    def _embed(self, token_ids: Tensor) -> Tensor:
        if self._group.size == 1:
            return F.embedding(token_ids, self._embedding)
        offsets = token_ids - self.shard.vocab.start
        nearest = offsets.clamp(0, len(self.shard.vocab) - 1)
        return self._group.sum(F.embedding(nearest, self._embedding) * (nearest == offsets)[:, None])
