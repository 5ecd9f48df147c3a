"""Grammar rules that hold one tool call to its schema, in each model's syntax. Each function defines `call`."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from stallwatch.engine.parsers.arguments import GEMMA_QUOTE
from stallwatch.engine.structured_output.grammar import json_rule, literal, tag, until
from stallwatch.engine.structured_output.json_schema import (
    Schema,
    alternatives,
    constants_of,
    is_free_text,
    properties_of,
)

Schemas = Mapping[str, Schema | None]
"""By the function's name. None allows any arguments."""
_ANY_KEY = r"/[\w.-]+/"


def json_calls(schemas: Schemas, keys: str = '("arguments" | "parameters")') -> str:
    """`{"name", "arguments"}`. Each schema is a rule of its own, so its `$ref`s keep their root."""
    heads = [literal(f'{{"name": {literal(name)}, "') for name in schemas]
    calls = (f'{head} {keys} "\\": " arguments_{n} "}}"' for n, head in enumerate(heads))
    arguments = (f"arguments_{n}: {json_rule(each or {'type': 'object'})}" for n, each in enumerate(schemas.values()))
    return "\n".join([f"call: {' | '.join(calls)}", *arguments])


def mistral_calls(schemas: Schemas) -> str:
    """Also `named_call`, the newer form."""
    named = " | ".join(f"{literal(name)} joint arguments_{n}" for n, name in enumerate(schemas))
    joint = f"({tag('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)? {tag('[ARGS]')}?"
    return f"{json_calls(schemas)}\nnamed_call: {named}\njoint: {joint}"


@dataclass(frozen=True)
class KeyValueSyntax:
    """For formats that write each argument on its own, and strings bare. The callables wrap rules in rules."""

    call: Callable[[str, str], str]
    argument: Callable[[str, str], str]
    free_text: str
    fixed_text: Callable[[str], str]
    json_value: Callable[[str], str]
    quotes_strings: bool = False
    sorts_keys: bool = False
    separator: str = ""

    def __call__(self, schemas: Schemas) -> str:
        calls = (self.call(literal(name), f"arguments_{n}") for n, name in enumerate(schemas))
        arguments = (f"arguments_{n}: {self._arguments(schema or {})}" for n, schema in enumerate(schemas.values()))
        return "\n".join([f"call: {' | '.join(calls)}", *arguments])

    def _arguments(self, schema: Schema) -> str:
        if (listed := properties_of(schema)) is None:
            argument = self.argument(_ANY_KEY, self._value({}, {}))
            return f"({argument} ({self.separator} {argument})*)?"
        properties, required = listed
        rules, is_first = [], True
        for key in sorted(properties) if self.sorts_keys else properties:
            argument = self.argument(literal(key), self._value(properties[key], schema))
            if not is_first:
                argument = f"{self.separator} {argument}"
            elif key not in required:  # it may be the last, which the parser forgives
                argument = f"{argument} {self.separator}"
            rules.append(f"({argument})" + "?" * (key not in required))
            is_first = is_first and key not in required
        return " ".join(rules)

    def _value(self, schema: Any, root: Schema) -> str:
        """A string with a pattern, format or length is written as JSON, which alone can be held to those."""
        rules = []
        for option in alternatives(schema, root):
            if is_free_text(option) and not self.quotes_strings:
                return self.free_text  # which covers every other option
            if is_free_text(option):
                rules.append(self.free_text)
            if (constants := constants_of(option)) is not None:
                for each in constants:
                    is_text = isinstance(each, str)
                    rules.append(
                        self.fixed_text(literal(each)) if is_text else self.json_value(literal(json.dumps(each)))
                    )
            elif not is_free_text(option) or "type" not in option:
                rules.append(self.json_value(json_rule(_with_definitions(option, root))))
        return f"({' | '.join(rules)})"


def _with_definitions(schema: Schema, root: Schema) -> Schema:
    names = ("$defs", "definitions") if '"$ref"' in json.dumps(schema) else ()
    return {**{name: root[name] for name in names if name in root}, **schema}


def _qwen_value(value: str) -> str:
    return rf'{value} "\n" {tag("</parameter>")}'


def _glm_value(value: str) -> str:
    return f"{value} {tag('</arg_value>')}"


QWEN = KeyValueSyntax(
    call=lambda name, arguments: rf'"<function=" {name} ">\n" {arguments} "</function>"',
    argument=lambda key, value: rf'"<parameter=" {key} ">\n" {value} "\n"',
    free_text=until("</parameter>"),
    fixed_text=_qwen_value,
    json_value=_qwen_value,
)
GLM = KeyValueSyntax(
    call=lambda name, arguments: f"{name} {arguments}",
    argument=lambda key, value: (
        rf"/\s/? {tag('<arg_key>')} {key} {tag('</arg_key>')} /\s/? {tag('<arg_value>')} {value}"
    ),
    free_text=until("</arg_value>"),
    fixed_text=_glm_value,
    json_value=_glm_value,
)
GEMMA = KeyValueSyntax(
    call=lambda name, arguments: f'"call:" {name} "{{" {arguments} "}}"',
    argument=lambda key, value: f'{key} ":" {value}',
    free_text=f"{tag(GEMMA_QUOTE)} {until(GEMMA_QUOTE)}",
    fixed_text=lambda text: f"{tag(GEMMA_QUOTE)} {text} {tag(GEMMA_QUOTE)}",
    json_value=lambda value: value,
    quotes_strings=True,
    separator='","',
    sorts_keys=True,  # as its template shows them
)
