"""Runs the work of grammars off the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from stallwatch.engine.errors import RequestError
from stallwatch.engine.structured_output.grammar import Grammar
from stallwatch.engine.structured_output.matcher import THREAD_STACK_BYTES, GrammarCompiler, GrammarMatcher

Result = TypeVar("Result")
_THREADS = 8
_COMPILE_TIMEOUT_S = 30
_COMPILER_NICENESS = 5


class GrammarPool:
    """Compiling has threads of its own, so that it can't keep running requests from their masks."""

    def __init__(self, compiler: GrammarCompiler | None) -> None:
        self._compiler = compiler
        self._compiling = ThreadPoolExecutor(_THREADS, "grammar", initializer=_yield_to_the_ranks)
        self._masking = ThreadPoolExecutor(_THREADS, "mask")

    async def compile(self, grammar: Grammar, count: int) -> tuple[list[GrammarMatcher], bytes]:
        """`count` guides at the start of the grammar, and the mask there."""

        def work() -> tuple[list[GrammarMatcher], bytes]:
            if self._compiler is None:
                raise RequestError(f"The model has no tokenizer.json. Leave out `{grammar.field}`.", grammar.field)
            matcher = self._compiler.compile(grammar)
            mask = matcher.mask_after(None)
            return [matcher, *(matcher.copy() for _ in range(count - 1))], mask

        try:
            return await asyncio.wait_for(asyncio.wrap_future(_submit(self._compiling, work)), _COMPILE_TIMEOUT_S)
        except asyncio.TimeoutError:
            message = f"`{grammar.field}` was not compiled within {_COMPILE_TIMEOUT_S} s. Simplify it, or try again."
            raise RequestError(message, grammar.field) from None

    def advance(self, matcher: GrammarMatcher, token_id: int) -> asyncio.Future[bytes]:
        return asyncio.wrap_future(_submit(self._masking, lambda: matcher.mask_after(token_id)))


def _submit(pool: ThreadPoolExecutor, work: Callable[[], Result]) -> Future[Result]:
    """A pool starts its threads here, and the size of their stacks is a setting of the whole process."""
    usual = threading.stack_size(THREAD_STACK_BYTES)
    try:
        return pool.submit(work)
    finally:
        threading.stack_size(usual)


def _yield_to_the_ranks() -> None:
    with contextlib.suppress(OSError):
        os.nice(_COMPILER_NICENESS)  # on Linux, of this thread alone
