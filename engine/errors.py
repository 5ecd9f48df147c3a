"""The engine's errors. Each message says what was found and what to change."""

from __future__ import annotations


class EngineError(Exception):
    """Base of all errors that the engine raises on purpose."""


class SetupError(EngineError):
    """The model, the options or the machine rule out a start."""


class RequestError(EngineError, ValueError):
    """One request can't be served as asked."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class EngineCrashed(EngineError):
    """A rank died or raised, or the download broke off. The engine can't go on."""

    def __init__(
        self, message: str, *, rank: int | None = None, exit_code: int | None = None, traceback: str = ""
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.exit_code = exit_code  # negative: the signal that ended it
        self.traceback = traceback
