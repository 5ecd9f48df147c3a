"""Decode steps on the CPU as recorded calls. Padding would cost real time there, so each batch size has its own."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from stallwatch.engine.kernels.cpu.graph import CpuGraph
from stallwatch.engine.worker.step_inputs import Columns

MAX_BATCH = 32  # tokens, drafts included; beyond that, Python is a small part of a step
Forward = Callable[[Tensor, Tensor, Tensor, Callable[[], None]], Tensor]
"""Token ids, rows, positions and a report of progress, to the hidden states."""


class CpuGraphs:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._graphs: dict[int, tuple[Tensor, CpuGraph]] = {}
        self._can_replay = True

    def serves(self, batch_size: int) -> bool:
        return self._can_replay and batch_size <= MAX_BATCH

    def run(self, columns: Columns, on_progress: Callable[[], None]) -> Tensor:
        """The first step of a size is recorded as it runs. The result is valid until the next of that size."""
        if known := self._graphs.get(len(columns[0])):
            inputs, graph = known
            inputs.numpy()[:] = columns
            return graph.replay(on_progress)
        inputs = torch.tensor(columns)
        graph = CpuGraph(lambda: self._forward(inputs[0], inputs[1], inputs[2], on_progress))
        self._can_replay = graph.can_replay
        if graph.can_replay:
            self._graphs[len(columns[0])] = inputs, graph
        return graph.result
