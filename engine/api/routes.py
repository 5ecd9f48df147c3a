"""The HTTP routes."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stallwatch.engine.api.dispatcher import Delta, Dispatcher
from stallwatch.engine.api.errors import ApiError
from stallwatch.engine.api.replies import ChatReply, CompletionReply, Json, Reply
from stallwatch.engine.api.schemas import ChatRequest, CompletionRequest, GenerationRequest, parse
from stallwatch.engine.errors import RequestError
from stallwatch.engine.front.generation import Generation
from stallwatch.watchdog import heartbeat


def build_app(dispatcher: Dispatcher, model_names: Sequence[str]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    engine, created = dispatcher.engine, int(time.time())
    for kind in (ApiError, RequestError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/readyz", methods=["GET", "HEAD"])
    @app.api_route("/livez", methods=["GET", "HEAD"])
    @app.api_route("/status", methods=["GET", "HEAD"])
    async def probe(http: Request) -> Response:
        """The watchdog judges; the front only repeats its word."""
        path = http.url.path
        notice = heartbeat.latest_notice()
        if notice is None:
            raise ApiError(503, "The watchdog has not been heard from.")
        if path in ("/health", "/readyz") and notice["probe_codes"][path] == 200:
            dispatcher.check_open()  # of a crash, the front knows first
        return JSONResponse(notice["status"], notice["probe_codes"][path])

    @app.get("/v1/models")
    async def models() -> Json:
        card = {
            "object": "model",
            "created": created,
            "owned_by": "stallwatch",
            "max_model_len": engine.max_len,
        }
        return {"object": "list", "data": [{"id": name, **card} for name in model_names]}

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        request = parse(CompletionRequest, await http.body())
        model, params = _model_name(request, model_names), request.sampling_params()
        generation = engine.prepare(await asyncio.to_thread(engine.encode, request.single_prompt()), params)
        return await _respond(dispatcher, http, request, generation, CompletionReply(model, request, generation))

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        request = parse(ChatRequest, await http.body())
        model, params = _model_name(request, model_names), request.sampling_params()
        chat = [message.for_template() for message in request.messages]
        generation = engine.prepare(await asyncio.to_thread(engine.encode_chat, chat), params, "messages")
        return await _respond(dispatcher, http, request, generation, ChatReply(model, request, generation))

    return app


def _model_name(request: GenerationRequest, served: Sequence[str]) -> str:
    if request.model and request.model not in served:
        message = f"The model `{request.model}` is not served here. Use `{served[0]}`."
        raise ApiError(404, message, "model", "model_not_found")
    return request.model or served[0]


async def _respond(
    dispatcher: Dispatcher, http: Request, request: GenerationRequest, generation: Generation, reply: Reply
) -> Response:
    async def until_disconnect() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass

    deltas = dispatcher.deltas(generation, until_disconnect)
    if not request.stream:
        async for _ in deltas:
            pass
        return JSONResponse(reply.whole(Delta(generation.text, generation.token_ids, generation.finish_reason)))
    dispatcher.check_open()  # while the status code can still say so
    with_usage = bool(request.stream_options and request.stream_options.include_usage)
    return StreamingResponse(_events(deltas, reply, with_usage), media_type="text/event-stream")


async def _events(deltas: AsyncGenerator[Delta, None], reply: Reply, with_usage: bool) -> AsyncIterator[str]:
    is_first = True
    try:
        async with contextlib.aclosing(deltas):
            async for delta in deltas:
                yield _event(reply.chunk(delta, is_first))
                is_first = False
        if with_usage:
            yield _event(reply.usage_chunk())
    except ApiError as error:
        yield _event(error.body)
    yield "data: [DONE]\n\n"


def _event(body: Json) -> str:
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"


async def _error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
    elif not isinstance(error, ApiError):
        error = ApiError(400, str(error), getattr(error, "field", None))
    return JSONResponse(error.body, error.status)
