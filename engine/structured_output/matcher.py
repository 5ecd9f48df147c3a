"""Constrains a reply to its grammar, with llguidance.

Grammars are compiled and followed in the API server, on threads that drop the GIL. The ranks get only masks, and
a request whose mask isn't there sits out the step, so a slow grammar slows nobody else.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING

from stallwatch.engine.errors import RequestError
from stallwatch.engine.structured_output.grammar import Grammar, SpecialTokens
from stallwatch.engine.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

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
        """Call this on a thread with a stack of `trial_compile.THREAD_STACK_BYTES`."""
        from llguidance import LLMatcher, LLParserLimits

        try:
            vocabulary = self.index_vocabulary()
        except ValueError as error:
            message = f"The model's tokenizer can't follow grammars ({error}). Leave out `{grammar.field}`."
            raise RequestError(message, grammar.field) from None
        lark = grammar.as_lark(self._special_tokens(grammar))
        matcher = LLMatcher(vocabulary, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        return GrammarMatcher(matcher, grammar.field)

    def _special_tokens(self, grammar: Grammar) -> SpecialTokens:
        tokenizer = self._tokenizer
        special = set(filter(self.index_vocabulary().is_special_token, tokenizer.added_ids))
        ids = {
            text: token for text in grammar.tags if (token := tokenizer.token_id(text)) is not None and token in special
        }
        return SpecialTokens(ids, sorted(special - {ids.get(grammar.marker), *self._eos_token_ids}))


def _reason(error: str) -> str:
    """The one line of llguidance's message that says what is wrong."""
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    found = re.search(r"^error: (.*)", error, re.MULTILINE) or re.search(r"(?:at \S+ )?(.*)", error)
    return found[1][:_MAX_REASON] if found else error
