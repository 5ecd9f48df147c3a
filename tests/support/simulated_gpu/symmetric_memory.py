"""torch's symmetric memory, with the checks that torch makes. gloo carries the data, as it does for NCCL."""

import torch
import torch.distributed as dist

from support.simulated_gpu.graphs import enqueue
from support.simulated_gpu.runtime import on_the_host

_all_gather = dist.all_gather


class SymmetricMemory:
    """A card's faults: `no_symmetric_memory` fails an allocation, and with `drops_peer_reads` its sums are wrong."""

    def __init__(self, runtime):
        self._runtime = runtime
        self._cards_by_buffer = {}

    def empty(self, *size, dtype, device):
        if self._runtime.card.number("no_symmetric_memory"):
            raise RuntimeError("CUDA driver error: operation not supported")
        buffer = torch.empty(*size, dtype=dtype, device=device)
        self._cards_by_buffer[buffer.data_ptr()] = None
        return buffer

    def rendezvous(self, tensor, group):
        if tensor.data_ptr() not in self._cards_by_buffer or group != dist.group.WORLD.group_name:
            raise RuntimeError("rendezvous takes a tensor from empty(), and the name of a group")
        cards, indices = self._runtime.host.cards, [None] * dist.get_world_size()
        with on_the_host():
            dist.all_gather_object(indices, cards.index(self._runtime.card))
        if len(set(indices)) < len(indices):
            raise RuntimeError("detected allocations from overlapping devices from different ranks.")
        self._cards_by_buffer[tensor.data_ptr()] = [cards[index] for index in indices]

    def one_shot_all_reduce_copy(self, symm_buffer, local_input, reduce_op, group_name):
        if not (cards := self._cards_by_buffer.get(symm_buffer.untyped_storage().data_ptr())):
            raise RuntimeError("one_shot_all_reduce: input must be allocated with empty_strided_p2p().")
        if reduce_op != "sum" or symm_buffer.dtype not in (torch.bfloat16, torch.float32):
            raise RuntimeError("one_shot_all_reduce: only sums of bfloat16 and float32 are implemented.")
        if (symm_buffer.shape, symm_buffer.dtype) != (local_input.shape, local_input.dtype):
            raise RuntimeError("one_shot_all_reduce: input/output size mismatch")
        for tensor in symm_buffer, local_input:
            if not tensor.is_contiguous() or (tensor.storage_offset() * tensor.itemsize | tensor.nbytes) % 4:
                raise RuntimeError("one_shot_all_reduce: input must be contiguous and aligned.")
        result = torch.empty_like(local_input)
        enqueue("one_shot_all_reduce", self._sum, (symm_buffer, local_input, result), {}, cards)
        return result

    def _sum(self, symm_buffer, local_input, result):
        parts = [torch.empty_like(result) for _ in range(dist.get_world_size())]
        _all_gather(parts, symm_buffer.copy_(local_input))
        result.copy_(local_input if self._runtime.card.number("drops_peer_reads") else sum(parts))
