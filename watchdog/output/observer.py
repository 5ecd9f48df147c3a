"""The interface through which the watchdog reports what it sees."""

from __future__ import annotations

from typing import Protocol

from stallwatch.watchdog.model.evidence import Evidence
from stallwatch.watchdog.model.progress import Progress
from stallwatch.watchdog.model.report import Report


class Observer(Protocol):
    """Only `job_output` may block."""

    def starting(self, progress: Progress) -> None:
        """Called several times a second until the job is ready."""

    def ready(self, progress: Progress, url: str | None) -> None: ...

    def incident(self, report: Report, evidence: Evidence, whereabouts: str) -> None:
        """`whereabouts` says where the bundle is, or why there is none."""

    def note(self, text: str) -> None: ...

    def error(self, text: str) -> None: ...

    def job_output(self, fd: int, data: bytes) -> None:
        """What the job wrote to its stdout (1) or stderr (2)."""
