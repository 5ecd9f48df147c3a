"""Calls kernels, one at a time or as a recorded list."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

from stallwatch.engine.kernels.cpu.build import library, source_text
from stallwatch.engine.kernels.cpu.signature import ArgumentError, Described, Signature
from stallwatch.engine.kernels.cpu.threads import threads
from stallwatch.engine.scheduler.plan import PAGE_SIZE

Argument = Tensor | int | float | None
observer: ContextVar[Callable[[bytes, tuple[Argument, ...]], None] | None] = ContextVar("observer", default=None)
"""Is told of each call after it has run."""
_REMEMBERED_CALLS = 256


class _Kernel:
    def __init__(self, kernels: ctypes.CDLL, name: str) -> None:
        constants = {"PAGE_SIZE": PAGE_SIZE, "panel_width": constant("panel_width")}
        signature = Signature(name, source_text(), constants)
        # A step repeats a few shapes in every layer, so each is checked once.
        self.check = functools.lru_cache(_REMEMBERED_CALLS)(signature.check)
        address = ctypes.cast(kernels[name], ctypes.c_void_p).value
        call = struct.Struct("Pq" + signature.layout)  # `struct call` of pool.c, and then the arguments
        self.pack = functools.partial(call.pack, address, len(signature.fields))


_kernel = functools.cache(_Kernel)


def launch(name: str, *arguments: Argument) -> None:
    """Run a kernel. `arguments` are the fields of its struct, and ArgumentError is raised if they don't fit it."""
    kernel = _kernel(library(), name)
    described: list[Described] = []
    fields: list[int | float] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            if not (argument.is_cpu and argument.is_contiguous()):
                raise ArgumentError(f"{name} needs a contiguous tensor on the CPU as argument {len(fields) + 1}.")
            described.append((argument.dtype, argument.shape))
            fields.append(argument.data_ptr())
        else:
            described.append(argument)
            fields.append(argument or 0)
    kernel.check(tuple(described))
    call = kernel.pack(*fields)
    run_calls(call)
    if observe := observer.get():
        observe(call, arguments)


def run_calls(calls: bytes) -> None:
    threads.adapt()
    library().run_calls(calls, ctypes.c_int64(len(calls)))


def constant(name: str) -> int:
    return ctypes.c_int64.in_dll(library(), name).value
