"""What the delta net's fast paths must compute, one token at a time."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.kernels.delta_net import L2_EPS, DeltaNetWeights, RecurrentBatch


def delta_net(
    weights: DeltaNetWeights, batch: RecurrentBatch, qkv: Tensor, ba: Tensor, conv: Tensor, state: Tensor
) -> Tensor:
    (_, num_heads, key_dim, value_dim), layout, results = state.shape, batch.layout, []
    for slot, offset, start, count in zip(batch.slots, layout.offsets, layout.starts, layout.counts, strict=True):
        if start == 0:
            conv[slot], state[slot] = 0, 0
        for token in range(offset, offset + count):
            window = torch.cat((conv[slot], qkv[token, None]))
            conv[slot] = window[1:]
            mixed = F.silu((window * weights.conv).sum(0))
            pairs = mixed[: -num_heads * value_dim].view(2, -1, key_dim)
            pairs = pairs / (pairs.square().sum(-1, keepdim=True) + L2_EPS).sqrt()
            query, key = pairs.repeat_interleave(num_heads // pairs.shape[1], dim=1)
            value = mixed[-num_heads * value_dim :].view(num_heads, value_dim)
            strength, step = ba[token].float().chunk(2)
            state[slot] *= (weights.decay_rates * F.softplus(step + weights.step_biases)).exp()[:, None, None]
            error = value - torch.einsum("hk,hkv->hv", key, state[slot])
            state[slot] += torch.einsum("h,hk,hv->hkv", strength.sigmoid(), key, error)
            results.append(torch.einsum("hk,hkv->hv", query, state[slot]) / key_dim**0.5)
    return torch.stack(results).to(qkv.dtype)
