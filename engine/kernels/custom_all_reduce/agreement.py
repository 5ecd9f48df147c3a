"""What both kinds need: that all ranks use one or none does, and that the watchdog's record has each call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

from stallwatch.watchdog.engine_hooks import recorder

_Value = TypeVar("_Value")
_STACK_DEPTH = 60
"""Whole stacks. Cut short, some of rank 0's would equal the other ranks' and some not, which looks like a split."""


class Unavailable(Exception):
    """Some rank can't use it. All ranks raise this together."""


def from_all_ranks(value: _Value) -> list[_Value]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def on_all_ranks() -> Iterator[None]:
    """Raise Unavailable on every rank if the block fails on any."""
    own_failure = None
    try:
        yield
    except Exception as error:  # drivers and sandboxes raise what they like
        own_failure = str(error).strip().partition("\n")[0][:200] or type(error).__name__
    for rank, failure in enumerate(from_all_ranks(own_failure)):
        if failure:
            raise Unavailable(f"rank {rank}: {failure}")


class CallRecord:
    """Flight Recorder sees only the calls that go through a process group."""

    def __init__(self) -> None:
        self._stream = "collective", "tp:0", tuple(range(dist.get_world_size()))

    def note(self, operation: str, tensor: Tensor) -> None:
        if record := recorder.current:
            record.note(self._stream, operation, tensor.shape, tensor.dtype, _STACK_DEPTH)
