"""Brings the engine's outputs onto the event loop, to the requests that wait for them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass

from stallwatch.engine.api.errors import ApiError
from stallwatch.engine.background import in_background
from stallwatch.engine.front.engine import Engine
from stallwatch.engine.front.generation import Generation
from stallwatch.engine.scheduler.plan import Output
from stallwatch.watchdog import heartbeat


@dataclass(frozen=True)
class Delta:
    text: str
    token_ids: list[int]
    finish_reason: str | None


@dataclass
class _Waiter:
    news: asyncio.Event
    error: ApiError | None = None


class Dispatcher:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._closed_with: ApiError | None = None
        self._waiters: dict[Generation, _Waiter] = {}
        self._loop = asyncio.get_running_loop()
        self.crash: asyncio.Future[Exception] = self._loop.create_future()
        in_background(self._pump)

    async def deltas(
        self, generation: Generation, until_disconnect: Callable[[], Awaitable[None]]
    ) -> AsyncGenerator[Delta, None]:
        """A slow reader gets fewer, larger deltas, so nothing piles up for it."""
        self.check_open()
        waiter = self._waiters[generation] = _Waiter(asyncio.Event())
        self.engine.submit(generation)
        disconnect = asyncio.ensure_future(until_disconnect())
        disconnect.add_done_callback(lambda _: self._abort(generation, waiter))
        num_characters = num_tokens = 0
        finish_reason = None
        try:
            while finish_reason is None:
                await waiter.news.wait()
                waiter.news.clear()
                if waiter.error:
                    raise waiter.error.with_traceback(None)
                text = generation.text[num_characters : generation.settled_length]
                token_ids, finish_reason = generation.token_ids[num_tokens:], generation.finish_reason
                num_characters, num_tokens = num_characters + len(text), num_tokens + len(token_ids)
                yield Delta(text, token_ids, finish_reason)
        finally:
            del self._waiters[generation]
            disconnect.cancel()

    def check_open(self) -> None:
        if refusal := self._closed_with or _stall_refusal():
            raise refusal.with_traceback(None)

    def heed_watchdog(self) -> None:
        if refusal := _stall_refusal():
            self._fail_open_requests(refusal)

    def close(self, error: ApiError) -> None:
        """Fail the open requests and all that follow."""
        self._closed_with = error
        self._fail_open_requests(error)

    def _fail_open_requests(self, error: ApiError) -> None:
        for generation, waiter in self._waiters.items():
            if generation.finish_reason is None:
                waiter.error = error
                self._abort(generation, waiter)

    def _abort(self, generation: Generation, waiter: _Waiter) -> None:
        self.engine.abort(generation)
        waiter.news.set()

    def _pump(self) -> None:
        try:
            while True:
                self._loop.call_soon_threadsafe(self._deliver, self.engine.receive())
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # the loop is closed: we ended the ranks ourselves
                self._loop.call_soon_threadsafe(self._crashed, error)

    def _deliver(self, outputs: list[Output]) -> None:
        try:
            changed = self.engine.apply(outputs)
        except Exception as error:  # the loop would only log it, and the requests would hang
            self._crashed(error)
            return
        for generation in changed:
            if waiter := self._waiters.get(generation):
                waiter.news.set()

    def _crashed(self, error: Exception) -> None:
        if not self.crash.done():
            self.crash.set_result(error)


def _stall_refusal() -> ApiError | None:
    """Requests wait out a stall, which may pass, until action is due."""
    notice = heartbeat.latest_notice()
    return ApiError(503, notice["refusal"], code=notice["cause"]) if notice and notice["action_due"] else None
