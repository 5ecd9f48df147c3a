"""Gemma 4's further embedding of each token for each layer. Every rank computes all of it."""

from __future__ import annotations

import math

import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.distributed import Group
from stallwatch.engine.model_config.slices import Shard
from stallwatch.engine.model_config.spec import ModelSpec
from stallwatch.engine.models.embedding import Embedding
from stallwatch.engine.models.norms import make_norm
from stallwatch.engine.models.weights import Weights


class PerLayerInputs:
    def __init__(self, spec: ModelSpec, shard: Shard, group: Group, weights: Weights) -> None:
        self._size, self._projection_scale = spec.per_layer_input_size, spec.hidden_size**-0.5
        table = weights.embedding("per_layer_embedding")
        self._embedding = Embedding(table, shard.vocab, self._size**0.5, group, weights.dtype)
        self._projection = weights.linear("per_layer_input")
        self._norm = make_norm("per_layer_norm", spec, weights)

    def __call__(self, token_ids: Tensor, x: Tensor) -> Tensor:
        """[tokens, layers, size]"""
        shape = (len(x), -1, self._size)
        projected = self._norm((self._projection(x) * self._projection_scale).view(shape))
        return (projected + self._embedding(token_ids).view(shape)) * math.sqrt(0.5)


class PerLayerGate:
    """What a layer's own input adds to the layer's output `x`."""

    def __init__(self, index: int, spec: ModelSpec, weights: Weights) -> None:
        self._index = index
        self._gate, self._output = (weights.linear(f"{index}.per_layer_{name}") for name in ("gate", "output"))
        self._norm = make_norm(f"{index}.per_layer_norm", spec, weights)

    def __call__(self, x: Tensor, inputs: Tensor) -> Tensor:
        return self._norm(self._output(F.gelu(self._gate(x), approximate="tanh") * inputs[:, self._index]))
