"""A rank's part of a layer's MLP, dense or a mixture of experts. The ranks' results are still to be summed."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.model_config.spec import Experts, ModelSpec
from stallwatch.engine.models.weights import Weights

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class Mlp:
    def __init__(self, name: str, spec: ModelSpec, weights: Weights) -> None:
        self._up = weights.linear(f"{name}.up")
        self._down = weights.linear(f"{name}.down")
        self._activate = activation = _ACTIVATIONS[spec.activation]
        if len(spec.names.mlp.up) == 2:
            self._activate = weights.fused.gate if spec.activation == "silu" else functools.partial(_gate, activation)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._activate(self._up(x)))


def _gate(activation: Callable[[Tensor], Tensor], gates_and_ups: Tensor) -> Tensor:
    gates, ups = gates_and_ups.chunk(2, dim=-1)
    return activation(gates) * ups


class MixtureOfExperts:
    """The host reads how many tokens each expert got, so a CUDA graph can't record this."""

    def __init__(self, name: str, spec: ModelSpec, experts: Experts, weights: Weights) -> None:
        self._settings = experts
        self._router = weights.tensor(f"{name}.router")
        self._experts = [Mlp(f"{name}.{number}", spec, weights) for number in range(experts.count)]

    def __call__(self, x: Tensor) -> Tensor:
        per_token = self._settings.per_token
        shares, chosen = F.linear(x, self._router).softmax(-1, dtype=torch.float32).topk(per_token)
        if self._settings.renormalises:
            shares = shares / shares.sum(-1, keepdim=True)
        by_expert = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self._experts)).tolist()
        batches = x[by_expert // per_token].split_with_sizes(counts)
        results = torch.cat([expert(batch) for expert, batch in zip(self._experts, batches, strict=True) if len(batch)])
        by_token = torch.empty_like(results).index_copy_(0, by_expert, results).view(len(x), per_token, -1)
        return (by_token * shares[:, :, None].to(x.dtype)).sum(1)
