"""Fits a conversation to a chat template, so that no message is lost.

Templates skip what they don't expect, and say nothing. So the conversation is first rendered with a marker in place of
each message and tool call. If one is missing, the rewrites below are tried, fewest first.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stallwatch.engine.errors import RequestError

Message = Mapping[str, Any]
Render = Callable[[list[Message]], str]
_MARKER = "zqmarker{}qz"


def render_all(messages: Sequence[Message], render: Render, knows_developer: bool) -> str:
    given = [{**m, "role": "system"} if m.get("role") == "developer" and not knows_developer else m for m in messages]
    refusal: RequestError | None = None
    choices = [each for count in range(len(_REWRITES) + 1) for each in itertools.combinations(_REWRITES, count)]
    attempts: list[Render] = [render, lambda each: render(_content_as_parts(each))]
    for attempt in attempts:
        for rewrites in choices:
            if (rewritten := _apply(rewrites, given)) is not None:
                try:
                    _check_all_shown(rewritten, attempt)
                except RequestError as error:
                    refusal = refusal or error
                else:
                    return attempt(rewritten)
    assert refusal is not None
    raise refusal


def _apply(
    rewrites: Sequence[Callable[[list[Message]], list[Message]]], messages: list[Message]
) -> list[Message] | None:
    """None if one of them changes nothing."""
    for rewrite in rewrites:
        before, messages = messages, rewrite(messages)
        if messages == before:
            return None
    return messages


def _check_all_shown(messages: list[Message], render: Render) -> None:
    expected: list[str] = []

    def marker(what: str) -> str:
        expected.append(what)
        return _MARKER.format(len(expected) - 1)

    marked: list[Message] = []
    for message in messages:
        if calls := message.get("tool_calls"):  # text beside a call is a preamble, which templates may omit
            calls = [{**call, "function": {**_function(call), "name": marker("a tool call")}} for call in calls]
            marked.append({**message, "tool_calls": calls})
        elif isinstance(message.get("content"), str) and message["content"].strip():
            marked.append({**message, "content": marker(f"a message with the role `{message.get('role')}`")})
        else:
            marked.append(message)
    shown = set(re.findall(_MARKER.format(r"(\d+)"), render(marked)))
    for number, what in enumerate(expected):
        if str(number) not in shown:
            remedy = "Send it in another form, or start the server with another --chat-template."
            raise RequestError(f"The model's chat template would drop {what}. {remedy}", "messages")


def _content_as_parts(messages: list[Message]) -> list[Message]:
    """For multimodal models' templates that read only lists of parts."""
    return [
        {**m, "content": [{"type": "text", "text": m["content"]}]} if isinstance(m.get("content"), str) else m
        for m in messages
    ]


def _merge_instructions(messages: list[Message]) -> list[Message]:
    """For templates that read only a first system message."""
    instructions = [m for m in messages if m.get("role") in ("system", "developer")]
    if not instructions or not all(isinstance(m.get("content"), str) for m in instructions):
        return messages
    merged = {"role": "system", "content": "\n\n".join(m["content"] for m in instructions)}
    return [merged, *(m for m in messages if m.get("role") not in ("system", "developer"))]


def _split_parallel_calls(messages: list[Message]) -> list[Message]:
    """For templates that take one call a turn: each call is followed by its own result."""
    split: list[Message] = []
    later: dict[Any, Message] = {}  # by id, the calls that wait for their results
    for message in messages:
        if message.get("role") != "tool":
            split += later.values()
            later = {}
        elif call := later.pop(message.get("tool_call_id"), None):
            split.append(call)
        calls = message.get("tool_calls") or []
        if len({call.get("id") for call in calls}) == len(calls) > 1:
            first = {**message, "tool_calls": calls[:1]}
            later = {call.get("id"): {"role": "assistant", "content": "", "tool_calls": [call]} for call in calls}
            later[calls[0].get("id")] = first
        else:
            split.append(message)
    return [*split, *later.values()]


def _write_calls_as_text(messages: list[Message]) -> list[Message]:
    """For templates that know no tool calls."""

    def as_text(message: Message) -> Message:
        calls = json.dumps([_function(call) for call in message["tool_calls"]], ensure_ascii=False)
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**rest, "content": f"{message.get('content') or ''}\n{calls}".strip()}

    return [as_text(message) if message.get("tool_calls") else message for message in messages]


def _function(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function: Mapping[str, Any] = call.get("function", call)
    return function


_REWRITES = (_merge_instructions, _split_parallel_calls, _write_calls_as_text)
