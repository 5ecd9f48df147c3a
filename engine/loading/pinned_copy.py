"""Copies weights from their mapped files to a GPU."""

from __future__ import annotations

from collections import deque

import torch
from torch import Tensor

_PIECE_BYTES = 32 << 20
_PIECES_IN_FLIGHT = 4


class PinnedCopier:
    """A direct copy from pageable memory is one thread's work. Here all of torch's threads fill a pinned buffer,
    while the pieces before it travel. torch's pinned allocator reuses a buffer once its copy has ended.
    """

    def __init__(self, piece_bytes: int = _PIECE_BYTES) -> None:
        self._piece_bytes = piece_bytes
        self._in_flight: deque[torch.cuda.Event] = deque()

    def copy(self, destination: Tensor, values: Tensor) -> None:
        if destination.is_cuda and not values.is_cuda and len(values):
            self.copy_in_pieces(destination, values)
        else:
            destination.copy_(values)

    def copy_in_pieces(self, destination: Tensor, values: Tensor) -> None:
        num_rows = max(self._piece_bytes // max(values[0].nbytes, 1), 1)
        for first in range(0, len(values), num_rows):
            piece = values[first : first + num_rows]
            buffer = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=destination.is_cuda).copy_(piece)
            destination[first : first + num_rows].copy_(buffer, non_blocking=True)
            if destination.is_cuda:
                self._in_flight.append(torch.cuda.current_stream().record_event())
            if len(self._in_flight) > _PIECES_IN_FLIGHT:
                self._in_flight.popleft().synchronize()
