"""Rotary position embeddings."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from stallwatch.engine.model_config.spec import Rope


def rotary_table(rope: Rope, head_dim: int, max_len: int, of_neighbours: bool) -> Tensor:
    """[max_len, 2, head_dim] in float32: what multiplies a head, and what multiplies it with each pair swapped."""
    angles = torch.outer(torch.arange(max_len, dtype=torch.float32), _frequencies(rope, head_dim))
    cos, sin = angles.cos(), angles.sin()
    pair_axis = -1 if of_neighbours else -2
    table = torch.stack((torch.stack((cos, cos), pair_axis), torch.stack((-sin, sin), pair_axis)), dim=1).flatten(2)
    if rope.rope_type == "yarn":
        table *= rope.attention_factor or 0.1 * math.log(max(rope.factor, 1)) + 1
    return table


def rotate_neighbours(heads: Tensor, rotation: Tensor) -> Tensor:
    swapped = heads.reshape(*heads.shape[:-1], -1, 2).flip(-1).flatten(-2)
    return torch.addcmul(heads * rotation[:, :1], swapped, rotation[:, 1:])


def _frequencies(rope: Rope, head_dim: int) -> Tensor:
    """Scaling slows the pairs that turn only a few times in the original context, and keeps the fast ones."""
    plain: Tensor = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    original_len = rope.original_max_position_embeddings
    if rope.rope_type == "linear":
        slowed = torch.ones_like(plain)
    elif rope.rope_type == "llama3":
        turns = plain * original_len / math.tau
        slowed = (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)
    elif rope.rope_type == "yarn":
        first, last = (
            head_dim / 2 * math.log(original_len / (beta * math.tau), rope.rope_theta)
            for beta in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        slowed = (torch.arange(head_dim // 2) - first) / max(last - first, 1e-3)
    else:
        return plain
    return torch.lerp(plain, plain / rope.factor, slowed.clamp(0, 1))
