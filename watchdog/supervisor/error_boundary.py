"""The watchdog's own errors. Each is printed once, and none may reach the job."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable
from functools import partial

from stallwatch.watchdog.redaction.redact import redact_for

RETRY_AFTER_ERROR_S = 0.2


class ErrorBoundary:
    def __init__(self, print_error: Callable[[str], None]) -> None:
        self._print = print_error
        self._printed: set[tuple[str, type]] = set()

    def contained(self, what: str) -> contextlib.AbstractContextManager[object, bool]:
        """`what` completes "The watchdog has failed to"."""
        return _Containment(partial(self._report, what))

    def _report(self, what: str, error: Exception) -> None:
        if (what, type(error)) not in self._printed:
            self._printed.add((what, type(error)))
            with contextlib.suppress(Exception):  # then there is nowhere left to report it
                self._print(f"The watchdog has failed to {what}, and leaves the job alone. {_describe(error)}")


class _Containment:
    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, Exception):
            self._on_error(error)
        return isinstance(error, Exception)


def _describe(error: Exception) -> str:
    try:
        details = redact_for("".join(traceback.format_exception(error))).rstrip()
    except Exception:
        details = type(error).__name__
    return f"The system refused:\n{details}" if isinstance(error, OSError) else f"This is a bug:\n{details}"
