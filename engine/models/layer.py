"""One rank's part of a decoder layer: a mixer and an MLP, each between its norms."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from stallwatch.engine.distributed import Group
from stallwatch.engine.model_config.slices import Shard
from stallwatch.engine.model_config.spec import AttentionSpec, ModelSpec
from stallwatch.engine.models.attention import Attention
from stallwatch.engine.models.context import ForwardContext
from stallwatch.engine.models.mlp import MixtureOfExperts, Mlp
from stallwatch.engine.models.norms import make_add_and_norm, optional_norm
from stallwatch.engine.models.weights import Weights

Mixer = Callable[[Tensor, Tensor | None, ForwardContext], Tensor]
"""The normed tokens and their rotation, to the rank's share of what is added to them."""


class Layer:
    def __init__(self, index: int, spec: ModelSpec, shard: Shard, group: Group, weights: Weights) -> None:
        self._sum = group.sum
        self._mixer_norm = make_add_and_norm(f"{index}.attention_norm", spec, weights)
        self._mixer = _make_mixer(index, spec, shard, weights)
        self._after_mixer = optional_norm(f"{index}.after_attention_norm", spec, weights)
        self._mlp_norm = make_add_and_norm(f"{index}.mlp_norm", spec, weights) if spec.names.mlp_norm else None
        self._mlp: Callable[[Tensor], Tensor] = (
            MixtureOfExperts(str(index), spec, spec.experts, weights)
            if spec.experts and index in spec.experts.layers
            else Mlp(str(index), spec, weights)
        )
        self._after_mlp = optional_norm(f"{index}.after_mlp_norm", spec, weights)

    def __call__(self, x: Tensor, delta: Tensor | None, rotation: Tensor | None, context: ForwardContext) -> Tensor:
        """Returns what is still to be added to `x`, so that the next layer's norm can do that in passing."""
        normed = self._mixer_norm(x, delta)
        mixed = self._mixer(normed, rotation, context)
        if self._mlp_norm is None:
            return self._sum(mixed + self._mlp(normed))
        mixed = self._sum(mixed)
        normed = self._mlp_norm(x, self._after_mixer(mixed) if self._after_mixer else mixed)
        delta = self._sum(self._mlp(normed))
        return self._after_mlp(delta) if self._after_mlp else delta


def _make_mixer(index: int, spec: ModelSpec, shard: Shard, weights: Weights) -> Mixer:
    own = spec.mixers[index]
    assert isinstance(own, AttentionSpec)
    return Attention(index, spec, own, shard, weights)
