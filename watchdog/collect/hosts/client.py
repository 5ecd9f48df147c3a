"""The watchdog's connection to one host's agent. It has a thread of its own, so no host can hold the watchdog up."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import socket
import struct
import threading
from collections import deque
from concurrent.futures import Future
from multiprocessing.connection import Connection

from stallwatch.probes.deadline import Unavailable, run_in_daemon_thread
from stallwatch.probes.records import load
from stallwatch.watchdog.collect.hosts.updates import Update, UpdateReader
from stallwatch.watchdog.heartbeat import authenticated
from stallwatch.watchdog.model.evidence import MAX_EVIDENCE_BYTES, Evidence
from stallwatch.watchdog.monitor.messages import AgentAddress

_CONNECT_S = 2
_RETRY_S = 1
_RECENT_MS = 2500
_MOST_PROBES = 127
_LAST_RECEIVED = struct.Struct("=52xII")  # in linux/tcp.h's tcp_info: milliseconds since data, and an acknowledgement
_MAX_BACKLOG = 1000


class AgentClient:
    def __init__(self, agent: AgentAddress, secret: str) -> None:
        self.agent = agent
        self.updates: deque[Update] = deque(maxlen=_MAX_BACKLOG)
        self.has_connected = False
        self._secret = secret
        self._connection: Connection | None = None
        self._socket: socket.socket | None = None
        self._is_refused = False
        self._error = "it has not answered yet"
        self._pending: dict[int, Future[Evidence]] = {}
        self._numbers = itertools.count()
        self._closed = threading.Event()
        run_in_daemon_thread(self._stay_connected)

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def host_answers(self) -> bool:
        """Its kernel does, that is. An agent that is slow, frozen or dead says nothing against its host."""
        with contextlib.suppress(OSError, struct.error):
            if link := self._socket:
                info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_RECEIVED.size)
                return bool(min(_LAST_RECEIVED.unpack(info)) < _RECENT_MS)
        return self._is_refused

    def collect(self) -> Evidence:
        """It may wait for ever, so give it a thread and a deadline."""
        if not (connection := self._connection):
            raise Unavailable(f"its agent at {self.agent.address}:{self.agent.port} is lost: {self._error}")
        number, answer = next(self._numbers), Future[Evidence]()
        self._pending[number] = answer
        connection.send_bytes(str(number).encode())
        return answer.result()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            if link := self._socket:
                link.shutdown(socket.SHUT_RDWR)

    def _stay_connected(self) -> None:
        while not self._closed.is_set():
            try:
                self._listen()
            except (EOFError, LookupError, OSError, TypeError, ValueError) as error:
                self._is_refused = isinstance(error, ConnectionError | EOFError)
                self._error = str(error) or "it has closed the connection"
            self._connection = self._socket = None
            while self._pending:
                self._pending.popitem()[1].set_exception(Unavailable(self._error))
            self._closed.wait(_RETRY_S)

    def _listen(self) -> None:
        with socket.create_connection((self.agent.address, self.agent.port), _CONNECT_S) as link:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (
                (socket.TCP_KEEPIDLE, 1),
                (socket.TCP_KEEPINTVL, 1),
                (socket.TCP_KEEPCNT, _MOST_PROBES),
            ):
                link.setsockopt(socket.IPPROTO_TCP, option, value)
            self._socket = link
            with authenticated(socket.socket(fileno=os.dup(link.fileno())), self._secret, is_caller=True) as connection:
                self._connection, self.has_connected = connection, True
                reader = UpdateReader()
                while not self._closed.is_set():
                    message = json.loads(connection.recv_bytes(MAX_EVIDENCE_BYTES))
                    if "request" not in message:
                        self.updates.append(reader.read(message))
                    elif message["request"] in self._pending:
                        evidence = load(Evidence, message["evidence"])
                        self._pending.pop(message["request"]).set_result(evidence)
