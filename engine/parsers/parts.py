"""What the parsers find in a reply. Every API is rendered from these."""

from __future__ import annotations

import secrets
import string
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from stallwatch.engine.structured_output.json_schema import Schema

Tools = Mapping[str, Schema]
"""The schema of each function's arguments, by its name."""


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON text. Consecutive parts with one id are pieces of it."""


Part = Reasoning | Text | ToolCall


class Parser(Protocol):
    def feed(self, text: str, is_last: bool) -> list[Part]:
        """What is certain by now. Its texts may be empty."""


def continues(previous: Part | None, part: Part) -> bool:
    if isinstance(previous, ToolCall) and isinstance(part, ToolCall):
        return previous.id == part.id
    return type(previous) is type(part)


def merged(parts: Iterable[Part]) -> list[Part]:
    whole: list[Part] = []
    for part in parts:
        last = whole[-1] if whole else None
        if last is None or not continues(last, part):
            whole.append(part)
        elif isinstance(last, ToolCall) and isinstance(part, ToolCall):
            whole[-1] = replace(last, arguments=last.arguments + part.arguments)
        elif not isinstance(last, ToolCall) and not isinstance(part, ToolCall):
            whole[-1] = replace(last, text=last.text + part.text)
    return whole


def new_call_id() -> str:
    """Nine letters and digits, because Mistral's templates take no other ids back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def undecided_from(text: str, marker: str) -> int:
    """Where an end of `text` begins that may yet become `marker`."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))
