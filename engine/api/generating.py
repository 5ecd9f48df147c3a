"""The routes that generate: /v1/completions and /v1/chat/completions."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from stallwatch.engine.api.dispatcher import Dispatcher
from stallwatch.engine.api.errors import ApiError
from stallwatch.engine.api.guards import read_body
from stallwatch.engine.api.preparation import Prepared, Preparer
from stallwatch.engine.api.replies import Reply
from stallwatch.engine.api.request_stream import Delta, RequestStream
from stallwatch.engine.api.schemas import ChatRequest, CompletionRequest, GenerationRequest, Json, parse
from stallwatch.engine.sampling_params import SamplingParams
from stallwatch.engine.structured_output.matcher import GrammarMatcher

Asked = TypeVar("Asked", bound=GenerationRequest)


def add_generating_routes(app: FastAPI, dispatcher: Dispatcher, preparer: Preparer, max_body_bytes: int) -> None:
    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        request = parse(CompletionRequest, await read_body(http, max_body_bytes))
        return await _respond(dispatcher, http, request, len(request.prompts), preparer.completion)

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        request = parse(ChatRequest, await read_body(http, max_body_bytes))
        return await _respond(dispatcher, http, request, 1, preparer.chat)


async def _respond(
    dispatcher: Dispatcher, http: Request, request: Asked, num_prompts: int, prepare: Callable[[Asked], Prepared]
) -> Response:
    arrived_at = time.monotonic()
    n = 1 if request.n is None else SamplingParams(n=request.n).n
    with dispatcher.reserve(num_prompts * n, "n" if n > 1 else "prompt"):
        prepared = await asyncio.to_thread(prepare, request)
        reply = prepared.reply
        matchers: list[GrammarMatcher] = []
        if prepared.grammar:
            matchers, first_mask = await dispatcher.matchers.compile(prepared.grammar, len(reply.generations))
            for generation in reply.generations:
                generation.request = msgspec.structs.replace(generation.request, first_mask=first_mask)
        stream = RequestStream(reply.generations, matchers, arrived_at)
        dispatcher.start(stream, _until_disconnect(http))
    if request.stream:
        return StreamingResponse(_events(stream, reply), media_type="text/event-stream")
    everything = await stream.everything()
    body = await _render(reply, lambda: msgspec.json.encode(reply.whole(everything)))
    return Response(body, media_type="application/json")


async def _until_disconnect(http: Request) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass


async def _events(stream: RequestStream, reply: Reply) -> AsyncIterator[bytes]:
    def chunks(deltas: list[Delta]) -> Callable[[], bytes]:
        return lambda: b"".join(_event(reply.chunk(delta)) for delta in deltas)

    try:
        async for deltas in stream.deltas():
            yield await _render(reply, chunks(deltas))
        if reply.ends_with_usage:
            yield _event(reply.usage_chunk())
    except ApiError as error:
        yield _event(error.body)
    yield b"data: [DONE]\n\n"


async def _render(reply: Reply, write: Callable[[], bytes]) -> bytes:
    """Logprobs can run to megabytes, which other streams shouldn't wait for."""
    return await asyncio.to_thread(write) if reply.has_logprobs else write()


def _event(body: Json) -> bytes:
    # These three end a line for clients that split with `str.splitlines`.
    data = msgspec.json.encode(body)
    if not data.isascii():
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), f"\\u{ord(character):04x}".encode())
    return b"data: " + data + b"\n\n"
