"""Whole steps as CUDA graphs: of decodes for a few batch sizes, and with chunks for a few token counts."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stallwatch.engine.worker.step_inputs import Columns, StepShape
from stallwatch.engine.worker.transfer import staged

Work = Callable[[], Tensor]
Capture = Callable[[Work], Work]
"""Records work on the device, and returns a function that replays it."""
_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 384, 512)
_MIXED_SIZES = (32, *range(64, 513, 64))  # with more tokens, the GPU takes longer than the host takes to launch
_MAX_CHUNKS = 8


def decode_shapes(max_num_seqs: int) -> list[StepShape]:
    return [StepShape(size, size, 0, size) for size in sorted({min(size, max_num_seqs) for size in _DECODE_SIZES})]


def mixed_shapes(max_num_seqs: int, token_budget: int) -> list[StepShape]:
    num_chunks = min(_MAX_CHUNKS, max_num_seqs)
    sizes = [size for size in _MIXED_SIZES if size <= token_budget]
    return [StepShape(size, min(size, max_num_seqs), num_chunks, min(size, max_num_seqs)) for size in sizes]


class StepGraph:
    def __init__(
        self, step: Callable[[Sequence[Tensor]], Tensor], padding: Columns, capture: Capture, device: torch.device
    ) -> None:
        """`padding`: harmless inputs, of the sizes that all later ones have."""
        self._inputs = torch.tensor(list(itertools.chain(*padding)), device=device)
        self._replay = capture(functools.partial(step, self._inputs.split_with_sizes(list(map(len, padding)))))

    def replay(self, columns: Columns) -> Tensor:
        """The result is valid until the next replay of any graph."""
        self._inputs.copy_(staged(list(itertools.chain(*columns)), torch.int64, self._inputs.device), non_blocking=True)
        return self._replay()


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

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
