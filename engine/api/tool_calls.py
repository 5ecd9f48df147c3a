"""Finds tool calls in a reply as its text arrives.

A call is given out once it is whole and valid. What only looked like one stays text, so a stream and a whole
reply always agree.
"""

from __future__ import annotations

import json
import re
import secrets
import string
from dataclasses import dataclass
from typing import Protocol

import msgspec

from stallwatch.engine.api.reasoning import undecided_from
from stallwatch.engine.api.schemas import Json


@dataclass(frozen=True)
class CallFormat:
    marker: str
    """Where calls may begin. Empty: only at the start of the reply."""
    before_first: str
    """A pattern for all that leads up to the first call's JSON. If it has a group, that is the function's name."""
    before_next: str
    after_last: str
    answer: str
    """The grammar of a reply whose calls are all valid, in the terms of `calls_grammar` and `Grammar.tags`."""
    tags: tuple[str, ...] = ()

    @property
    def shown_tags(self) -> tuple[str, ...]:
        """Those that the parser must see, even if they are special tokens."""
        return self.tags if self.marker else ()


_MISTRAL_NAMED = r"\[TOOL_CALLS\]\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?"
FORMATS = {
    "hermes": CallFormat(
        marker="<tool_call>",
        before_first="<tool_call>",
        before_next=r"</tool_call>\s*<tool_call>",
        after_last="</tool_call>",
        answer=r"(prose_and_tag /\s/? call /\s/? tag_1)* prose",
        tags=("<tool_call>", "</tool_call>"),
    ),
    "llama3_json": CallFormat(
        marker="",
        before_first=r"(?:<\|python_tag\|>)?",
        before_next="[;,]?",
        after_last=";",
        answer=r"tag_0? /\s/? call (/[;,] / call)* | /\s*[^\s{]/ prose",
        tags=("<|python_tag|>",),
    ),
    "mistral": CallFormat(
        marker="[TOOL_CALLS]",
        before_first=rf"\[TOOL_CALLS\]\s*\[|{_MISTRAL_NAMED}",
        before_next=f",|{_MISTRAL_NAMED}",
        after_last=r"\]",
        answer='prose | prose_and_tag " "? ("[" call (", " call)* "]" | named_call (tag_0 named_call)*)\n'
        "joint: (tag_2 /[A-Za-z0-9]{9}/)? tag_1?",
        tags=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    ),
}
JSON_LIST = CallFormat(
    marker="", before_first=r"\[", before_next=",", after_last=r"\]", answer='"[" call (", " call)* "]"'
)
"""For calls that are required, of any model."""
_LONGEST_LEAD = 200  # if no JSON has begun this far after a marker, none will


class CallFinder(Protocol):
    num_calls: int

    def feed(self, text: str, is_last: bool) -> tuple[str, list[Json]]:
        """The new content, and deltas of calls in OpenAI's shape."""


class NoCalls:
    num_calls = 0

    def feed(self, text: str, is_last: bool) -> tuple[str, list[Json]]:
        return text, []


class NamedCall:
    """The whole reply is the arguments of one call, so they can flow as they come."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.num_calls = 0

    def feed(self, text: str, is_last: bool) -> tuple[str, list[Json]]:
        if not text:
            return "", []
        is_first, self.num_calls = self.num_calls == 0, 1
        return "", [_call(0, self._name, text) if is_first else {"index": 0, "function": {"arguments": text}}]


class _Written(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


class CallParser:
    def __init__(self, form: CallFormat, names: frozenset[str], only_one: bool) -> None:
        self._form = form
        self._names = names
        self._only_one = only_one
        self.num_calls = 0
        self._held = ""
        self._may_begin = True
        self._follows_call = False

    def feed(self, text: str, is_last: bool) -> tuple[str, list[Json]]:
        self._held += text
        content = ""
        calls: list[Json] = []
        while True:
            if not self._follows_call:
                content += self._text_before_marker(is_last)
                if not (self._may_begin and self._held.strip() and self._held.lstrip().startswith(self._form.marker)):
                    return content, calls
            found = self._take_call(may_be_whole=is_last or "}" in text)
            if isinstance(found, tuple):
                self._follows_call = True
                if not (self._only_one and self.num_calls):
                    calls.append(_call(self.num_calls, *found))
                    self.num_calls += 1
            elif found and not is_last:
                return content, calls
            else:
                content += self._give_up()

    def _text_before_marker(self, is_last: bool) -> str:
        """Space before a marker is held with it: it isn't content if a call follows."""
        held, marker = self._held, self._form.marker
        at = held.find(marker) if self._may_begin else len(held)
        if at < 0:
            at = len(held) if is_last else undecided_from(held, marker)
        if not marker and is_last and not held.strip():
            at = len(held)
        if at < len(held) or not is_last:
            at = len(held[:at].rstrip())
        self._held = held[at:]
        return "" if self.num_calls and not held[:at].strip() else held[:at]

    def _take_call(self, may_be_whole: bool) -> tuple[str, str] | bool:
        """The name and the arguments, or else whether more text could still make a call."""
        held, form = self._held, self._form
        pattern = form.before_next if self._follows_call else form.before_first
        lead = re.match(rf"\s*(?:{pattern})\s*(?=\{{)", held)
        if lead is None:
            if form.marker or self._follows_call:
                return "{" not in held and len(held) < _LONGEST_LEAD
            return "<|python_tag|>".startswith(held.strip()) or held.strip() == "["
        if not may_be_whole:
            return True
        try:
            end = json.JSONDecoder().raw_decode(held, lead.end())[1]
        except (ValueError, RecursionError):
            return True
        name = next(filter(None, lead.groups()), None)
        call = (name, held[lead.end() : end]) if name else _read_call(held[lead.end() : end])
        if call is None or call[0] not in self._names:
            return False
        self._held = held[end:]
        return call

    def _give_up(self) -> str:
        """Moves on past what began no call, and returns as much of it as is content."""
        if self._follows_call:
            self._follows_call = False
            self._held = re.sub(rf"\A\s*(?:{self._form.after_last})", "", self._held)
            self._may_begin = bool(self._form.marker)
            return ""
        self._may_begin = bool(self._form.marker)
        end = self._held.index(self._form.marker) + len(self._form.marker)
        passed, self._held = self._held[:end], self._held[end:]
        return passed


def _read_call(text: str) -> tuple[str, str] | None:
    """The arguments keep the model's own spelling, so that no number is rounded on the way."""
    try:
        written = msgspec.json.decode(text, type=_Written)
        arguments = bytes(written.arguments or written.parameters or b"{}").decode()
        if arguments.startswith('"'):  # some models write them as the API does
            arguments = msgspec.json.decode(arguments, type=str)
        msgspec.json.decode(arguments, type=dict)
    except (msgspec.MsgspecError, RecursionError):
        return None
    return written.name, arguments


def _call(index: int, name: str, arguments: str) -> Json:
    # Nine letters and digits, because Mistral's templates take no other ids back.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"index": index, "id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
