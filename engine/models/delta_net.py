"""A rank's part of a layer's gated delta net. The ranks' results are still to be summed."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.kernels.delta_net import DeltaNetWeights, RecurrentBatch
from stallwatch.engine.model_config.spec import ModelSpec
from stallwatch.engine.models.context import ForwardContext
from stallwatch.engine.models.weights import Weights


class GatedDeltaNet:
    def __init__(self, index: int, spec: ModelSpec, weights: Weights) -> None:
        self._index, self._eps = index, spec.norm_eps
        self._kernel = weights.delta_net
        self._qkvz, self._ba, self._output = (weights.linear(f"{index}.{name}") for name in ("qkvz", "ba", "output"))
        conv, log_decay, step_bias = (
            weights.tensor(f"{index}.{name}", torch.float32) for name in ("conv", "log_decay", "step_bias")
        )
        self._weights = DeltaNetWeights(conv[:, 0].T.contiguous(), -log_decay.exp(), step_bias)
        self._norm = weights.tensor(f"{index}.output_norm")

    def __call__(self, x: Tensor, _rotation: Tensor | None, context: ForwardContext) -> Tensor:
        projected, gates, channels = self._qkvz(x), self._ba(x), self._weights.conv.shape[1]

        def recurrence(batch: RecurrentBatch, conv: Tensor, state: Tensor) -> Tensor:
            return self._kernel(self._weights, batch, projected[:, :channels], gates, conv, state)

        read = context.recur(self._index, recurrence)
        normed = torch.rms_norm(read, self._norm.shape, self._norm, self._eps)
        return self._output(normed.flatten(1) * F.silu(projected[:, channels:]))
