"""Serves HTTP on a socket that is bound already, until a signal or a crash."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn

from stallwatch.engine.api.dispatcher import Dispatcher
from stallwatch.engine.api.errors import ApiError
from stallwatch.engine.api.guards import CLIENT_TIMEOUT_S
from stallwatch.engine.api.routes import build_app
from stallwatch.engine.config import ServerConfig, exported_api_keys
from stallwatch.engine.frontend.engine import Engine
from stallwatch.watchdog import heartbeat

_HEARTBEAT_S = 0.5
_FLUSH_S = 1


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's own handling would end the process by the signal, not with status 0


async def serve_http(
    engine: Engine, listener: socket.socket, config: ServerConfig, on_crash: Callable[[Exception], None]
) -> None:
    """Returns when asked to stop. After a crash, raises it once the open requests have been told."""
    dispatcher = Dispatcher(engine, config.model_names[0], config.max_num_queued_reqs)
    app = build_app(dispatcher, config, exported_api_keys())
    _drop_clients_that_stop_reading(listener)
    settings = uvicorn.Config(app, lifespan="off", ws="none", log_level="warning", access_log=False)
    server = _Server(settings)
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    serving: asyncio.Future[Any] = asyncio.ensure_future(_take_over(server, listener))
    stopping: asyncio.Future[Any] = asyncio.ensure_future(stop.wait())
    with heartbeat.stage("serving"):
        heartbeats = asyncio.ensure_future(_send_heartbeats(dispatcher))
        await asyncio.wait([serving, stopping, dispatcher.crash], return_when=asyncio.FIRST_COMPLETED)
        heartbeats.cancel()
        server.should_exit = True
        if dispatcher.crash.done() and not stop.is_set():
            crash = dispatcher.crash.result()
            on_crash(crash)
            dispatcher.close(ApiError(503, f"The engine crashed (worker-crashed): {crash}", code="worker-crashed"))
            await _flush_and_close(server, serving)
            raise crash
        heartbeat.describe(stopping=True)
    dispatcher.fail_if_stalled()
    await asyncio.wait(
        [serving, dispatcher.crash], timeout=config.shutdown_timeout, return_when=asyncio.FIRST_COMPLETED
    )
    dispatcher.close(ApiError(503, "The server is shutting down."))
    await _flush_and_close(server, serving)


async def _flush_and_close(server: _Server, serving: asyncio.Future[Any]) -> None:
    """Every request has its answer or its error by now. A client that doesn't read it can't hold us."""
    await asyncio.wait([serving], timeout=_FLUSH_S)
    server.force_exit = True
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    await serving


def _drop_clients_that_stop_reading(listener: socket.socket) -> None:
    """Connections inherit this. Otherwise such a client would keep its reply in memory for ever."""
    with contextlib.suppress(OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, CLIENT_TIMEOUT_S * 1000)


async def _take_over(server: _Server, listener: socket.socket) -> None:
    """The watchdog answers the port until it has heard our pulse, and its first notice says so."""
    while heartbeat.latest_notice() is None and heartbeat.watchdog_pid() and not server.should_exit:
        await asyncio.sleep(0.01)
    await server.serve([listener])


async def _send_heartbeats(dispatcher: Dispatcher) -> None:
    """Shows that the event loop turns, which is all that the API server's health means. It is not progress."""
    while True:
        heartbeat.describe(answers_http=True)
        dispatcher.fail_if_stalled()
        await asyncio.sleep(_HEARTBEAT_S)
