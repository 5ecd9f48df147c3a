"""What the fast paths must compute, in the plainest torch."""

from __future__ import annotations

import torch
from torch import Tensor

from stallwatch.engine.kernels.layout import BatchLayout


def attention(layout: BatchLayout, queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
    group_size = queries.shape[1] // keys.shape[2]
    results = []
    for row, offset, start, count in zip(layout.rows, layout.offsets, layout.starts, layout.counts, strict=True):
        k, v = (
            cache[layout.page_table[row]].flatten(0, 1)[: start + count].repeat_interleave(group_size, 1).float()
            for cache in (keys, values)
        )
        scores = torch.einsum("qhd,khd->hqk", queries[offset : offset + count].float(), k) / k.shape[-1] ** 0.5
        positions = torch.arange(len(k), device=k.device)
        age = positions[start:, None] - positions
        hidden = (age < 0) | (age >= (window or len(k)))
        results.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v))
    return torch.cat(results).to(queries.dtype)


def sampling_probabilities(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """A token is in the nucleus while the likelier ones together hold less than `top_p`."""
    probabilities = (logits.double() / temperature).softmax(-1)
    likelier = (probabilities * (probabilities > probabilities[:, None])).sum(-1)
    kept = probabilities * (likelier < top_p)
    return kept / kept.sum()
