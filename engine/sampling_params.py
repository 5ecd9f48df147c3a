"""How one request's tokens are chosen, and when it ends."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stallwatch.engine.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    """None: as many as the context has room for."""
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if not (math.isfinite(self.temperature) and self.temperature >= 0):
            raise RequestError(f"temperature must be 0 or more, not {self.temperature}.", "temperature")
        if not 0 < self.top_p <= 1:
            raise RequestError(f"top_p must be above 0 and at most 1, not {self.top_p}.", "top_p")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise RequestError(f"max_tokens must be 1 or more, not {self.max_tokens}.", "max_tokens")
        if "" in self.stop_strings:
            raise RequestError("A stop string is empty. Remove it.", "stop")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
