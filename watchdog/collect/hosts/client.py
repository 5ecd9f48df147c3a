"""The watchdog's connection to one host's agent. It has a thread of its own, so no host can hold the watchdog up."""

from __future__ import annotations

import socket
import threading
from collections import deque

from stallwatch.probes.deadline import Unavailable, run_in_daemon_thread
from stallwatch.watchdog.collect.hosts.link import CONNECT_S, RETRY_S, Link
from stallwatch.watchdog.collect.hosts.updates import Update, UpdateReader
from stallwatch.watchdog.model.evidence import Evidence
from stallwatch.watchdog.monitor.messages import AgentAddress

_MAX_BACKLOG = 1000


class AgentClient:
    def __init__(self, agent: AgentAddress, secret: str) -> None:
        self.agent = agent
        self.updates: deque[Update] = deque(maxlen=_MAX_BACKLOG)
        self._secret = secret
        self._link: Link | None = None
        self._was_proven = self._is_refused = False
        self._error: str | None = "it has not answered yet"
        self._closed = threading.Event()
        run_in_daemon_thread(self._stay_connected)

    @property
    def is_open(self) -> bool:
        return (link := self._link) is not None and link.is_open

    @property
    def has_connected(self) -> bool:
        return self._was_proven or self.is_open

    def host_answers(self) -> bool:
        return link.host_answers() if (link := self._link) else self._is_refused

    def collect(self) -> Evidence:
        """It may wait for ever, so give it a thread and a deadline."""
        if not ((link := self._link) and link.is_open):
            raise Unavailable(f"its agent at {self.agent.address}:{self.agent.port} is lost: {self._error}")
        return link.collect()

    def close(self) -> None:
        self._closed.set()
        if link := self._link:
            link.close()

    def _stay_connected(self) -> None:
        while not self._closed.is_set():
            try:
                self._listen()
            except OSError as error:
                self._link, self._is_refused, self._error = None, isinstance(error, ConnectionError), str(error)
            self._closed.wait(RETRY_S)

    def _listen(self) -> None:
        link = self._link = Link(socket.create_connection((self.agent.address, self.agent.port), CONNECT_S))
        if self._closed.is_set():
            link.close()
        reader = UpdateReader()
        link.run(self._secret, True, lambda message: self.updates.append(reader.read(message)))
        self._was_proven, self._error = self._was_proven or link.is_proven, link.error
