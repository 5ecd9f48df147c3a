"""The HTTP application, and the routes that answer at once."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from importlib import metadata

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stallwatch.engine.api.dispatcher import Dispatcher
from stallwatch.engine.api.errors import ApiError, as_api_error
from stallwatch.engine.api.generating import add_generating_routes
from stallwatch.engine.api.guards import PROBE_PATHS, ApiKeyMiddleware, read_body
from stallwatch.engine.api.preparation import Preparer
from stallwatch.engine.api.schemas import Body, DetokenizeRequest, Json, TokenizeRequest, parse
from stallwatch.engine.config import ServerConfig
from stallwatch.engine.errors import RequestError
from stallwatch.engine.frontend.input_processor import InputProcessor
from stallwatch.watchdog import heartbeat

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def build_app(dispatcher: Dispatcher, config: ServerConfig, api_keys: Sequence[str]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    if api_keys:
        app.add_middleware(ApiKeyMiddleware, keys=api_keys)
    for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    inputs, preparer = dispatcher.engine.inputs, Preparer(dispatcher.engine, config)
    add_generating_routes(app, dispatcher, preparer, config.max_body_bytes)
    _add_open_routes(app, dispatcher)
    _add_model_routes(app, inputs, preparer, config)
    _add_token_routes(app, inputs, preparer, config.max_body_bytes)
    return app


def _add_open_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    async def probe(http: Request) -> Response:
        """Repeats the watchdog's latest verdict."""
        path = http.scope["path"]
        notice = heartbeat.latest_notice()
        if notice is None:
            raise ApiError(503, "The watchdog has sent no status yet.")
        if path in ("/health", "/readyz") and notice["probe_codes"][path] == 200:
            dispatcher.check_open()  # of a crash, the API server knows first
        return JSONResponse(notice["status"], notice["probe_codes"][path])

    for path in PROBE_PATHS:
        app.add_route(path, probe, methods=["GET", "HEAD"])

    @app.api_route("/metrics", methods=["GET", "HEAD"])
    async def metrics() -> Response:
        of_watchdog = (heartbeat.latest_notice() or {}).get("metrics", "")
        return Response(dispatcher.metrics.render() + of_watchdog, media_type=_PROMETHEUS_TEXT)


def _add_model_routes(app: FastAPI, inputs: InputProcessor, preparer: Preparer, config: ServerConfig) -> None:
    card = {"object": "model", "created": int(time.time()), "owned_by": "stallwatch", "max_model_len": inputs.max_len}

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [{"id": name, **card} for name in config.model_names]})

    @app.get("/v1/models/{name:path}")
    async def model(http: Request) -> Response:
        return JSONResponse({"id": preparer.model_name(Body(model=http.path_params["name"])), **card})

    @app.get("/version")
    async def version() -> Response:
        try:
            return JSONResponse({"version": metadata.version("stallwatch")})
        except metadata.PackageNotFoundError:
            return JSONResponse({"version": "unknown"})


def _add_token_routes(app: FastAPI, inputs: InputProcessor, preparer: Preparer, max_body_bytes: int) -> None:
    def encode(request: TokenizeRequest) -> Json:
        preparer.model_name(request)
        if (request.prompt is None) == (not request.messages):
            raise RequestError("Send either `prompt` or `messages`.", "prompt")
        if request.prompt is None:
            tokens = preparer.encode_chat(request)[1]
        else:
            tokens = inputs.encode(request.prompt, "prompt", request.add_special_tokens is not False)
        token_text = inputs.need_tokenizer("prompt").token_text
        texts = [token_text(token)[0] for token in tokens] if request.return_token_strs else None
        return {"count": len(tokens), "max_model_len": inputs.max_len, "tokens": tokens, "token_strs": texts}

    def decode(request: DetokenizeRequest) -> Json:
        preparer.model_name(request)
        if len(request.tokens) > inputs.max_len:
            raise RequestError(f"Send at most {inputs.max_len} tokens, the model's context, at a time.", "tokens")
        inputs.check_token_ids(request.tokens, "tokens")
        return {"prompt": inputs.need_tokenizer("tokens").decode(request.tokens)}

    @app.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        request = parse(TokenizeRequest, await read_body(http, max_body_bytes))
        return JSONResponse(await asyncio.to_thread(encode, request))

    @app.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        request = parse(DetokenizeRequest, await read_body(http, max_body_bytes))
        return JSONResponse(await asyncio.to_thread(decode, request))


async def _error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {http.method} {http.scope['path']}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "The client left before its body was complete.")
    return as_api_error(error).response()
