"""gpt-oss's Harmony format: a reply is a series of messages, each with a channel and perhaps a recipient.

OpenAI's `openai-harmony` is not used, because it downloads a vocabulary of its own when it is loaded.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from stallwatch.engine.parsers.arguments import is_json_object
from stallwatch.engine.parsers.parts import Part, Reasoning, Text, ToolCall, Tools, new_call_id, undecided_from
from stallwatch.engine.structured_output.grammar import Grammar, json_rule, literal, tag, until
from stallwatch.engine.structured_output.json_schema import Schema

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
TAGS = START, CHANNEL, CONSTRAIN, MESSAGE, END
STOP_TAGS = "<|call|>", "<|return|>"
FINAL_HEADER = f'{tag(CHANNEL)} "final" {tag(MESSAGE)}'
EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
"""The nearest that the models were trained on."""


class HarmonyParser:
    def __init__(self, tools: Tools, prompt: str) -> None:
        self._tools = tools
        header, is_open, _ = prompt.rpartition(START)[2].rpartition(END)[2].partition(MESSAGE)
        self._header = header if is_open else None  # of the message whose body is arriving
        self._held = ""

    def feed(self, text: str, is_last: bool) -> list[Part]:
        self._held += text
        parts: list[Part] = []
        while True:
            if self._header is None:
                if MESSAGE not in self._held:  # a header that was cut off says nothing; text with none is the answer
                    is_plain = is_last and CHANNEL not in self._held and START not in self._held
                    return [*parts, Text(self._held)] if is_plain else parts
                self._header, _, self._held = self._held.partition(MESSAGE)
            recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", self._header)
            name = recipient[1] if recipient and recipient[1] in self._tools else None
            if name and (arguments := self._whole_arguments(is_last)):
                parts.append(ToolCall(new_call_id(), name, arguments.strip()))
                _, is_closed, rest = self._held[len(arguments) :].partition(END)
            elif name and not is_last:
                return parts
            else:
                body, is_closed, rest = self._held.partition(END)
                if not (is_closed or is_last):
                    cut = undecided_from(body, END)
                    body, rest = body[:cut], body[cut:]
                parts.append(Reasoning(body) if f"{CHANNEL}analysis" in self._header else Text(body))
            self._held = rest
            if not is_closed:
                return parts
            self._header = None

    def _whole_arguments(self, is_last: bool) -> str | None:
        """A string in them may hold the closing tag as text."""
        ends = [found.start() for found in re.finditer(re.escape(END), self._held)] + [len(self._held)] * is_last
        return next((self._held[:end] for end in ends if is_json_object(self._held[:end])), None)


def after_analysis(grammar: Grammar) -> Grammar:
    analysis = f'{tag(CHANNEL)} "analysis" {tag(MESSAGE)} {until(END)} {tag(START)} "assistant"'
    return replace(grammar, start=f"({analysis})? ({grammar.start})", tags=grammar.tags + TAGS)


def call_rules(schemas: Mapping[str, Schema | None]) -> str:
    """The rule `calls`. The model stops after each call."""
    commentary, options, arguments = f'{tag(CHANNEL)} "commentary"', [], []
    for number, (name, schema) in enumerate(schemas.items()):
        recipient = f'" to=functions." {literal(name)}'
        options.append(f"({commentary} {recipient} | {recipient} {commentary}) json_body arguments_{number}")
        arguments.append(f"arguments_{number}: {json_rule(schema or {'type': 'object'})}")
    json_body = f'json_body: (" "? {tag(CONSTRAIN)} "json" | " " "json")? {tag(MESSAGE)}'
    return "\n".join([f"calls: {' | '.join(options)}", json_body, *arguments])
