"""Whole decode steps as CUDA graphs, one for each of a few batch sizes."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable

import torch
from torch import Tensor

Decoded = tuple[Tensor, Tensor]
"""The sampled tokens, and the hidden states that they came from."""
Work = Callable[[], Decoded]
Capture = Callable[[Work], Work]
"""Records work on the device, and returns a function that replays it."""
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 384, 512)


def graph_sizes(max_num_seqs: int) -> list[int]:
    return sorted({min(size, max_num_seqs) for size in _SIZES})


class DecodeGraphs:
    def __init__(self, decode: Callable[[Tensor], Decoded], capture: Capture, padding: Tensor) -> None:
        """`padding`: [3], a harmless column of inputs, on the device."""
        self._decode = decode
        self._capture = capture
        self._padding = padding
        self._sizes: list[int] = []
        self._graphs: dict[int, tuple[Tensor, Work]] = {}

    @property
    def max_size(self) -> int:
        return self._sizes[-1]

    def add(self, size: int) -> None:
        """Add the largest first, so that the others fit into its memory."""
        inputs = self._padding[:, None].repeat(1, size)
        self._graphs[size] = inputs, self._capture(functools.partial(self._decode, inputs))
        bisect.insort(self._sizes, size)

    def size_for(self, num_sequences: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, num_sequences)]

    def replay(self, host_inputs: Tensor) -> Decoded:
        """The result is valid until the next replay of any size."""
        inputs, replay = self._graphs[host_inputs.shape[1]]
        inputs.copy_(host_inputs, non_blocking=True)
        return replay()


class CudaCapture:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, work: Work) -> Work:
        # A plain run first: cuBLAS and NCCL set themselves up on first use, which a capture forbids.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # thread_local: the calls of torch's NCCL monitor thread must not void the capture.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Decoded:
            graph.replay()
            return result

        return replay
