"""Memory in huge pages. In a virtual machine small ones make streaming slower, and each first touch too."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_BLOCK_BYTES = 64 << 20
_ALIGNMENT = 64


def huge_page_zeros(num_bytes: int) -> Tensor:
    """Bytes that take up memory only once they are written."""
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class _Arena:
    """Most matrices of a small model are smaller than a huge page, so they lie end to end in shared blocks."""

    def __init__(self) -> None:
        self._rest: Tensor | None = None

    def __call__(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        if self._rest is None or len(self._rest) < num_bytes:
            self._rest = huge_page_zeros(max(num_bytes, _BLOCK_BYTES))
        taken, self._rest = self._rest[:num_bytes], self._rest[num_bytes + -num_bytes % _ALIGNMENT :]
        return taken.view(dtype).view(*shape)


huge_page_empty = _Arena()
"""For weights: a block is freed only when all of its tensors are."""
