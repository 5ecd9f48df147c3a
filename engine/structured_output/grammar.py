"""The forms that a reply can be held to, as grammars."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from stallwatch.engine.errors import RequestError

if TYPE_CHECKING:
    pass

MAX_GRAMMAR_BYTES = 64 * 1024
# Free whitespace lets a model go on for ever without adding anything.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Thinking:
    """A reply may think freely between these tags before the grammar applies."""

    opening: str | None
    """None if the prompt has opened the thought."""
    closing: str


@dataclass(frozen=True)
class Grammar:
    rules: str
    """In llguidance's dialect of Lark. The reply is the rule `answer`."""
    field: str
    thinking: Thinking | None = None
    tags: tuple[str, ...] = ()
    """Texts that may be special tokens. They give the rules `tag_0` and so on, `prose` for any text without the
    first tag, and `prose_and_tag` for any text up to and with it."""

    def __post_init__(self) -> None:
        if (size := len(self.rules.encode())) > MAX_GRAMMAR_BYTES:
            message = f"`{self.field}` makes a grammar of {size:,} bytes. Shorten it to {MAX_GRAMMAR_BYTES:,}."
            raise RequestError(message, self.field)

    def after(self, thinking: Thinking | None) -> Grammar:
        return replace(self, thinking=thinking)


def json_grammar(schema: Mapping[str, Any], field: str) -> Grammar:
    return Grammar(f"answer: {_json_rule(schema)}", field)


def regex_grammar(pattern: str, field: str) -> Grammar:
    from llguidance import regex_to_lark

    return Grammar(f"answer: /{regex_to_lark(pattern, use_ascii='d')}/", field)


def choice_grammar(choices: Sequence[str], field: str) -> Grammar:
    if not choices:
        raise RequestError(f"`{field}` has no choices. Give at least one.", field)
    return Grammar(f"answer: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}", field)


def calls_grammar(schemas: Mapping[str, Mapping[str, Any]], answer: str, tags: tuple[str, ...] = ()) -> Grammar:
    """`answer` may use `call`, which is `{"name", "arguments"}`, and `named_call`, which has a `joint` between the two.

    Each schema is a rule of its own, so its `$ref`s keep their root.
    """
    heads = [literal(f'{{"name": {literal(name)}, "') for name in schemas]
    keys = '("arguments" | "parameters")' if tags else '"arguments"'  # left to itself, a model keeps its habit
    rules = [
        f"answer: {answer}",
        "call: " + " | ".join(f'{head} {keys} "\\": " arguments_{n} "}}"' for n, head in enumerate(heads)),
        *(f"arguments_{n}: {_json_rule(schema)}" for n, schema in enumerate(schemas.values())),
    ]
    if "named_call" in answer:
        rules.append(
            "named_call: " + " | ".join(f"{literal(name)} joint arguments_{n}" for n, name in enumerate(schemas))
        )
    return Grammar("\n".join(rules), "tools", tags=tags)


def _json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE}, ensure_ascii=False, separators=(",", ":"))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
