"""Compiles grammars under caps on time and memory, and computes their masks, all off the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import signal
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from stallwatch.engine.api.errors import ApiError
from stallwatch.engine.api.sizes import MAX_CHOICES_IN_A_GRAMMAR, MAX_GRAMMAR_BYTES
from stallwatch.engine.errors import RequestError
from stallwatch.engine.executor.multiproc import module_command
from stallwatch.engine.structured_output import trial_compile
from stallwatch.engine.structured_output.grammar import Grammar, SpecialTokens
from stallwatch.engine.structured_output.matcher import GrammarCompiler, GrammarMatcher, submit_deep

_MASK_THREADS = 8
_MAX_WAIT_S = 60
_MAX_BYTES_IN_ALL = 2 << 30
_COPIES_PER_COMPILATION = 8  # in memory: a matcher's copy measures about a twelfth of the compilation's peak
_MAX_REMEMBERED = 4096
_COMPILER_NICENESS = 5


class _Lane:
    """Grammars of like cost wait together, so that costly ones can't starve the usual kind."""

    def __init__(self, cpu_s: float, width: int) -> None:
        self.cpu_s = cpu_s
        self.trial_slots = asyncio.Semaphore(width)
        self.threads = ThreadPoolExecutor(width, "grammar", initializer=_lower_priority)


@dataclass(frozen=True)
class _Cost:
    lane: _Lane | None
    """None: beyond the caps."""
    num_bytes: int = 0


@dataclass(frozen=True)
class Compiled:
    start: GrammarMatcher
    first_mask: bytes
    num_at_once: int
    """How many choices may follow the grammar side by side."""
    num_bytes: int


class GrammarPool:
    def __init__(self, compiler: GrammarCompiler | None) -> None:
        self._compiler = compiler
        self._lanes = [_Lane(cpu_s=0.25, width=4), _Lane(cpu_s=3, width=1)]
        self._masking = ThreadPoolExecutor(_MASK_THREADS, "mask")
        self._costs: dict[bytes, _Cost] = {}
        self._bytes_in_use = 0

    async def compile(self, grammar: Grammar, count: int) -> Compiled:
        """For `count` choices. Call `release` afterwards. Cancelling ends the work."""
        try:
            return await asyncio.wait_for(self._compile(grammar, count), _MAX_WAIT_S)
        except asyncio.TimeoutError:
            raise ApiError(429, "Too many grammars are being compiled. Try again soon.", code="queue_full") from None

    def release(self, compiled: Compiled) -> None:
        self._bytes_in_use -= compiled.num_bytes

    def advance(
        self, matcher: GrammarMatcher, token_ids: Sequence[int], draft: Sequence[int]
    ) -> asyncio.Future[list[bytes]]:
        return asyncio.wrap_future(submit_deep(self._masking, lambda: matcher.masks_after(token_ids, draft)))

    async def _compile(self, grammar: Grammar, count: int) -> Compiled:
        field, compiler = grammar.field, self._compiler
        if compiler is None:
            raise RequestError(f"The model has no tokenizer.json. Leave out `{field}`.", field)
        cost = await self._cost_of(grammar.as_lark(SpecialTokens()).encode())
        if cost.lane is None:
            caps = f"{self._lanes[-1].cpu_s} s of CPU time and {MAX_GRAMMAR_BYTES >> 20} MiB"
            raise RequestError(f"`{field}` is too costly to compile: the caps are {caps}. Simplify it.", field)
        copy_bytes = cost.num_bytes // _COPIES_PER_COMPILATION + 1
        room_for_copies = MAX_GRAMMAR_BYTES - 2 * cost.num_bytes  # for several choices, it may be compiled twice
        num_at_once = max(min(count, MAX_CHOICES_IN_A_GRAMMAR, room_for_copies // copy_bytes), 1)
        num_bytes = cost.num_bytes * min(num_at_once, 2) + num_at_once * copy_bytes
        if self._bytes_in_use + num_bytes > _MAX_BYTES_IN_ALL:
            raise ApiError(429, "The memory for grammars is in use. Try again soon.", code="queue_full")

        def work() -> Compiled:
            start = compiler.compile(grammar, num_at_once)
            return Compiled(start, start.fresh().mask_after(None), num_at_once, num_bytes)

        self._bytes_in_use += num_bytes
        try:
            return await asyncio.wrap_future(submit_deep(cost.lane.threads, work))
        except BaseException:
            self._bytes_in_use -= num_bytes
            raise

    async def _cost_of(self, lark: bytes) -> _Cost:
        key = hashlib.sha256(lark).digest()
        for lane in self._lanes:
            if key in self._costs:
                break
            async with lane.trial_slots:
                if key in self._costs:  # another request had the same grammar
                    break
                status, output = await _run_trial(lark, lane.cpu_s)
            if status == 0 and output:
                self._costs[key] = _Cost(lane, int(output))
            elif status == -signal.SIGABRT or (status == -signal.SIGPROF and lane is self._lanes[-1]):
                self._costs[key] = _Cost(None)
            elif status != -signal.SIGPROF:
                raise ApiError(503, f"The grammar compiler ended with status {status}. Try again.")
        cost = self._costs[key] = self._costs.pop(key)  # the least recently used comes first
        if len(self._costs) > _MAX_REMEMBERED:
            del self._costs[next(iter(self._costs))]
        return cost


async def _run_trial(lark: bytes, cpu_s: float) -> tuple[int | None, bytes]:
    command = module_command(trial_compile.__name__, str(cpu_s), str(MAX_GRAMMAR_BYTES))
    pipe = asyncio.subprocess.PIPE
    try:
        child = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL
        )
    except OSError as error:
        raise ApiError(503, f"The grammar compiler can't be started ({error.strerror}). Try again.") from None
    try:
        output, _ = await child.communicate(lark)
    finally:
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
    return child.returncode, output


def _lower_priority() -> None:
    with contextlib.suppress(OSError):
        os.nice(_COMPILER_NICENESS)  # on Linux, of this thread alone
