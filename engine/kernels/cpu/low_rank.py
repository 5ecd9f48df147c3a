"""Calls `low_rank.c`, which reads only the adapters of a step's tokens, and only as many rows as each has."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.kernels.cpu.launch import launch
from stallwatch.engine.kernels.cpu.memory import huge_page_empty
from stallwatch.engine.kernels.low_rank import LowRankSizes

_PANEL, _RANK_STEP = 64, 4  # `launch` checks that low_rank.c has the same


class CpuLowRank:
    def __init__(self, sizes: LowRankSizes, dtype: torch.dtype, _device: torch.device) -> None:
        """Keeps the weights in `dtype`, which is float32 or float16."""
        num_slots, num_parts = sizes.num_slots, len(sizes.part_widths)
        rank = sizes.max_rank + -sizes.max_rank % _RANK_STEP
        input_panels, *output_panels = (-(-width // _PANEL) for width in (sizes.num_inputs, *sizes.part_widths))
        panels = [input_panels] * num_parts + output_panels
        weights = huge_page_empty((num_slots, sum(panels), rank, _PANEL), dtype)
        factors = weights.split_with_sizes(panels, dim=1)
        self._a, self._b = factors[:num_parts], factors[num_parts:]
        self._ranks = torch.zeros(num_slots, num_parts, dtype=torch.int64)
        self._tables = weights, self._ranks, torch.tensor(sizes.part_widths)
        self._reduced_shape = num_parts, rank
        widths = sizes.num_inputs, sum(sizes.part_widths)
        self._sizes = *widths, num_slots, num_parts, sum(output_panels), rank, dtype.itemsize

    def fill(self, slot: int, part: int, a: Tensor, b: Tensor) -> None:
        own_a, own_b = self._a[part][slot], self._b[part][slot]
        rank = own_a.shape[1]
        padded_a, padded_b = (F.pad(rows, (0, -rows.shape[1] % _PANEL, 0, rank - len(a))) for rows in (a, b.T))
        steps = padded_a.reshape(-1, _RANK_STEP, len(own_a), _PANEL).transpose(1, 2)
        own_a.view(steps.shape).copy_(steps)
        own_b.copy_(padded_b.reshape(rank, -1, _PANEL).transpose(0, 1))
        self._ranks[slot, part] = len(a)

    def add(self, x: Tensor, y: Tensor, token_slots: Tensor) -> Tensor:
        num_tokens = x.shape[0]
        reduced = x.new_empty((num_tokens, *self._reduced_shape))
        launch("add_low_rank", x.contiguous(), y, reduced, token_slots, *self._tables, num_tokens, *self._sizes)
        return y
