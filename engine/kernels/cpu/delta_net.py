"""`delta_net.delta_net` in C, for float32."""

from __future__ import annotations

from torch import Tensor

from stallwatch.engine.kernels.cpu.launch import launch
from stallwatch.engine.kernels.delta_net import L2_EPS, DeltaNetWeights, RecurrentBatch


def delta_net(
    weights: DeltaNetWeights, batch: RecurrentBatch, qkv: Tensor, ba: Tensor, conv: Tensor, state: Tensor
) -> Tensor:
    mixed, result = qkv.new_empty(qkv.shape), qkv.new_empty((len(qkv), state.shape[1], state.shape[3]))
    columns = batch.slots, batch.layout.offsets, batch.layout.starts, batch.layout.counts
    sizes = len(batch.slots), conv.shape[2], conv.shape[1], *state.shape[1:]
    launch("delta_net", *weights, qkv.contiguous(), ba, conv, state, mixed, result, *columns, *sizes, L2_EPS)
    return result
