"""An embedding whose rows are divided among the ranks."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from stallwatch.engine.distributed import Group


class Embedding:
    def __init__(self, weight: Tensor, vocab: range, scale: float, group: Group, dtype: torch.dtype) -> None:
        self.weight = weight
        self._vocab, self._group, self._dtype = vocab, group, dtype
        self._scale = float(torch.tensor(scale, dtype=dtype))  # rounded, as in training

    def __call__(self, token_ids: Tensor) -> Tensor:
        if self._group.size == 1:
            x = F.embedding(token_ids, self.weight).to(self._dtype)
        else:
            offsets = token_ids - self._vocab.start
            nearest = offsets.clamp(0, len(self._vocab) - 1)
            x = self._group.sum(F.embedding(nearest, self.weight).to(self._dtype) * (nearest == offsets)[:, None])
        return x if self._scale == 1 else x * self._scale
