"""Writes that may block, to a full pipe or a dead mount, kept off the watchdog's own thread."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from stallwatch.probes.deadline import settle

_MAX_PENDING = 1000


class BackgroundWriter:
    """Runs them one after another, in order."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Future[None], Callable[[], None]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def add(self, write: Callable[[], None]) -> Future[None]:
        done: Future[None] = Future()
        if self._queue.qsize() < _MAX_PENDING:
            self._queue.put((done, write))
        else:
            done.set_exception(OSError("earlier writes have not finished"))
        return done

    def finish(self, timeout_s: float) -> None:
        wait([self.add(lambda: None)], timeout_s)

    def close(self) -> None:
        """Its thread ends once they are done."""
        self._queue.put(None)

    def _run(self) -> None:
        while write := self._queue.get():
            settle(*write)
