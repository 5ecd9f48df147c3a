"""Structured output, on llguidance.

Grammars are compiled and followed in the front, on threads that drop the GIL. The ranks get only masks, and
a request whose mask isn't there sits out the step, so a slow grammar slows nobody else.
"""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from stallwatch.engine.errors import RequestError
from stallwatch.engine.front.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_BYTES = 64 * 1024
THREAD_STACK_BYTES = 512 << 20
"""The compiler recurses along `$ref`s, and an overflow would kill the process. Only what is used takes memory."""
# Free whitespace lets a model go on for ever without adding anything.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_REASON = 300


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
    return Grammar(f"answer: CHOICE\nCHOICE: {' | '.join(map(_literal, choices))}", field)


def calls_grammar(schemas: Mapping[str, Mapping[str, Any]], only_one: bool, field: str) -> Grammar:
    """A JSON list of `{"name", "arguments"}`. Each schema is a rule of its own, so its `$ref`s keep their root."""
    heads = [_literal(f'{{"name": {_literal(name)}, "arguments": ') for name in schemas]
    rules = [
        'answer: "[" call "]"' if only_one else 'answer: "[" call (", " call)* "]"',
        "call: " + " | ".join(f'{head} arguments_{number} "}}"' for number, head in enumerate(heads)),
        *(f"arguments_{number}: {_json_rule(schema)}" for number, schema in enumerate(schemas.values())),
    ]
    return Grammar("\n".join(rules), field)


def _json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE}, ensure_ascii=False, separators=(",", ":"))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Guide:
    """Follows one reply through its grammar. Use it on one thread at a time."""

    def __init__(self, matcher: LLMatcher, field: str) -> None:
        self._matcher = matcher
        self._field = field

    def copy(self) -> Guide:
        return Guide(self._matcher.deep_copy(), self._field)

    def mask_after(self, token_id: int | None) -> bytes:
        """None stands for the start."""
        if token_id is not None:
            self._matcher.consume_token(token_id)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = _reason(self._matcher.get_error())
            raise RequestError(f"`{self._field}` can't be enforced ({reason}). Correct or simplify it.", self._field)
        return mask


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._eos_token_ids = sorted(token for token in eos_token_ids if 0 <= token < tokenizer.vocab_size)
        self._indexing = threading.Lock()
        self._index: LLTokenizer | None = None

    def index_vocabulary(self) -> LLTokenizer:
        """Done once, and the only part that holds the GIL. Raises ValueError for a tokenizer that won't do."""
        from llguidance import LLTokenizer

        if not self._eos_token_ids:
            raise ValueError("it has no end token")
        with self._indexing:
            if self._index is None:
                self._index = LLTokenizer(self._tokenizer.as_json(), eos_token=self._eos_token_ids)
            return self._index

    def compile(self, grammar: Grammar) -> Guide:
        """Call this on a thread with a stack of `THREAD_STACK_BYTES`."""
        from llguidance import LLMatcher, LLParserLimits

        try:
            vocabulary = self.index_vocabulary()
        except ValueError as error:
            message = f"The model's tokenizer can't follow grammars ({error}). Leave out `{grammar.field}`."
            raise RequestError(message, grammar.field) from None
        lark = f"{self._start_rules(grammar.thinking)}\n{grammar.rules}"
        matcher = LLMatcher(vocabulary, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        return Guide(matcher, grammar.field)

    def _start_rules(self, thinking: Thinking | None) -> str:
        if thinking is None:
            return "start: answer"
        closing = self._tag(thinking.closing)
        ends_at_first_match = "" if closing.startswith("<[") else "[lazy]"
        thought = r"thought /\n{1,2}/?"
        lead = thought if thinking.opening is None else f"({self._tag(thinking.opening)} {thought})?"
        return f"start: {lead} answer\nthought{ends_at_first_match}: /(?s:.*)/ {closing}"

    def _tag(self, text: str) -> str:
        """Text never matches a special token, so that has to be named by its id."""
        token_id = self._tokenizer.token_id(text)
        is_special = token_id is not None and self.index_vocabulary().is_special_token(token_id)
        return f"<[{token_id}]>" if is_special else _literal(text)


def _reason(error: str) -> str:
    """The one line of llguidance's message that says what is wrong."""
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    found = re.search(r"^error: (.*)", error, re.MULTILINE) or re.search(r"(?:at \S+ )?(.*)", error)
    return found[1][:_MAX_REASON] if found else error
