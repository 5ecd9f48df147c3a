"""Collectives of CPU ranks through `collectives.c`.

Their memory is a file that has no name, so it takes no room in /dev/shm, and goes with the last rank.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import secrets
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.constants import default_pg_timeout

from stallwatch.engine.errors import EngineError
from stallwatch.engine.kernels.cpu.build import library
from stallwatch.engine.kernels.cpu.graph import run_and_record
from stallwatch.engine.kernels.cpu.launch import constant
from stallwatch.engine.kernels.custom_all_reduce.agreement import CallRecord, from_all_ranks, on_all_ranks

_TIMED_OUT = 1


class _Communicator(ctypes.Structure):
    _fields_ = (
        ("mailboxes", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("rank", "size", "timeout_s", "awaited")),
    )


class SharedMemory:
    """All ranks make one together. The watchdog knows a rank that waits for another by this file's frames."""

    def __init__(self, timeout_s: int = int(default_pg_timeout.total_seconds())) -> None:
        with on_all_ranks():
            kernels = library()
        self._memory = _map_on_all_ranks(dist.get_world_size() * constant("mailbox_bytes"))
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._communicator = _Communicator(address, dist.get_rank(), dist.get_world_size(), timeout_s)
        self._record = CallRecord()
        self._sum, self._gather = kernels.shared_all_reduce, kernels.shared_all_gather
        self._sum.argtypes = ctypes.POINTER(_Communicator), ctypes.c_void_p, ctypes.c_int64
        self._gather.argtypes = *self._sum.argtypes, ctypes.c_void_p

    def takes(self, tensor: Tensor) -> bool:
        return tensor.dtype == torch.float32

    def sum(self, partial: Tensor) -> Tensor:
        """A recorded step returns to Python for each, so that the stack and the record show where a rank waits."""
        total = partial.contiguous()
        run_and_record(functools.partial(self.all_reduce, total))
        return total

    def all_reduce(self, values: Tensor) -> None:
        self._record.note("all_reduce", values)
        if outcome := self._sum(self._communicator, values.data_ptr(), values.numel()):
            raise self._error(outcome, "all-reduce")

    def all_gather(self, part: Tensor) -> Tensor:
        """Return [ranks, *part.shape]."""
        part, gathered = part.contiguous(), part.new_empty((self._communicator.size, *part.shape))
        self._record.note("all_gather", part)
        if outcome := self._gather(self._communicator, part.data_ptr(), part.numel(), gathered.data_ptr()):
            raise self._error(outcome, "all-gather")
        return gathered

    def _error(self, outcome: int, operation: str) -> EngineError:
        peer, timeout_s = self._communicator.awaited, self._communicator.timeout_s
        if outcome == _TIMED_OUT:
            return EngineError(f"Timed out after {timeout_s} s waiting for rank {peer} in an {operation}.")
        return EngineError(f"Rank {peer} met this rank's {operation} with another collective, or another size.")


def _map_on_all_ranks(num_bytes: int) -> mmap.mmap:
    """Map rank 0's file. In another container its path may lead to any file, so its name is checked."""
    with contextlib.ExitStack() as cleanup:
        path, name = "", f"stallwatch-all-reduce-{secrets.token_hex(8)}"
        with on_all_ranks():
            if dist.get_rank() == 0:
                fd = os.memfd_create(name)
                cleanup.callback(os.close, fd)
                os.ftruncate(fd, num_bytes)
                path = f"/proc/{os.getpid()}/fd/{fd}"
        path, name = from_all_ranks((path, name))[0]
        with on_all_ranks():
            if name not in str(Path(path).readlink()):
                raise OSError("it doesn't see rank 0's processes")
            with Path(path).open("r+b") as file:
                memory = mmap.mmap(file.fileno(), num_bytes)
        return memory
