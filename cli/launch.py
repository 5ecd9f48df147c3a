"""Wires the engine, the watchdog and the terminal together for `serve`."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import asdict
from typing import NoReturn

from stallwatch.cli.terminal import Terminal
from stallwatch.engine.config import ServerConfig
from stallwatch.engine.errors import EngineError
from stallwatch.probes.deadline import python_module
from stallwatch.watchdog.narrator import narrated
from stallwatch.watchdog.options import WatchOptions
from stallwatch.watchdog.port import bind, url_of
from stallwatch.watchdog.redact import redact_for
from stallwatch.watchdog.supervisor import Supervisor


def serve_watched(config: ServerConfig, host: str, port: int, options: WatchOptions) -> int:
    with bind(host, port) as listener, contextlib.closing(Terminal(url_of(listener))) as terminal:
        arguments = {
            "--config": json.dumps(asdict(config)),
            "--listen-fd": listener.fileno(),
            "--parent-pid": os.getpid(),
        }
        command = python_module("stallwatch.engine", *(f"{name}={value}" for name, value in arguments.items()))
        return Supervisor(command, listener, options, terminal).run()


def serve_alone(config: ServerConfig, host: str, port: int) -> NoReturn:
    from stallwatch.engine.api.server import exit_status, serve

    listener, status = bind(host, port), 0
    with contextlib.closing(Terminal(url_of(listener))) as terminal:
        try:
            with narrated(listener, terminal):
                serve(config, listener, watched=False)
        except EngineError as error:
            terminal.error(redact_for(getattr(error, "traceback", "") + str(error)))
            status = exit_status(error)
    os._exit(status)  # an orderly exit would wait for a download's threads
