"""Sampling in one Triton kernel that can be captured in a graph and never sorts the vocabulary.

The token is the argmax of logit plus Gumbel noise. If it lies outside the top-p nucleus, so does every
token that is no likelier; those are dropped and the argmax is taken again under the same noise. What
remains at the end is exactly the argmax within the nucleus.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048


@triton.jit
def _tile_of(logits, tile, VOCAB: tl.constexpr, TILE: tl.constexpr):
    ids = tile + tl.arange(0, TILE)
    return ids, tl.load(logits + ids, mask=ids < VOCAB, other=-float("inf")).to(tl.float32)


@triton.jit
def _best_above(logits, floor, peak, temperature, key, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The argmax among logits above `floor`, with noise unless the temperature is 0."""
    best = tl.full([TILE], -float("inf"), tl.float32)
    best_ids = tl.zeros([TILE], tl.int32)
    for tile in range(0, VOCAB, TILE):
        ids, logit = _tile_of(logits, tile, VOCAB, TILE)
        score = logit
        if temperature > 0:
            uniform = tl.minimum(tl.maximum(tl.rand(key, ids), 1e-10), 0.99999994)
            score = (logit - peak) / temperature - tl.log(-tl.log(uniform))
        better = (logit > floor) & (score > best)
        best = tl.where(better, score, best)
        best_ids = tl.where(better, ids, best_ids)
    return tl.min(tl.where(best == tl.max(best, 0), best_ids, VOCAB - 1), 0)


@triton.jit
def _weight_above(logits, floor, peak, temperature, VOCAB: tl.constexpr, TILE: tl.constexpr):
    weights = tl.zeros([TILE], tl.float32)
    for tile in range(0, VOCAB, TILE):
        _, logit = _tile_of(logits, tile, VOCAB, TILE)
        weights += tl.where(logit > floor, tl.exp((logit - peak) / temperature), 0.0)
    return tl.sum(weights, 0)


@triton.jit(do_not_specialize=["temperatures", "top_ps", "seeds", "positions"])
def _sample_kernel(logits, temperatures, top_ps, seeds, positions, tokens, VOCAB: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    temperature, top_p = tl.load(temperatures + row), tl.load(top_ps + row)
    # An odd multiplier spreads positions over the key space, so that nearby seeds don't share noise.
    key = tl.load(seeds + row) ^ (tl.load(positions + row) * 0x2545F4914F6CDD1D)
    lowest = -float("inf")
    token = _best_above(logits, lowest, 0.0, temperature * 0, key, VOCAB, TILE)
    if temperature > 0:
        peak = tl.load(logits + token).to(tl.float32)
        token = _best_above(logits, lowest, peak, temperature, key, VOCAB, TILE)
        if top_p < 1:
            limit = top_p * _weight_above(logits, lowest, peak, temperature, VOCAB, TILE)
            floor = tl.load(logits + token).to(tl.float32)
            likelier = _weight_above(logits, floor, peak, temperature, VOCAB, TILE)
            while (likelier >= limit) & (likelier > 0):
                token = _best_above(logits, floor, peak, temperature, key, VOCAB, TILE)
                floor = tl.load(logits + token).to(tl.float32)
                likelier = _weight_above(logits, floor, peak, temperature, VOCAB, TILE)
    tl.store(tokens + row, token.to(tl.int64))


def sample(logits: Tensor, temperatures: Tensor, top_ps: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """logits: [rows, vocabulary]; the rest: [rows]. Deterministic, so all ranks choose the same tokens."""
    num_rows, vocab_size = logits.shape
    tokens = torch.empty(num_rows, dtype=torch.int64, device=logits.device)
    _sample_kernel[(num_rows,)](
        logits.contiguous(), temperatures, top_ps, seeds, positions, tokens,
        VOCAB=vocab_size, TILE=min(_TILE, triton.next_power_of_2(vocab_size)), num_warps=8,
    )  # fmt: skip
    return tokens
