"""A rank's part of a layer's MLP, dense or a mixture of experts. The ranks' results are still to be summed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.kernels.fp8 import Fp8Linear
from stallwatch.engine.kernels.products import SigmoidGate
from stallwatch.engine.model_config.spec import Experts, MlpNames, ModelSpec
from stallwatch.engine.models.weights import Weights

Activation = Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, Activation] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
_GELU_TANH = SigmoidGate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # (1 + tanh(x)) / 2 = sigmoid(2x)


class Mlp:
    def __init__(self, name: str, spec: ModelSpec, weights: Weights) -> None:
        self._up = weights.linear(f"{name}.up")
        down, activate = weights.linear(f"{name}.down"), _activation(spec, spec.names.mlp, weights)
        self._activate_and_project: Activation = lambda x: down(activate(x))
        if isinstance(down, Fp8Linear) and activate is weights.fused.gate:
            self._activate_and_project = functools.partial(down, gates=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self._activate_and_project(self._up(x))


class MixtureOfExperts:
    """Every rank holds a slice of every expert, so all do the same work whichever are chosen."""

    def __init__(self, name: str, spec: ModelSpec, experts: Experts, weights: Weights) -> None:
        self._settings, self._products = experts, weights.products
        self._router = weights.linear(f"{name}.router")
        self._expert_scales = weights.tensor(f"{name}.expert_scales") if experts.scales else None
        self._up, self._down = (
            weights.grouped_linear([f"{name}.{number}.{part}" for number in range(experts.count)])
            for part in ("up", "down")
        )
        self._activate = _activation(spec, experts.names, weights)
        if experts.swiglu:
            slope, limit = experts.swiglu
            self._activate = functools.partial(
                weights.products.sigmoid_gate, SigmoidGate(slope, limit=limit, offset=1.0)
            )
        self._shared = None
        if experts.shared:
            self._shared = Mlp(f"{name}.shared", spec, weights), weights.linear(f"{name}.shared_gate")

    def __call__(self, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        scores, settings = self._router(x if router_input is None else router_input), self._settings
        routing = self._products.route(scores, settings.per_token, settings.renormalises, self._expert_scales)
        results = self._down(self._activate(self._up(x, routing)), routing)
        if self._shared is None:
            return self._products.combine(results, routing)
        shared, shared_gate = self._shared
        return self._products.combine(results, routing, (shared(x), shared_gate(x)))


def _activation(spec: ModelSpec, names: MlpNames, weights: Weights) -> Activation:
    if len(names.up) == 1 and not names.stacked:
        return _ACTIVATIONS[spec.activation]
    if spec.activation == "gelu_tanh":
        return functools.partial(weights.products.sigmoid_gate, _GELU_TANH)
    return weights.fused.gate if spec.activation == "silu" else functools.partial(_gate, _ACTIVATIONS[spec.activation])


def _gate(activation: Activation, gates_and_ups: Tensor) -> Tensor:
    gates, ups = gates_and_ups.chunk(2, dim=-1)
    return activation(gates) * ups
