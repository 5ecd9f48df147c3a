"""One rank's part of a decoder. `ModelSpec` makes it any of the native families."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.models.anatomy import ModelSpec
from stallwatch.engine.models.mlp import MixtureOfExperts, Mlp
from stallwatch.engine.models.rotary import rotary_table, rotate_halves, rotate_neighbours
from stallwatch.engine.models.sharding import Shard
from stallwatch.engine.models.weights import Weights
from stallwatch.engine.ranks.group import Group

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Layer index, queries, new keys and new values, each [tokens, heads, head_dim], to the attended values."""


class Attention:
    def __init__(self, index: int, spec: ModelSpec, shard: Shard, weights: Weights) -> None:
        self._index = index
        self._head_dim, self._query_scale = spec.head_dim, spec.query_scale
        self._head_counts = [len(shard.heads), len(shard.kv_heads), len(shard.kv_heads)]
        self._rotate = rotate_neighbours if spec.rotates_neighbours else rotate_halves
        self._qkv = weights.linear(f"{index}.qkv")
        self._qk_norms = [weights.norm(f"{index}.{x}_norm", spec) for x in "qk" if spec.qk_norm != "none"]
        self._output = weights.linear(f"{index}.output")

    def __call__(self, x: Tensor, rotation: Tensor | None, attend: Attend) -> Tensor:
        heads = self._qkv(x).view(len(x), -1, self._head_dim)
        queries, keys, values = heads.split_with_sizes(self._head_counts, dim=1)
        if self._qk_norms:
            queries, keys = self._qk_norms[0](queries), self._qk_norms[1](keys)
        if self._query_scale != 1:
            queries = queries * self._query_scale
        if rotation is None:
            queries = queries.contiguous()
        else:
            queries, keys = self._rotate(queries, rotation), self._rotate(keys, rotation)
        return self._output(attend(self._index, queries, keys, values).flatten(1))


class Layer:
    def __init__(self, index: int, spec: ModelSpec, shard: Shard, group: Group, weights: Weights) -> None:
        self._sum = group.sum
        self.has_own_rope = bool(spec.window_rope and spec.windows[index])
        self._attention_norm = weights.norm(f"{index}.attention_norm", spec)
        self._attention = Attention(index, spec, shard, weights)
        self._after_attention, self._mlp_norm, self._after_mlp = (
            weights.norm(name, spec) if name in weights else None
            for name in (f"{index}.after_attention_norm", f"{index}.mlp_norm", f"{index}.after_mlp_norm")
        )
        self._mlp: Callable[[Tensor], Tensor] = (
            MixtureOfExperts(str(index), spec, spec.experts, weights)
            if spec.experts and index in spec.experts.layers
            else Mlp(str(index), spec, weights)
        )

    def __call__(self, x: Tensor, rotation: Tensor | None, attend: Attend) -> Tensor:
        normed = self._attention_norm(x)
        attended = self._attention(normed, rotation, attend)
        if self._mlp_norm is None:
            return x + self._sum(attended + self._mlp(normed))
        attended = self._sum(attended)
        x = x + (self._after_attention(attended) if self._after_attention else attended)
        mixed = self._sum(self._mlp(self._mlp_norm(x)))
        return x + (self._after_mlp(mixed) if self._after_mlp else mixed)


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
        self._norm = weights.norm("norm", spec)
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
        for layer in self._layers:
            x = layer(x, window_rotation if layer.has_own_rope else rotation, attend)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, vocabulary], the same on every rank."""
        logits = self._head(self._norm(hidden))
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
