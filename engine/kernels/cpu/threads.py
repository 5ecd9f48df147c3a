"""Runs on fewer threads while other programs take some of the cores.

The threads meet after every kernel. So while one of them waits for a core, all the others spin.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

_INTERVAL_S = 0.1
_FIRST_RETRY_S, _LAST_RETRY_S = 0.1, 3.2


@dataclass(frozen=True)
class Team:
    most: int
    size: int
    retry_after_s: float = _FIRST_RETRY_S
    calm_s: float = 0.0
    """How long its threads have had their cores."""

    def after(self, elapsed_s: float, num_waiting: float, num_idle: float) -> Team:
        """Return the team for the next interval.

        On average, `num_waiting` threads waited for a core in the last, and `num_idle` cores had nothing to do.
        """
        if num_waiting > max(0.45, self.size / 16):  # less, as the API server causes, costs less than a thread would
            size = max(self.size - math.ceil(num_waiting), 1)
            if self.size < self.most:
                return Team(self.most, size, self.retry_after_s)
            if self.calm_s:  # it may be only a burst of requests that are being parsed
                return Team(self.most, self.most, self.retry_after_s)
            return Team(self.most, size, min(2 * self.retry_after_s, _LAST_RETRY_S))
        is_crowded = self.size < self.most and num_idle < 0.5  # still try at times, as the others may be niced
        if self.calm_s + elapsed_s < (_LAST_RETRY_S if is_crowded else self.retry_after_s):
            return Team(self.most, self.size, self.retry_after_s, self.calm_s + elapsed_s)
        if self.size < self.most:
            return Team(self.most, self.most, self.retry_after_s)
        return Team(self.most, self.most, calm_s=self.calm_s + elapsed_s)


class _Threads:
    def __init__(self) -> None:
        self._team: Team | None = None
        self._checked_at = math.inf
        self._waits: dict[str, float] = {}
        self._idle_s = 0.0

    @property
    def most(self) -> int:
        return self._team.most if self._team else torch.get_num_threads()

    def use_up_to(self, count: int) -> None:
        torch.set_num_threads(count)
        self._team = Team(count, count) if count > 1 else None
        self._checked_at, self._waits = time.monotonic(), _seconds_waited()

    def adapt(self) -> None:
        """Call this between kernels, on the thread that runs them."""
        if not self._team or (elapsed_s := time.monotonic() - self._checked_at) < _INTERVAL_S:
            return
        waits = _seconds_waited()
        waited_s = sum(total - self._waits.get(thread, 0) for thread, total in waits.items())
        size = self._team.size
        # Only a shrunken team needs the idle time, and reading it costs more with each core.
        idle_s = _seconds_idle() if size < self._team.most else self._idle_s
        self._team = self._team.after(elapsed_s, waited_s / elapsed_s, (idle_s - self._idle_s) / elapsed_s)
        self._checked_at, self._waits, self._idle_s = time.monotonic(), waits, idle_s
        if self._team.size != size:
            torch.set_num_threads(self._team.size)
            self._idle_s = _seconds_idle()


def _seconds_waited() -> dict[str, float]:
    """Return how long each of this process's threads has been ready to run without a core, if Linux counts that."""
    waits = {}
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            waits[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return waits


def _seconds_idle() -> float:
    """Return the idle time of the cores that this process may use."""
    allowed = os.sched_getaffinity(0)
    return sum(times.idle for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed)


threads = _Threads()
