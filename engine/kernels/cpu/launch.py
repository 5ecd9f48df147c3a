"""Calls kernels, one at a time or as a recorded list."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

from stallwatch.engine.kernels.cpu.build import library

Argument = Tensor | int | float | None
observer: ContextVar[Callable[[bytes, tuple[Argument, ...]], None] | None] = ContextVar("observer", default=None)
"""Is told of each call after it has run."""


def launch(kernel: str, *arguments: Argument) -> None:
    """`arguments` are the fields of the kernel's struct: contiguous tensors or None, int64s and doubles."""
    layout, fields = "Pq", []
    for argument in arguments:
        if isinstance(argument, Tensor):
            assert argument.is_contiguous()
            argument = argument.data_ptr()
        layout += "d" if isinstance(argument, float) else "q"
        fields.append(argument or 0)
    call = struct.pack(layout, _address(library(), kernel), len(fields), *fields)
    run_calls(call)
    if observe := observer.get():
        observe(call, arguments)


def run_calls(calls: bytes) -> None:
    library().run_calls(calls, ctypes.c_int64(len(calls)))


def constant(name: str) -> int:
    return ctypes.c_int64.in_dll(library(), name).value


@functools.cache
def _address(kernels: ctypes.CDLL, name: str) -> int | None:
    return ctypes.cast(kernels[name], ctypes.c_void_p).value
