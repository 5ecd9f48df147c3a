"""One rank's part of a decoder layer: a mixer and an MLP, each between its norms."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from stallwatch.engine.distributed import Group
from stallwatch.engine.model_config.slices import Shard
from stallwatch.engine.model_config.spec import AttentionSpec, Experts, ModelSpec
from stallwatch.engine.models.attention import Attention
from stallwatch.engine.models.context import ForwardContext
from stallwatch.engine.models.delta_net import GatedDeltaNet
from stallwatch.engine.models.mlp import MixtureOfExperts, Mlp
from stallwatch.engine.models.norms import make_add_and_norm, make_norm, optional_norm
from stallwatch.engine.models.per_layer_inputs import PerLayerGate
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
        experts = spec.experts if spec.experts and index in spec.experts.layers else None
        self._mlp: Callable[[Tensor], Tensor] = (
            MixtureOfExperts(str(index), spec, experts, weights)
            if experts and not experts.beside_mlp
            else Mlp(str(index), spec, weights)
        )
        self._side_experts = (
            _SideExperts(index, spec, experts, group, weights) if experts and experts.beside_mlp else None
        )
        self._after_mlp = optional_norm(f"{index}.after_mlp_norm", spec, weights)
        self._per_layer_gate = PerLayerGate(index, spec, weights) if spec.per_layer_input_size else None
        self._scale = weights.tensor(f"{index}.scale") if spec.scales_layers else None

    def __call__(
        self,
        x: Tensor,
        delta: Tensor | None,
        rotation: Tensor | None,
        per_layer_inputs: Tensor | None,
        context: ForwardContext,
    ) -> Tensor | None:
        """Returns what is still to be added to `x`, so that the next layer's norm can do that in passing."""
        normed = self._mixer_norm(x, delta)
        mixed = self._mixer(normed, rotation, context)
        if self._mlp_norm is None:
            return self._sum(mixed + self._mlp(normed))
        mixed = self._sum(mixed)
        normed = self._mlp_norm(x, self._after_mixer(mixed) if self._after_mixer else mixed)
        delta = self._sum(self._mlp(normed))
        if self._side_experts:
            delta = self._side_experts(x, delta)
        if self._after_mlp:
            delta = self._after_mlp(delta)
        if self._per_layer_gate and per_layer_inputs is not None:
            delta = self._per_layer_gate(x.add_(delta), per_layer_inputs)
        if self._scale is None:
            return delta
        x.add_(delta).mul_(self._scale)
        return None


class _SideExperts:
    """Gemma 4's experts. They and their router have norms of their own, and their result joins the dense MLP's."""

    def __init__(self, index: int, spec: ModelSpec, experts: Experts, group: Group, weights: Weights) -> None:
        self._sum, self._router_scale = group.sum, spec.hidden_size**-0.5
        self._experts = MixtureOfExperts(str(index), spec, experts, weights)
        self._router_norm, self._norm, self._after_experts, self._after_dense = (
            make_norm(f"{index}.{name}_norm", spec, weights)
            for name in ("router", "experts", "after_experts", "after_dense")
        )

    def __call__(self, x: Tensor, dense_result: Tensor) -> Tensor:
        result = self._sum(self._experts(self._norm(x), self._router_norm(x) * self._router_scale))
        return self._after_dense(dense_result) + self._after_experts(result)


def _make_mixer(index: int, spec: ModelSpec, shard: Shard, weights: Weights) -> Mixer:
    own = spec.mixers[index]
    if isinstance(own, AttentionSpec):
        return Attention(index, spec, own, shard, weights)
    return GatedDeltaNet(index, spec, weights)
