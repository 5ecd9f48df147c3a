"""Keeps the lines of a log that rules might read: in one pass, and in bounded memory."""

from __future__ import annotations

import itertools
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable

from stallwatch.watchdog.logs.phrases import TO_WORDS, Vocabulary
from stallwatch.watchdog.logs.truncation import shortened, split_at_prompt

_TAIL_LINES = 1000
_FIRST_OF_A_PHRASE = 8
_LAST_OF_A_PHRASE = 64
_MESSAGE_KEYS = ("log", "message", "msg", "MESSAGE", "text", "textPayload", "event")
_JSON_OPENING = re.compile(r'\{ ?"')
_JSON_ESCAPE = re.compile(rb"\\(?:[nrt]|u[0-9a-f]{4})")  # its letters would stick to the next word

_Numbered = tuple[int, bytes]


def filter_lines(blocks: Iterable[bytes], vocabulary: Vocabulary) -> list[str]:
    log_filter = LogFilter(vocabulary)
    for block in blocks:
        log_filter.add(block)
    return log_filter.lines()


class LogFilter:
    """Keeps the last lines, and the first and last few that have each phrase."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._first: dict[str, list[_Numbered]] = {}
        self._last: dict[str, deque[_Numbered]] = {}
        self._tail: deque[_Numbered] = deque(maxlen=_TAIL_LINES)
        self._count = 0

    def add(self, block: bytes) -> list[bytes]:
        """Takes whole lines, and returns those that have a phrase."""
        lines, found = list(filter(None, block.split(b"\n"))), []
        has_no_anchor = self._vocabulary.anchors.isdisjoint
        for place in _worth_reading(lines):
            words = _JSON_ESCAPE.sub(b" ", lines[place]).translate(TO_WORDS).split()
            if not has_no_anchor(words) and (phrases := self._vocabulary.found_in(words)):
                found.append(shortened(lines[place], phrases))
                self._keep((self._count + place, found[-1]), phrases)
        self._count += len(lines)
        last = lines[-_TAIL_LINES:]
        self._tail.extend(enumerate(map(shortened, last), self._count - len(last)))
        return found

    def lines(self) -> list[str]:
        groups = (self._tail, *self._first.values(), *self._last.values())
        return as_texts(line for _, line in sorted(dict(line for group in groups for line in group).items()))

    def _keep(self, line: _Numbered, phrases: list[str]) -> None:
        for phrase in phrases:
            if len(earliest := self._first.setdefault(phrase, [])) < _FIRST_OF_A_PHRASE:
                earliest.append(line)
                self._last[phrase] = deque(maxlen=_LAST_OF_A_PHRASE)
            else:
                self._last[phrase].append(line)


def as_texts(lines: Iterable[bytes]) -> list[str]:
    return [text for line in lines for text in _texts(line) if text.strip()]


def _worth_reading(lines: list[bytes]) -> list[int]:
    """Big logs are big by repetition. Of lines that differ only in their numbers, the first and last few will do."""
    places: defaultdict[bytes, list[int]] = defaultdict(list)
    for place, line in enumerate(lines):
        places[line.translate(None, b"0123456789abcdef")].append(place)
    for alike in places.values():
        if len(alike) > 2 * _LAST_OF_A_PHRASE:
            del alike[_LAST_OF_A_PHRASE:-_LAST_OF_A_PHRASE]
    return sorted(itertools.chain.from_iterable(places.values()))


def _texts(line: bytes) -> list[str]:
    message = _json_message(line.decode(errors="replace"))
    parts = map(split_at_prompt, message.encode(errors="replace").splitlines() if message else [line])
    return [before.decode(errors="replace") + "[prompt removed]" * bool(prompt) for before, prompt in parts]


def _json_message(text: str) -> str | None:
    opening = _JSON_OPENING.search(text, 0, 120)
    if opening is None:
        return None
    try:
        record = json.loads(text[opening.start() :])
    except (RecursionError, ValueError):
        return None
    fields = {**record, **record["fields"]} if isinstance(record.get("fields"), dict) else record
    message: str | None = next((fields[key] for key in _MESSAGE_KEYS if isinstance(fields.get(key), str)), None)
    if message is None:
        return None
    origin = "".join(f" ({fields[key]})" for key in ("target", "filename") if isinstance(fields.get(key), str))
    trace = "".join(f"\n{fields[key]}" for key in ("exc_info", "exception") if isinstance(fields.get(key), str))
    return text[: opening.start()] + message.rstrip("\n") + origin + trace
