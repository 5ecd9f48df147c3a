"""The inference engine. Public: `LLM`, `SamplingParams`, their results and the errors below."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stallwatch.engine.errors import EngineCrashed, EngineError, RequestError, SetupError

if TYPE_CHECKING:
    from stallwatch.engine.llm import LLM, CompletionOutput, RequestOutput, SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineCrashed",
    "EngineError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "SetupError",
]


def __getattr__(name: str) -> object:
    # Lazy, because the command line imports this package also where the `engine` extra is absent.
    if name in __all__:
        from stallwatch.engine import llm

        return getattr(llm, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
