"""Joins a reasoning parser and a tool parser, for one choice of one request."""

from __future__ import annotations

from stallwatch.engine.parsers.parts import Parser, Part, Text, ToolCall


class OutputParser:
    def __init__(
        self, reasoning: Parser | None = None, tools: Parser | None = None, only_one_call: bool = False
    ) -> None:
        self._reasoning = reasoning
        self._tools = tools
        self._only_one_call = only_one_call
        self._first_call_id: str | None = None

    @property
    def has_calls(self) -> bool:
        return self._first_call_id is not None

    def feed(self, text: str, is_last: bool) -> list[Part]:
        """No part's text is empty."""
        parts: list[Part] = []
        for part in self._reasoning.feed(text, is_last) if self._reasoning else [Text(text)]:
            parts += self._tools.feed(part.text, False) if self._tools and isinstance(part, Text) else [part]
        if self._tools and is_last:
            parts += self._tools.feed("", True)
        return [part for part in parts if self._keeps(part)]

    def _keeps(self, part: Part) -> bool:
        if not isinstance(part, ToolCall):
            return bool(part.text)
        self._first_call_id = self._first_call_id or part.id
        return not self._only_one_call or part.id == self._first_call_id
