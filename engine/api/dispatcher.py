"""Brings the engine's outputs onto the event loop, to the requests that wait for them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NoReturn

import msgspec

from stallwatch.engine.api.errors import ApiError, as_api_error
from stallwatch.engine.api.grammar_pool import Compiled, GrammarPool
from stallwatch.engine.api.metrics import Metrics
from stallwatch.engine.api.request_stream import RequestStream
from stallwatch.engine.background import in_background
from stallwatch.engine.errors import RequestError
from stallwatch.engine.executor.executor import Executor
from stallwatch.engine.frontend.engine import Engine
from stallwatch.engine.frontend.generation import Generation
from stallwatch.engine.scheduler.plan import Output
from stallwatch.engine.structured_output.grammar import Grammar
from stallwatch.watchdog import heartbeat


class Dispatcher:
    def __init__(self, engine: Engine, model_name: str, max_open: int) -> None:
        self.engine = engine
        self._grammars = GrammarPool(engine.grammars)
        self.metrics = Metrics(engine, model_name)
        self.max_open = max_open
        self._num_preparing = 0
        self._unfinished: dict[Generation, RequestStream] = {}
        self._watches: set[asyncio.Future[None]] = set()  # the loop holds its tasks only weakly
        self._loop = asyncio.get_running_loop()
        self._closed: asyncio.Future[ApiError] = self._loop.create_future()
        self.refusal: ApiError | None = None
        """For as long as it is set, requests don't wait for the ranks."""

    async def relay(self, after_step: Callable[[list[Output]], None] = lambda _: None) -> NoReturn:
        """Deliver the present ranks' outputs until this is cancelled or raises."""
        assert self.engine.executor is not None
        ended: asyncio.Future[Exception] = self._loop.create_future()
        in_background(functools.partial(self._pump, self.engine.executor, after_step, ended))
        raise await ended

    @contextlib.contextmanager
    def reserve(self, count: int, field: str) -> Iterator[None]:
        """Holds room in the queue while a request is prepared, so that a full server refuses before any work."""
        self.check_open()
        limit = f"{self.max_open} sequences at once (--max-num-queued-reqs)"
        if count > self.max_open:
            raise RequestError(f"This asks for {count} choices, and the server takes {limit}. Split it.", field)
        if max(self.engine.num_open, len(self._unfinished)) + self._num_preparing + count > self.max_open:
            raise ApiError(429, f"The queue is full: the server takes {limit}. Try again soon.", code="queue_full")
        self._num_preparing += count
        try:
            yield
        finally:
            self._num_preparing -= count

    async def start(self, stream: RequestStream, grammar: Grammar | None, until_disconnect: Awaitable[None]) -> None:
        """The server reports a disconnect also once the response is over, so no request outlives its client."""
        watch = asyncio.ensure_future(until_disconnect)
        self._watches.add(watch)
        watch.add_done_callback(self._watches.discard)
        if grammar:
            await self._compile(stream, grammar, watch)
        watch.add_done_callback(lambda _: self._abort(stream, ApiError(400, "The client left.")))
        self.check_open()
        self._unfinished |= dict.fromkeys(stream.generations, stream)
        self._submit(stream, stream.grammar.num_at_once if stream.grammar else stream.num_at_once)

    def check_open(self) -> None:
        if refusal := self._closed.result() if self._closed.done() else self._stall_refusal():
            raise refusal.with_traceback(None)

    def fail_if_stalled(self) -> None:
        if refusal := self._stall_refusal():
            self._fail_open_requests(refusal)

    def close(self, error: ApiError) -> None:
        """Fail the open requests and all that follow."""
        self._closed.set_result(error)
        self._fail_open_requests(error)

    def keep_quiet_streams_alive(self) -> None:
        for stream in set(self._unfinished.values()):
            stream.keep_alive()

    def mark_poisonous(self, generation: Generation, is_poisonous: bool) -> None:
        if stream := self._unfinished.get(generation):
            stream.note(is_poisonous=is_poisonous)

    def drop_poisonous(self, generation: Generation, error: ApiError) -> None:
        self.mark_poisonous(generation, True)
        self.metrics.dropped_poisonous()
        self._abort(self._unfinished[generation], error)

    def _stall_refusal(self) -> ApiError | None:
        """Requests wait out a stall, which may pass, until action is due. They also wait for new ranks."""
        notice = heartbeat.latest_notice()
        if notice and notice["action_due"] and (notice["ending"] or not self.engine.replaces_ranks):
            return ApiError(503, notice["refusal"], code=notice["cause"])
        return self.refusal

    async def _compile(self, stream: RequestStream, grammar: Grammar, disconnect: asyncio.Future[None]) -> None:
        compiling = asyncio.ensure_future(self._grammars.compile(grammar, len(stream.generations)))
        waits: list[asyncio.Future[Any]] = [compiling, disconnect, self._closed]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if compiling.cancel():
            compiling.add_done_callback(self._discard)
            self.check_open()
            raise ApiError(400, "The client left before its grammar was compiled.")
        compiled = compiling.result()
        disconnect.add_done_callback(lambda _: self._grammars.release(compiled))
        stream.grammar = compiled

    def _discard(self, compiling: asyncio.Future[Compiled]) -> None:
        """A compilation can end just as it is cancelled, and then it still has a result or an error."""
        if not compiling.cancelled() and compiling.exception() is None:
            self._grammars.release(compiling.result())

    def _submit(self, stream: RequestStream, count: int) -> None:
        generations = [stream.waiting.popleft() for _ in range(min(count, len(stream.waiting)))]
        if grammar := stream.grammar:
            for generation in generations:
                stream.matchers[generation] = grammar.start.fresh()
                generation.request = msgspec.structs.replace(generation.request, first_mask=grammar.first_mask)
        self.engine.submit(generations)

    def _fail_open_requests(self, error: ApiError) -> None:
        for stream in set(self._unfinished.values()):
            self._abort(stream, error)

    def _abort(self, stream: RequestStream, error: ApiError) -> None:
        stream.error = stream.error or error
        for generation in stream.generations:
            if self._unfinished.pop(generation, None):
                self.engine.abort(generation)
                self.metrics.finished(generation, stream.arrived_at)
                stream.notify(generation)

    def _pump(
        self, executor: Executor, after_step: Callable[[list[Output]], None], ended: asyncio.Future[Exception]
    ) -> None:
        def deliver(outputs: list[Output]) -> None:
            try:
                if not ended.done():  # otherwise the requests go on from what they have now
                    self._deliver(outputs)
                    after_step(outputs)
            except Exception as error:  # the loop would only log it, and the requests would hang
                end(error)

        def end(error: Exception) -> None:
            if not ended.done():
                ended.set_result(error)

        try:
            while True:
                self._loop.call_soon_threadsafe(deliver, self.engine.receive(executor))
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # the loop is closed: we ended the ranks ourselves
                self._loop.call_soon_threadsafe(end, error)

    def _deliver(self, outputs: list[Output]) -> None:
        changed = self.engine.apply(outputs)
        self.metrics.generated(sum(changed.values()))
        self.metrics.count_drafts(outputs)
        for generation in changed:
            if stream := self._unfinished.get(generation):
                self._follow(stream, generation)

    def _follow(self, stream: RequestStream, generation: Generation) -> None:
        if error := ApiError(500, generation.error) if generation.error else stream.check_size(generation):
            self._abort(stream, error)
            return
        stream.notify(generation)
        if generation.first_token_at is None:
            self.metrics.began(generation, stream.arrived_at)
        if generation.finish_reason:
            del self._unfinished[generation]
            self.metrics.finished(generation, stream.arrived_at)
            stream.matchers.pop(generation, None)
            self._submit(stream, 1)
        elif matcher := stream.matchers.get(generation):
            masks = self._grammars.advance(matcher, generation.token_ids[matcher.num_tokens :], generation.draft)
            masks.add_done_callback(functools.partial(self._allow, stream, generation))

    def _allow(self, stream: RequestStream, generation: Generation, masks: asyncio.Future[list[bytes]]) -> None:
        if error := masks.exception():
            self._abort(stream, as_api_error(error))
        else:
            self.engine.allow(generation, masks.result())
