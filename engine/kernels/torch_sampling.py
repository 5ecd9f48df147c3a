"""Sampling on the host, without sorting the vocabulary."""

from __future__ import annotations

import random

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 256


def sample(logits: Tensor, temperatures: Tensor, top_ps: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """logits: [rows, vocabulary]; the rest: [rows].

    Chance depends on the seed and position alone, so ranks agree, and batching and preemption don't matter.
    """
    tokens = logits.argmax(-1)
    for row, temperature in enumerate(temperatures.tolist()):
        if temperature > 0:
            key = random.Random(int(seeds[row]) << 32 | int(positions[row])).getrandbits(32)  # all torch uses
            scores = logits[row].float().cpu()
            probabilities = ((scores - scores.max()) / temperature).softmax(-1)
            tokens[row] = _draw(probabilities, float(top_ps[row]), torch.Generator().manual_seed(key))
    return tokens


def _draw(probabilities: Tensor, top_p: float, chance: torch.Generator) -> int:
    """Draw until the token is in the nucleus. A miss rules out all that are no likelier, so few are needed."""
    while True:
        # First a block and then a token in it, which needs a hundredth of the random numbers.
        blocks = F.pad(probabilities, (0, -len(probabilities) % _BLOCK)).view(-1, _BLOCK)
        block = _race(blocks.sum(-1), chance)
        token = block * _BLOCK + _race(blocks[block], chance)
        if top_p == 1:
            return token
        probabilities = probabilities * (probabilities > probabilities[token])
        if not probabilities.sum() >= top_p:  # written so, because NaN must end the loop too
            return token


def _race(weights: Tensor, chance: torch.Generator) -> int:
    """Unlike a search of the cumulative sum, this is hardly ever swayed by the rounding of another batch size."""
    return int((weights / torch.empty_like(weights).exponential_(generator=chance).clamp_(min=1e-30)).argmax())
