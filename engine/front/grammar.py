"""Structured output, on llguidance.

Grammars are compiled and followed in the front, on threads that drop the GIL. The ranks get only masks, and
a request whose mask isn't there sits out the step, so a slow grammar slows nobody else.
"""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from stallwatch.engine.errors import RequestError
from stallwatch.engine.front.intake import Intake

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
            reason = self._matcher.get_error().partition("\n")[0]
            if reason.startswith("NoExtension"):
                reason = "no text can satisfy it"
            reason = reason.partition("): ")[2] if reason.startswith("at ") else reason
            raise RequestError(
                f"`{self._field}` can't be enforced ({reason[:_MAX_REASON]}). Correct or simplify it.", self._field
            )
        return mask


class GrammarCompiler:
    """Call `compile` on a thread with a stack of `THREAD_STACK_BYTES`."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._first_use = threading.Lock()

    def compile(self, grammar: Grammar) -> Guide:
        from llguidance import LLMatcher, LLParserLimits

        self._intake.need_tokenizer(grammar.field)
        if not self._intake.eos_token_ids:
            raise RequestError(f"The model has no end token, which `{grammar.field}` needs.", grammar.field)
        try:
            with self._first_use:
                vocabulary = self._vocabulary
        except ValueError as error:
            message = f"The model's tokenizer can't follow grammars ({error}). Leave out `{grammar.field}`."
            raise RequestError(message, grammar.field) from None
        lark = f"{self._start_rules(grammar.thinking)}\n{grammar.rules}"
        return Guide(
            LLMatcher(vocabulary, lark, log_level=0, limits=LLParserLimits(verbose_errors=False)), grammar.field
        )

    @functools.cached_property
    def _vocabulary(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        tokenizer = self._intake.need_tokenizer("response_format")
        size = max(self._intake.vocab_size, tokenizer.vocab_size)
        return LLTokenizer(tokenizer.as_json(), n_vocab=size, eos_token=sorted(self._intake.eos_token_ids))

    def _start_rules(self, thinking: Thinking | None) -> str:
        if thinking is None:
            return "start: answer"
        closing = self._tag(thinking.closing)
        rule = f"thought{'[lazy]' if closing.startswith(chr(34)) else ''}: /(?s:.*)/ {closing}"
        thought = r"thought /\n{1,2}/?"
        lead = thought if thinking.opening is None else f"({self._tag(thinking.opening)} {thought})?"
        return f"start: {lead} answer\n{rule}"

    def _tag(self, text: str) -> str:
        """Text never matches a special token, so that has to be named by its id."""
        token_id = self._intake.need_tokenizer("response_format").token_id(text)
        is_special = token_id is not None and self._vocabulary.is_special_token(token_id)
        return f"<[{token_id}]>" if is_special else _literal(text)
