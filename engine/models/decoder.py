"""One rank's part of a Llama-style decoder. `ModelSpec` makes it Llama, Mistral, Qwen2 or Qwen3."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.models.linear import Linear, LinearFactory
from stallwatch.engine.models.rotary import rotary_table, rotate
from stallwatch.engine.models.sharding import Shard
from stallwatch.engine.models.spec import ModelSpec
from stallwatch.engine.ranks.group import Group

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Layer index, queries, new keys and new values, each [tokens, heads, head_dim], to the attended values."""
Read = Callable[[str], Tensor | None]
"""The tensor of that name in the rank's weight table, or None where the model has none."""


class Weights:
    """Tensors are read as the layers ask for them, so a repacked matrix never exists twice for long."""

    def __init__(self, read: Read, make_linear: LinearFactory) -> None:
        self._read = read
        self.make_linear = make_linear

    def tensor(self, name: str) -> Tensor:
        tensor = self._read(name)
        assert tensor is not None, f"{name} is not in the weight table"
        return tensor

    def linear(self, name: str) -> Linear:
        return self.make_linear(self.tensor(name), self._read(f"{name}.bias"))

    def norm(self, name: str, eps: float) -> Callable[[Tensor], Tensor]:
        weight = self.tensor(name)
        return lambda x: torch.rms_norm(x, weight.shape, weight, eps)


class Layer:
    def __init__(self, index: int, spec: ModelSpec, shard: Shard, group: Group, weights: Weights) -> None:
        self._index = index
        self._group = group
        self._head_dim = spec.head_dim
        self._head_counts = [len(shard.heads), len(shard.kv_heads), len(shard.kv_heads)]
        self._attention_norm = weights.norm(f"{index}.attention_norm", spec.norm_eps)
        self._qkv = weights.linear(f"{index}.qkv")
        self._qk_norms = [weights.norm(f"{index}.{x}_norm", spec.norm_eps) for x in "qk" if spec.qk_norm]
        self._output = weights.linear(f"{index}.output")
        self._mlp_norm = weights.norm(f"{index}.mlp_norm", spec.norm_eps)
        self._gate_up = weights.linear(f"{index}.gate_up")
        self._down = weights.linear(f"{index}.down")

    def __call__(self, x: Tensor, rotation: Tensor, attend: Attend) -> Tensor:
        heads = self._qkv(self._attention_norm(x)).view(len(x), -1, self._head_dim)
        queries, keys, values = heads.split_with_sizes(self._head_counts, dim=1)
        if self._qk_norms:
            queries, keys = self._qk_norms[0](queries), self._qk_norms[1](keys)
        attended = attend(self._index, rotate(queries, rotation), rotate(keys, rotation), values)
        x = x + self._group.sum(self._output(attended.flatten(1)))
        gate, up = self._gate_up(self._mlp_norm(x)).chunk(2, dim=-1)
        return x + self._group.sum(self._down(F.silu(gate) * up))


class Decoder:
    def __init__(self, spec: ModelSpec, shard: Shard, group: Group, weights: Weights, max_len: int) -> None:
        self.spec = spec
        self.shard = shard
        self._group = group
        self._embedding = weights.tensor("embedding")
        self.dtype, self.device = self._embedding.dtype, self._embedding.device
        self._rotations = rotary_table(spec.rope, spec.head_dim, max_len).to(self.device, self.dtype)
        self._layers = [Layer(index, spec, shard, group, weights) for index in range(spec.num_layers)]
        self._norm = weights.norm("norm", spec.norm_eps)
        self._head = weights.make_linear(self._embedding, None) if spec.tied_embeddings else weights.linear("head")

    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The tokens of all requests lie end to end: [tokens] to [tokens, hidden]."""
        x = self._embed(token_ids)
        rotation = self._rotations[positions]
        for layer in self._layers:
            x = layer(x, rotation, attend)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, vocabulary], the same on every rank."""
        return self._group.join_columns(self._head(self._norm(hidden)), self.spec.vocab_size)

    def _embed(self, token_ids: Tensor) -> Tensor:
        if self._group.size == 1:
            return F.embedding(token_ids, self._embedding)
        offsets = token_ids - self.shard.vocab.start
        nearest = offsets.clamp(0, len(self.shard.vocab) - 1)
        return self._group.sum(F.embedding(nearest, self._embedding) * (nearest == offsets)[:, None])
