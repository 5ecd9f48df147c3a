"""Small all-reduces on GPUs through torch's symmetric memory: one kernel, in which each rank reads its peers' cards."""

from __future__ import annotations

import os
from importlib import import_module

import torch
import torch.distributed as dist
from torch import Tensor

from stallwatch.engine.kernels.custom_all_reduce.agreement import CallRecord, from_all_ranks, on_all_ranks

SWITCH = "VLLM_ALLREDUCE_USE_SYMM_MEM"
_MAX_BYTES = 256 << 10  # every rank reads all the data, so NCCL's rings suit larger tensors better
_ALIGNMENT = 16
_DTYPES = (torch.bfloat16, torch.float32)


def is_asked_for() -> bool:
    """All ranks call this together, and get the same answer."""
    return all(from_all_ranks(os.environ.get(SWITCH) == "1"))


class SymmetricMemory:
    """All ranks make one together. The buffer is mapped once, so a CUDA graph can hold its all-reduces."""

    def __init__(self, device: torch.device) -> None:
        assert dist.group.WORLD is not None
        self._group_name = dist.group.WORLD.group_name
        self._record = CallRecord()
        with on_all_ranks():  # apart, since the rendezvous would wait for a rank that has no buffer
            symmetric_memory = import_module("torch.distributed._symmetric_memory")
            self._all_reduce = torch.ops.symm_mem.one_shot_all_reduce_copy
            self._buffer = symmetric_memory.empty(_MAX_BYTES, dtype=torch.uint8, device=device)
        with on_all_ranks():
            symmetric_memory.rendezvous(self._buffer, self._group_name)

    def takes(self, tensor: Tensor) -> bool:
        return tensor.dtype in _DTYPES and tensor.nbytes <= _MAX_BYTES and tensor.nbytes % _ALIGNMENT == 0

    def sum(self, partial: Tensor) -> Tensor:
        """All ranks add in the same order, so they get the same bits."""
        if partial.storage_offset() or not partial.is_contiguous():
            partial = partial.clone(memory_format=torch.contiguous_format)
        self._record.note("all_reduce", partial)
        staging = self._buffer[: partial.nbytes].view(partial.dtype).view(partial.shape)
        total: Tensor = self._all_reduce(staging, partial, "sum", self._group_name)
        return total
