"""Paged attention without Triton: gather each sequence's pages, then call torch's fused attention."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.kernels.layout import BatchLayout
from stallwatch.engine.scheduler.plan import PAGE_SIZE, pages_for


@dataclass(frozen=True)
class _Bundle:
    """Sequences that one call serves: decodes of like length, or a single chunk."""

    tokens: Tensor  # [sequences * count], indices among the step's tokens
    pages: Tensor  # [sequences * pages]
    positions: Tensor  # [sequences, count]
    num_keys: int


class TorchAttention:
    """Works out the indices and masks once, for all layers of a step."""

    def __init__(self, layout: BatchLayout) -> None:
        lengths = (layout.starts + layout.counts).tolist()
        groups = _group_by_length(lengths[: layout.num_decodes])
        groups += [[sequence] for sequence in range(layout.num_decodes, len(lengths))]
        self._bundles = [_bundle(layout, group, max(lengths[i] for i in group)) for group in groups]
        self._masks: dict[int | None, list[Tensor]] = {}

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = [_mask(bundle, window, queries.dtype) for bundle in self._bundles]
        masks = self._masks[window]
        if len(masks) == 1:
            return _attend(self._bundles[0], queries, keys, values, masks[0])
        result = torch.empty_like(queries)
        for bundle, mask in zip(self._bundles, masks, strict=True):
            result[bundle.tokens] = _attend(bundle, queries[bundle.tokens], keys, values, mask)
        return result


def _group_by_length(lengths: list[int]) -> list[list[int]]:
    """A group is padded to its longest member, so one long sequence mustn't share with many short ones."""
    groups: dict[int, list[int]] = {}
    for sequence, length in enumerate(lengths):
        groups.setdefault((length // 256).bit_length(), []).append(sequence)
    return list(groups.values())


def _bundle(layout: BatchLayout, sequences: list[int], max_length: int) -> _Bundle:
    steps = torch.arange(int(layout.counts[sequences[0]]), device=layout.rows.device)
    num_pages = pages_for(max_length)
    positions = layout.starts[sequences, None] + steps
    pages = layout.page_table[layout.rows[sequences], :num_pages]
    # Past a sequence's end its row lists a former owner's pages. Masking wouldn't hide a NaN in those.
    is_own = torch.arange(num_pages, device=steps.device) * PAGE_SIZE <= positions[:, -1:]
    return _Bundle(
        tokens=(layout.offsets[sequences, None] + steps).flatten(),
        pages=torch.where(is_own, pages, pages[:, :1]).flatten(),
        positions=positions,
        num_keys=max_length,
    )


def _mask(bundle: _Bundle, window: int | None, dtype: torch.dtype) -> Tensor:
    queries, keys = bundle.positions[:, None, :, None], torch.arange(bundle.num_keys, device=bundle.positions.device)
    hidden = (keys > queries) | (keys <= queries - (window or bundle.num_keys))
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _attend(bundle: _Bundle, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    num_sequences, count = bundle.positions.shape
    num_kv_heads, head_dim = keys.shape[2:]
    k, v = (
        cache.index_select(0, bundle.pages)
        .view(num_sequences, -1, num_kv_heads, head_dim)[:, : bundle.num_keys]
        .transpose(1, 2)
        for cache in (keys, values)
    )
    if count == 1:  # the query heads of a KV head pose as query rows, so each key is read once
        grouped = queries.view(num_sequences, num_kv_heads, -1, head_dim)
        return F.scaled_dot_product_attention(grouped, k, v, mask).reshape(queries.shape)
    # KV heads pose as the batch. With `enable_gqa` and a mask, CUDA would fall back from its fused kernel to float32.
    grouped = queries.reshape(count, num_kv_heads, -1, head_dim).permute(1, 2, 0, 3)
    k, v = (cache.transpose(0, 1).expand(-1, grouped.shape[1], -1, -1) for cache in (k, v))
    return F.scaled_dot_product_attention(grouped, k, v, mask).flatten(0, 1).transpose(0, 1)
