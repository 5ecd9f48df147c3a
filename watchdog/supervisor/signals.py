"""Signals, kept until the watchdog's loop comes round to them."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterable, Iterator

STOPS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
SURVIVED_AFTER_S = 60
"""A job that still runs so long after any signal but SIGTERM has taken it for something else than a stop."""
_FOR_THE_JOB_ALONE = (signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def blocked(*numbers: int) -> Iterator[None]:
    """A child that is started meanwhile keeps them blocked."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Signals:
    def __init__(self, numbers: Iterable[int]) -> None:
        self._received: list[int] = []
        for number in numbers:
            signal.signal(number, lambda number, _: self._received.append(number))

    def take(self) -> list[int]:
        return [self._received.pop(0) for _ in range(len(self._received))]

    def take_fatal(self) -> int | None:
        """For when there is no job to pass them to."""
        return next((number for number in self.take() if number not in _FOR_THE_JOB_ALONE), None)
