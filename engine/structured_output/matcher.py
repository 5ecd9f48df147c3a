"""Constrains a reply to its grammar, with llguidance.

Grammars are compiled and followed in the API server, on threads that drop the GIL. The ranks get only masks, and
a request whose mask is late sits out the step, so a slow grammar holds nobody else up.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import threading
from array import array
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from stallwatch.engine.errors import RequestError
from stallwatch.engine.structured_output.grammar import Grammar, SpecialTokens
from stallwatch.engine.structured_output.reasoning_budget import BudgetKeeper
from stallwatch.engine.structured_output.trial_compile import THREAD_STACK_BYTES
from stallwatch.engine.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Result = TypeVar("Result")
_MAX_REASON = 300
_LEXER_STATES = 49152
"""Of the large matcher, and of the small ones together. Each takes about 600 bytes."""


class _LargeMatcher:
    """One for all choices of a request, with room for many lexer states. It is rewound whenever another takes over."""

    def __init__(self, compile_it: Callable[[], LLMatcher]) -> None:
        self._compiled = functools.cache(compile_it)
        self._lock = threading.Lock()
        self._followed: Sequence[int] | None = None
        self._num_consumed = 0
        self.can_roll_back = True
        """llguidance can't in a few grammars, such as those with `stop=`."""

    def mask_after(self, token_ids: Sequence[int]) -> tuple[bytes, str]:
        """Returns the mask and any error. `token_ids` is one choice's own list. If it shrinks, call `roll_back`."""
        with self._lock:
            matcher = self._compiled()
            if token_ids is not self._followed and self._num_consumed:
                matcher.reset()
                self._num_consumed = 0
            matcher.consume_tokens(list(token_ids[self._num_consumed :]))
            self._followed, self._num_consumed = token_ids, len(token_ids)
            mask = matcher.compute_bitmask()
            return mask, self._discard_if_failed(matcher)

    def roll_back(self, token_ids: Sequence[int]) -> None:
        """Forget the tokens that were taken off the end of this list."""
        with self._lock:
            if token_ids is self._followed and self._num_consumed > len(token_ids):
                matcher = self._compiled()
                matcher.rollback(self._num_consumed - len(token_ids))
                self._num_consumed = len(token_ids)
                if self._discard_if_failed(matcher):
                    self.can_roll_back = False

    def _discard_if_failed(self, matcher: LLMatcher) -> str:
        """Return its error, which it would keep for good. A draft may be to blame, so the next mask starts anew."""
        if error := matcher.get_error():
            self._compiled.cache_clear()
            self._num_consumed = 0
        return error


class GrammarMatcher:
    """Follows one reply through its grammar. Use it on one thread at a time.

    A lexer's states take memory as a reply goes on. Each of several choices has a small matcher of its own, and moves
    to the large one if it outgrows that.
    """

    def __init__(self, small: LLMatcher | None, large: _LargeMatcher, field: str, budget: BudgetKeeper | None) -> None:
        self._small, self._large = small, large
        self._field = field
        self._budget = budget
        self._token_ids = array("i")

    @property
    def num_tokens(self) -> int:
        return len(self._token_ids)

    def fresh(self) -> GrammarMatcher:
        """Returns another at the start of the grammar, provided that this one hasn't been used."""
        small = self._small.deep_copy() if self._small else None
        return GrammarMatcher(small, self._large, self._field, copy.copy(self._budget))

    def mask_after(self, token_id: int | None) -> bytes:
        """None stands for the start."""
        self._consume([] if token_id is None else [token_id])
        if self._small:
            mask = self._small.compute_bitmask()
        if not self._small or self._small.is_error():
            self._small = None
            mask, error = self._large.mask_after(self._token_ids)
            if error:
                message = f"`{self._field}` can't be enforced ({_reason(error)}). Correct or simplify it."
                raise RequestError(message, self._field)
        return self._budget.mask_after(token_id, mask) if self._budget else mask

    def masks_after(self, token_ids: Sequence[int], draft: Sequence[int]) -> list[bytes]:
        """Follow a step's tokens. Return the next mask, and one after each draft token until one is not allowed."""
        for token_id in token_ids[:-1]:
            if self._budget:  # it must see every mask
                self.mask_after(token_id)
            else:
                self._consume([token_id])
        masks = [self.mask_after(token_ids[-1])]
        if draft and self._large.can_roll_back:
            length, budget = self.num_tokens, copy.copy(self._budget)
            with contextlib.suppress(RequestError):  # it counts only if the reply really goes there
                for token_id in draft:
                    if not _allows(masks[-1], token_id):
                        break
                    masks.append(self.mask_after(token_id))
            self._roll_back(length)
            self._budget = budget
        return masks

    def _consume(self, token_ids: list[int]) -> None:
        self._token_ids.extend(token_ids)
        if self._small:
            self._small.consume_tokens(token_ids)

    def _roll_back(self, length: int) -> None:
        if self._small and self.num_tokens > length:
            self._small.rollback(self.num_tokens - length)
        del self._token_ids[length:]
        self._large.roll_back(self._token_ids)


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

    def compile(self, grammar: Grammar, num_at_once: int = 1) -> GrammarMatcher:
        """Call this through `submit_deep`.

        `num_at_once` replies will follow the grammar side by side.
        """
        from llguidance import LLMatcher, LLParserLimits

        try:
            vocabulary = self.index_vocabulary()
        except ValueError as error:
            message = f"The model's tokenizer can't follow grammars ({error}). Leave out `{grammar.field}`."
            raise RequestError(message, grammar.field) from None
        lark = grammar.as_lark(self._special_tokens(grammar))

        def with_states(count: int) -> LLMatcher:
            limits = LLParserLimits(max_lexer_states=count, verbose_errors=False)
            return LLMatcher(vocabulary, lark, log_level=0, limits=limits)

        small = with_states(_LEXER_STATES // num_at_once) if num_at_once > 1 else None
        large = _LargeMatcher(functools.partial(with_states, _LEXER_STATES))
        budget = BudgetKeeper(grammar.budget, self._tokenizer) if grammar.budget else None
        return GrammarMatcher(small, large, grammar.field, budget)

    def _special_tokens(self, grammar: Grammar) -> SpecialTokens:
        tokenizer = self._tokenizer
        special = set(filter(self.index_vocabulary().is_special_token, tokenizer.added_ids))
        ids = {
            text: token for text in grammar.tags if (token := tokenizer.token_id(text)) is not None and token in special
        }
        return SpecialTokens(ids, sorted(special - {ids.get(grammar.marker), *self._eos_token_ids}))


def submit_deep(pool: ThreadPoolExecutor, work: Callable[[], Result]) -> Future[Result]:
    """Run it on a stack that is deep enough for llguidance. That size is a setting of the whole process."""
    usual = threading.stack_size(THREAD_STACK_BYTES)
    try:
        return pool.submit(work)
    finally:
        threading.stack_size(usual)


def _allows(mask: bytes, token_id: int) -> bool:
    byte, bit = divmod(token_id, 8)
    return byte < len(mask) and bool(mask[byte] >> bit & 1)


def _reason(error: str) -> str:
    """The one line of llguidance's message that says what is wrong."""
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    found = re.search(r"^error: (.*)", error, re.MULTILINE) or re.search(r"(?:at \S+ )?(.*)", error)
    return found[1][:_MAX_REASON] if found else error
