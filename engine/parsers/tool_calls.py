"""Finds tool calls in a reply as its text arrives.

A call is emitted once it is whole and valid. What only resembles one stays text, so a stream and a whole reply
always agree.
"""

from __future__ import annotations

import re

import regex

from stallwatch.engine.parsers.arguments import is_json_object
from stallwatch.engine.parsers.parts import Part, Text, ToolCall, Tools, new_call_id, undecided_from
from stallwatch.engine.parsers.tool_formats import ToolFormat


class NamedCallParser:
    """The whole reply is the arguments of one call, so they can be streamed as they come."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._id = new_call_id()

    def feed(self, text: str, is_last: bool) -> list[Part]:
        return [ToolCall(self._id, self._name, text)] if text else []


class ToolCallParser:
    def __init__(self, form: ToolFormat, tools: Tools) -> None:
        self._form = form
        self._tools = tools
        self._first_lead, self._next_lead = (
            regex.compile(rf"\s*(?:{pattern})\s*(?={form.body_start})")
            for pattern in (form.before_first, form.before_next)
        )
        self._held = ""
        self._may_begin = True
        self._follows_call = False
        self._drops_space = False

    def feed(self, text: str, is_last: bool) -> list[Part]:
        self._held += text
        parts: list[Part] = []
        while True:
            if not self._follows_call:
                parts.append(Text(self._text_before_marker(is_last)))
                if not (self._may_begin and self._held.strip() and self._held.lstrip().startswith(self._form.marker)):
                    return parts
            found = self._take_call(may_be_whole=is_last or "}" in text or ">" in text)
            if isinstance(found, ToolCall):
                self._follows_call = self._drops_space = True
                parts.append(found)
            elif found and not is_last:
                return parts
            else:
                parts.append(Text(self._give_up()))

    def _text_before_marker(self, is_last: bool) -> str:
        """Space before a marker is held with it: it isn't content if a call follows."""
        held, marker = self._held, self._form.marker
        at = held.find(marker) if self._may_begin else len(held)
        if at < 0:
            at = len(held) if is_last else undecided_from(held, marker)
        if not marker and is_last and not held.strip():
            at = len(held)
        if at < len(held) or not is_last or self._drops_space:
            at = len(held[:at].rstrip())
        self._held = held[at:]
        return held[:at]

    def _take_call(self, may_be_whole: bool) -> ToolCall | bool:
        """A call, or else whether more text could still make one."""
        lead = (self._next_lead if self._follows_call else self._first_lead).match(self._held, partial=True)
        if lead is None or lead.partial:
            return lead is not None
        name = next(filter(None, lead.groups()), "")
        if name and name not in self._tools:
            return False
        body = self._form.read(self._held, lead.end(), name, self._tools) if may_be_whole else None
        if body is None:
            return True
        if body.name not in self._tools or not is_json_object(body.arguments):
            return False
        self._held = self._held[body.end :]
        return ToolCall(new_call_id(), body.name, body.arguments)

    def _give_up(self) -> str:
        """Moves past what began no call, and returns as much of it as is content."""
        self._may_begin = bool(self._form.marker)
        if self._follows_call:
            self._follows_call = False
            self._held = re.sub(rf"\A\s*(?:{self._form.after_last})", "", self._held)
            return ""
        end = self._held.index(self._form.marker) + len(self._form.marker)
        passed, self._held = self._held[:end], self._held[end:]
        return passed
