"""Copies from the host to the device that don't wait for it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def staged(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the host, ready to be copied. torch's pinned allocator reuses a buffer only after its copies end."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")


def upload(columns: Sequence[Sequence[float]], dtype: torch.dtype, device: torch.device) -> Sequence[Tensor]:
    """Several lists in one copy."""
    flat = staged(list(itertools.chain.from_iterable(columns)), dtype, device)
    return flat.to(device, non_blocking=True).split_with_sizes([len(column) for column in columns])
