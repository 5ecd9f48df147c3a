"""Sampling on the CPU, without sorting the vocabulary."""

from __future__ import annotations

import random

import torch
from torch import Tensor


def sample(logits: Tensor, temperatures: Tensor, top_ps: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """logits: [rows, vocabulary]; the rest: [rows].

    Chance depends on the seed and position alone, so ranks agree, and batching and preemption don't matter.
    """
    tokens = logits.argmax(-1)
    for row, temperature in enumerate(temperatures.tolist()):
        if temperature > 0:
            chance = random.Random(int(seeds[row]) << 32 | int(positions[row]))
            scores = logits[row].float()
            probabilities = ((scores - scores.max()) / temperature).softmax(-1)
            tokens[row] = _draw(probabilities, float(top_ps[row]), chance)
    return tokens


def _draw(probabilities: Tensor, top_p: float, chance: random.Random) -> int:
    """Draw until the token is in the nucleus. A miss rules out all that are no likelier, so few are needed."""
    while True:
        cumulative = probabilities.cumsum(0, dtype=torch.float64)
        drawn = torch.searchsorted(cumulative, chance.random() * cumulative[-1], right=True)
        token = min(int(drawn), len(cumulative) - 1)  # NaN logits must not yield an id out of range
        if top_p == 1:
            return token
        probabilities = probabilities * (probabilities > probabilities[token])
        if not probabilities.sum() >= top_p:
            return token
