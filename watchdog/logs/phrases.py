"""Matching by words. Case, punctuation and spacing don't matter, and time is linear in any input.

A phrase is written as it is printed, with ` ... ` where other text may stand.
"""

from __future__ import annotations

import functools
import re
import string
from collections.abc import Iterable

_KEPT = (string.ascii_letters + string.digits + "\n").encode()
TO_WORDS = bytes(bytes([byte]).lower()[0] if byte in _KEPT else ord(" ") for byte in range(256))
"""A table for `bytes.translate` that leaves lower-case words, spaces and line ends."""


def words_of(text: str) -> list[bytes]:
    return text.encode(errors="replace").translate(TO_WORDS).split()


def spaced(words: list[bytes]) -> bytes:
    return b" %s " % b" ".join(words)


def says(spaced_words: bytes, phrase: str) -> bool:
    at = 0
    for fragment in _fragments(phrase):
        at = spaced_words.find(fragment, at)
        if at < 0:
            return False
        at += len(fragment) - 1
    return True


@functools.cache
def _fragments(phrase: str) -> tuple[bytes, ...]:
    return tuple(spaced(words_of(part)) for part in phrase.split(" ... "))


def any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


def anchor_of(phrase: str) -> bytes:
    return max(words_of(phrase), key=len)


class Vocabulary:
    """Many phrases at once. A line is tried only against those whose longest word it has."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._by_anchor: dict[bytes, list[str]] = {}
        for phrase in dict.fromkeys(phrases):
            self._by_anchor.setdefault(anchor_of(phrase), []).append(phrase)
        self.anchors = frozenset(self._by_anchor)
        self.words = frozenset(word for group in self._by_anchor.values() for each in group for word in words_of(each))

    def found_in(self, words: list[bytes]) -> list[str]:
        line = spaced(words)
        present = self.anchors.intersection(words)
        return [phrase for anchor in present for phrase in self._by_anchor[anchor] if says(line, phrase)]
