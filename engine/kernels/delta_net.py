"""The gated delta net in torch: a short causal convolution, then the gated delta rule.

Each head has a matrix that maps keys to values. A token lets it decay, moves what it gives for the token's key
toward the token's value, and reads it with its query. `delta_net_reference.py` does just that, token by token.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.kernels.layout import BatchLayout

L2_EPS = 1e-6
_BLOCK = 64
_LEAST_LOG_DECAY = -40.0  # anything smaller counts as zero, or its products would be denormal, and slow


class DeltaNetWeights(NamedTuple):
    """In float32."""

    conv: Tensor
    """[conv_width, channels], the oldest token's row first."""
    decay_rates: Tensor
    """[heads], negative."""
    step_biases: Tensor
    """[heads]"""


class Chunk(NamedTuple):
    """A sequence with several new tokens, as the host knows it."""

    offset: int
    num_tokens: int
    start: int
    state_slot: int


class RecurrentBatch(NamedTuple):
    layout: BatchLayout
    slots: Tensor
    """[sequences]: each one's index in the two state tensors."""
    chunks: Sequence[Chunk]
    """The sequences after the decodes. Empty in a CUDA graph, where only `layout` knows them."""
    by_token: bool = False
    """The chunks are drafts, which are to be rounded as decodes are."""


DeltaNetKernel = Callable[[DeltaNetWeights, RecurrentBatch, Tensor, Tensor, Tensor, Tensor], Tensor]
Recurrence = Callable[[RecurrentBatch, Tensor, Tensor], Tensor]
"""A layer's kernel with its weights and the step's tokens, which still takes the batch and the two state tensors."""


def delta_net(
    weights: DeltaNetWeights, batch: RecurrentBatch, qkv: Tensor, ba: Tensor, conv: Tensor, state: Tensor
) -> Tensor:
    """Returns [tokens, heads, value_dim], and updates `conv` and `state`. Position 0 starts from zeros.

    qkv: [tokens, channels], whose rows may lie apart. ba: [tokens, 2 * heads], the logits of writing and of decay.
    conv: [slots, conv_width - 1, channels]. state: [slots, heads, key_dim, value_dim] in float32.
    """
    result = qkv.new_empty((len(qkv), state.shape[1], state.shape[3]))
    if count := batch.layout.num_decodes:
        slots, is_new = batch.slots[:count], batch.layout.starts[:count] == 0
        own_conv = conv.index_select(0, slots).masked_fill_(is_new[:, None, None], 0)
        own_state = state.index_select(0, slots).masked_fill_(is_new[:, None, None, None], 0)
        result[:count] = _advance(weights, qkv[:count, None], ba[:count, None], own_conv, own_state)[:, 0]
        conv.index_copy_(0, slots, own_conv)
        state.index_copy_(0, slots, own_state)
    for offset, count, start, slot in batch.chunks:
        own_conv, own_state = conv[slot : slot + 1], state[slot : slot + 1]
        if start == 0:
            own_conv.zero_()
            own_state.zero_()
        for first in range(offset, offset + count, _BLOCK):
            block = slice(first, min(first + _BLOCK, offset + count))
            result[block] = _advance(weights, qkv[None, block], ba[None, block], own_conv, own_state)[0]
    return result


def _advance(weights: DeltaNetWeights, qkv: Tensor, ba: Tensor, conv: Tensor, state: Tensor) -> Tensor:
    """As `delta_net`, for sequences with equally many tokens: [sequences, tokens, ...]."""
    (num_sequences, count, _), (_, num_heads, key_dim, value_dim) = qkv.shape, state.shape
    inputs = torch.cat((conv, qkv), dim=1)
    conv.copy_(inputs[:, count:])
    mixed = inputs[:, :count] * weights.conv[0]
    for age in range(1, len(weights.conv)):
        mixed.addcmul_(inputs[:, age : age + count], weights.conv[age])
    mixed = F.silu(mixed, inplace=True)

    def by_head(x: Tensor) -> Tensor:
        """[sequences, tokens, heads or key heads, width] to [sequences * heads, tokens, width]."""
        return x.transpose(1, 2).repeat_interleave(num_heads // x.shape[2], dim=1).flatten(0, 1)

    pairs = torch.unflatten(mixed[..., : -num_heads * value_dim], -1, (2, -1, key_dim))
    pairs = pairs * (pairs.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
    queries_and_keys = by_head(pairs.transpose(1, 2).flatten(1, 2))
    values = by_head(torch.unflatten(mixed[..., -num_heads * value_dim :], -1, (num_heads, value_dim)))
    ba = ba.float()
    strengths = by_head(ba[..., :num_heads, None].sigmoid())
    log_decays = by_head((weights.decay_rates * F.softplus(ba[..., num_heads:] + weights.step_biases))[..., None])
    read = _delta_rule(queries_and_keys, values, strengths, log_decays, state.flatten(0, 1))
    return torch.unflatten(read, 0, (num_sequences, num_heads)).transpose(1, 2) / math.sqrt(key_dim)


def _delta_rule(
    queries_and_keys: Tensor, values: Tensor, strengths: Tensor, log_decays: Tensor, state: Tensor
) -> Tensor:
    """A block of tokens in a few matrix products. All is [heads, tokens, width], the queries' tokens before the keys'.

    What a token writes depends on what the earlier ones wrote, which makes a triangular system of equations.
    """
    count, keys = values.shape[1], queries_and_keys[:, values.shape[1] :]
    elapsed = log_decays.cumsum(1)
    since_start, between = _decay(elapsed), _decay(elapsed - elapsed.mT).tril_()
    recalled = torch.unflatten(queries_and_keys @ state, 1, (2, count)) * since_start[:, None]
    overlaps = torch.unflatten(queries_and_keys @ keys.mT, 1, (2, count)) * between[:, None]
    written = strengths * (values - recalled[:, 1])
    if count > 1:
        written = torch.linalg.solve_triangular(strengths * overlaps[:, 1], written, upper=False, unitriangular=True)
    state.mul_(since_start[:, -1:]).baddbmm_(keys.mT * between[:, -1:], written)
    return torch.baddbmm(recalled[:, 0], overlaps[:, 0], written)


def _decay(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(_LEAST_LOG_DECAY, 0).exp_().masked_fill_(log_decay < _LEAST_LOG_DECAY, 0)
