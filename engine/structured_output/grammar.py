"""The forms that a reply can be constrained to, as grammars in llguidance's dialect of Lark."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stallwatch.engine.errors import RequestError
from stallwatch.engine.structured_output.json_schema import enforceable

MAX_GRAMMAR_BYTES = 64 * 1024
# Free whitespace lets a model go on for ever without adding anything.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class SpecialTokens:
    """Text never matches a special token, so a grammar has to name it by its id."""

    ids: Mapping[str, int] = field(default_factory=dict)
    """Of those among the grammar's tags."""
    in_prose: Sequence[int] = ()


@dataclass(frozen=True)
class Grammar:
    start: str
    """The expansion of the start rule."""
    rules: str
    field: str
    tags: tuple[str, ...] = ()
    """Texts that may be special tokens. Each gets the rules `tag(text)` and `until(text)`."""
    marker: str = ""
    """One of the tags. It gives `prose`, any text without it, and `prose_and_marker`, any text that ends with it."""

    def __post_init__(self) -> None:
        if (size := len(self.rules.encode())) > MAX_GRAMMAR_BYTES:
            message = f"`{self.field}` makes a grammar of {size:,} bytes. Shorten it to {MAX_GRAMMAR_BYTES:,}."
            raise RequestError(message, self.field)

    def as_lark(self, special: SpecialTokens) -> str:
        """A model may also write a special tag as ordinary text, which the parsers read alike."""
        lines = [f"start: {self.start}", self.rules, "TEXT: /(?s:.+)/"]
        for text in dict.fromkeys(self.tags):
            token = f"<[{special.ids[text]}]>" if text in special.ids else ""
            lines += [
                f"{tag(text)}: {literal(text)}" + (token and f" | {token}"),
                f"{until(text)}: {until(text)}_as_text" + (token and f" | TEXT? {token}"),
                f"{until(text)}_as_text[lazy]: /(?s:.*)/ {literal(text)}",
            ]
        if self.marker:
            stretches = f"(TEXT? <[{','.join(map(str, special.in_prose))}]>)*" if special.in_prose else ""
            lines += [f"prose: {stretches} TEXT?", f"prose_and_marker: {stretches} {until(self.marker)}"]
        return "\n".join(lines)


def tag(text: str) -> str:
    """The name of the rule for one of `Grammar.tags`."""
    return f"tag_{text.encode().hex()}"


def until(text: str) -> str:
    """The name of the rule for any text up to and including one of `Grammar.tags`."""
    return f"until_{text.encode().hex()}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: Mapping[str, Any]) -> str:
    styled = {**enforceable(schema), "x-guidance": _JSON_STYLE}
    return "%json " + json.dumps(styled, ensure_ascii=False, separators=(",", ":"))


def json_grammar(schema: Mapping[str, Any], field: str) -> Grammar:
    return Grammar("answer", f"answer: {json_rule(schema)}", field)


def regex_grammar(pattern: str, field: str) -> Grammar:
    from llguidance import regex_to_lark

    return Grammar("answer", f"answer: /{regex_to_lark(pattern, use_ascii='d')}/", field)


def choice_grammar(choices: Sequence[str], field: str) -> Grammar:
    if not choices:
        raise RequestError(f"`{field}` has no choices. Give at least one.", field)
    return Grammar("answer", f"answer: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}", field)
