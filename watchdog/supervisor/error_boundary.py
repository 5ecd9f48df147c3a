"""The watchdog's own errors. Each is told once, and none may reach the job."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable
from functools import partial

from stallwatch.watchdog.redaction.redact import redact_for

AFTER_A_FAILED_TURN_S = 0.2


class ErrorBoundary:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._told: set[tuple[str, type]] = set()

    def contained(self, what: str) -> contextlib.AbstractContextManager[object, bool]:
        """`what` completes "The watchdog has failed to"."""
        return _Containment(partial(self._tell, what))

    def _tell(self, what: str, error: Exception) -> None:
        if (what, type(error)) not in self._told:
            self._told.add((what, type(error)))
            with contextlib.suppress(Exception):  # then there is nobody left to tell
                self._say(f"The watchdog has failed to {what}, and leaves the job alone. {_account_of(error)}")


class _Containment:
    def __init__(self, tell: Callable[[Exception], None]) -> None:
        self._tell = tell

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, Exception):
            self._tell(error)
        return isinstance(error, Exception)


def _account_of(error: Exception) -> str:
    try:
        details = redact_for("".join(traceback.format_exception(error))).rstrip()
    except Exception:
        details = type(error).__name__
    return f"The system refused:\n{details}" if isinstance(error, OSError) else f"This is a bug:\n{details}"
