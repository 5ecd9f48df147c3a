"""Holds a reply to its grammar, with llguidance.

Grammars are compiled and followed in the API server, on threads that drop the GIL. The ranks get only masks, and
a request whose mask isn't there sits out the step, so a slow grammar slows nobody else.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING

from stallwatch.engine.errors import RequestError
from stallwatch.engine.structured_output.grammar import Grammar, Thinking, literal
from stallwatch.engine.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

THREAD_STACK_BYTES = 512 << 20
"""The compiler recurses along `$ref`s, and an overflow would kill the process. Only what is used takes memory."""
_MAX_REASON = 300


class GrammarMatcher:
    """Follows one reply through its grammar. Use it on one thread at a time."""

    def __init__(self, matcher: LLMatcher, field: str) -> None:
        self._matcher = matcher
        self._field = field

    def copy(self) -> GrammarMatcher:
        return GrammarMatcher(self._matcher.deep_copy(), self._field)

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

    def compile(self, grammar: Grammar) -> GrammarMatcher:
        """Call this on a thread with a stack of `THREAD_STACK_BYTES`."""
        from llguidance import LLMatcher, LLParserLimits

        try:
            vocabulary = self.index_vocabulary()
        except ValueError as error:
            message = f"The model's tokenizer can't follow grammars ({error}). Leave out `{grammar.field}`."
            raise RequestError(message, grammar.field) from None
        lark = "\n".join([self._start_rules(grammar.thinking), grammar.rules, *self._tag_rules(grammar.tags)])
        matcher = LLMatcher(vocabulary, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        return GrammarMatcher(matcher, grammar.field)

    def _start_rules(self, thinking: Thinking | None) -> str:
        if thinking is None:
            return "start: answer"
        closing = self._tag(thinking.closing)
        ends_at_first_match = "" if closing.startswith("<[") else "[lazy]"
        thought = r"thought /\n{1,2}/?"
        lead = thought if thinking.opening is None else f"({self._tag(thinking.opening)} {thought})?"
        return f"start: {lead} answer\nthought{ends_at_first_match}: /(?s:.*)/ {closing}"

    def _tag_rules(self, tags: tuple[str, ...]) -> list[str]:
        """See `Grammar.tags`. A model may also write a special tag as text, which parsers read alike."""
        if not tags:
            return []
        first = self._tag(tags[0])
        others = filter(self.index_vocabulary().is_special_token, self._tokenizer.added_ids)
        others_in_prose = sorted(set(others) - {self._tokenizer.token_id(tags[0]), *self._eos_token_ids})
        stretches = f"(TEXT? <[{','.join(map(str, others_in_prose))}]>)*" if others_in_prose else ""
        return [
            *(f"tag_{number}: {self._tag(tag)} | {literal(tag)}" for number, tag in enumerate(tags)),
            f"prose: {stretches} TEXT?",
            f"prose_and_tag: {stretches} (as_text{f' | TEXT? {first}' if first.startswith('<[') else ''})",
            f"as_text[lazy]: /(?s:.*)/ {literal(tags[0])}",
            "TEXT: /(?s:.+)/",
        ]

    def _tag(self, text: str) -> str:
        """Text never matches a special token, so that has to be named by its id."""
        token_id = self._tokenizer.token_id(text)
        is_special = token_id is not None and self.index_vocabulary().is_special_token(token_id)
        return f"<[{token_id}]>" if is_special else literal(text)


def _reason(error: str) -> str:
    """The one line of llguidance's message that says what is wrong."""
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    found = re.search(r"^error: (.*)", error, re.MULTILINE) or re.search(r"(?:at \S+ )?(.*)", error)
    return found[1][:_MAX_REASON] if found else error
