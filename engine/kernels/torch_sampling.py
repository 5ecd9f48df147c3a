"""Sampling on the host, and logprobs on any device, without sorting the vocabulary."""

from __future__ import annotations

import math
import random

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.kernels.sampling_state import SamplingState, Scored, Settings

_BLOCK = 256


def sample(logits: Tensor, state: SamplingState, rows: Tensor, positions: Tensor) -> Tensor:
    tokens = _argmax(logits)
    for index, values in enumerate(state.settings[rows].tolist()):
        settings = Settings(*values)
        if settings.temperature == 0 and not settings.has_penalties:
            continue
        row, scores = int(rows[index]), logits[index].float()
        if settings.has_penalties:
            scores = _penalise(scores, state.occurrences[row], settings)
        key = int(state.seeds[row]) << 32 | int(positions[index])
        tokens[index] = token = _choose(scores.cpu(), settings, key)
        if settings.has_penalties:
            state.occurrences[row, token] += 2
    state.last_tokens.index_copy_(0, rows, tokens)
    return tokens


def score(logits: Tensor, tokens: Tensor, num_top: int) -> Scored:
    logprobs = logits.float().log_softmax(-1)
    top, top_ids = _largest(logprobs, num_top)
    chosen = logprobs.gather(1, tokens[:, None])
    ranks = logprobs.gt_(chosen).sum(1).long() + 1  # in place and in floats, which is several times as fast
    return Scored(chosen[:, 0], top_ids, top, ranks)


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk`, which is slow on a whole vocabulary. They all lie in the blocks that have the largest maxima."""
    size = math.gcd(values.shape[1], _BLOCK)
    blocks = values.view(len(values), -1, size)
    best = blocks.amax(-1).topk(min(count, blocks.shape[1])).indices
    top = blocks.take_along_dim(best[..., None], 1).flatten(1).topk(count)
    return top.values, best.gather(1, top.indices // size) * size + top.indices % size


def _argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu and logits.dtype == torch.float32:  # numpy's is vectorised, and ten times as fast
        return torch.from_numpy(logits.numpy().argmax(-1))
    return logits.argmax(-1)


def _penalise(logits: Tensor, occurrences: Tensor, settings: Settings) -> Tensor:
    """The repetition penalty counts the prompt too. The other two count only what was generated."""
    seen = occurrences.nonzero()[:, 0]
    own, times, factor = logits[seen], occurrences[seen] >> 1, settings.repetition_penalty
    own = torch.where(own > 0, own / factor, own * factor)
    own -= settings.frequency_penalty * times + settings.presence_penalty * (times > 0)
    return logits.index_copy(0, seen, own)


def _choose(logits: Tensor, settings: Settings, key: int) -> int:
    if settings.temperature == 0:
        return int(logits.argmax())
    peak = logits.max()
    if 0 < settings.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(int(settings.top_k)).values[-1], -torch.inf)
    if settings.min_p:
        logits = logits.masked_fill(logits < peak + settings.temperature * math.log(settings.min_p), -torch.inf)
    chance = torch.Generator().manual_seed(random.Random(key).getrandbits(32))  # all the bits that torch uses
    return _draw(((logits - peak) / settings.temperature).softmax(-1), settings.top_p, chance)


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
