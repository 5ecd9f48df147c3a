"""Keeps the lines of a log that rules might read: in one pass, and in bounded memory."""

from __future__ import annotations

import itertools
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from stallwatch.watchdog.logs.phrases import TO_WORDS, Vocabulary, anchor_of

_TAIL_LINES = 1000
_FIRST_OF_A_PHRASE = 8
_LAST_OF_A_PHRASE = 64
_MAX_LINE_BYTES = 3000
_MESSAGE_KEYS = ("log", "message", "msg", "MESSAGE", "text", "textPayload", "event")
# From here on a line holds a user's words. They are private, and an error quoted in them is no error of ours.
_PROMPT = re.compile(
    r"""\b(?:[Pp]rompt|prompt_token_ids|Generated text|[Oo]utput|inputs?|Input|messages|content)"""
    r"""\\?["']?[:=] ?\\?["'\[]"""
    r"|\b(?:GenerateReqInput|ChatCompletionRequest|CompletionRequest)\("
)

_Numbered = tuple[int, bytes]


def sift(blocks: Iterable[bytes], vocabulary: Vocabulary) -> list[str]:
    sieve = Sieve(vocabulary)
    for block in blocks:
        sieve.add(block)
    return sieve.lines()


class Sieve:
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
            # Within JSON a line end is spelt \n, and its letter would stick to the next word.
            words = lines[place].replace(b"\\n", b"  ").translate(TO_WORDS).split()
            if not has_no_anchor(words) and (phrases := self._vocabulary.found_in(words)):
                found.append(_shortened(lines[place], phrases))
                self._keep((self._count + place, found[-1]), phrases)
        self._count += len(lines)
        last = lines[-_TAIL_LINES:]
        self._tail.extend(enumerate(map(_shortened, last), self._count - len(last)))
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


def _shortened(line: bytes, phrases: Sequence[str] = ()) -> bytes:
    """A long line's beginning and end, and the parts with the phrases. Cuts fall between words."""
    if len(line) <= _MAX_LINE_BYTES:
        return line
    third = _MAX_LINE_BYTES // 3
    opening = line[:third].rpartition(b" ")[0]
    if prompt := _PROMPT.search(line[: 4 * _MAX_LINE_BYTES].decode(errors="replace")):
        return opening + b" ... " + prompt[0].encode()
    in_words = line.translate(TO_WORDS)
    places = sorted({in_words.find(anchor_of(phrase), third // 2) for phrase in phrases} - {-1})
    parts = [line[at - third // 2 : at + third // 2] for at in places[:4]]
    # The first words go, in case they are a secret that has been cut off from its name.
    return b" ... ".join([opening, *(b"".join(part.split(b" ", 2)[2:]) for part in (*parts, line[-third:]))])


def _texts(line: bytes) -> list[str]:
    text = line.decode(errors="replace")
    return [_without_prompt(each) for each in (_json_message(text) or text).replace("\r", "\n").split("\n")]


def _json_message(text: str) -> str | None:
    prefix, brace, body = text.partition('{"')
    try:
        record = json.loads(brace + body) if brace and len(prefix) < 120 else None
    except (RecursionError, ValueError):
        return None
    if not isinstance(record, dict):
        return None
    fields = {**record, **record["fields"]} if isinstance(record.get("fields"), dict) else record
    message: str | None = next((fields[key] for key in _MESSAGE_KEYS if isinstance(fields.get(key), str)), None)
    if message is None:
        return None
    origin = "".join(f" ({fields[key]})" for key in ("target", "filename") if isinstance(fields.get(key), str))
    trace = "".join(f"\n{fields[key]}" for key in ("exc_info", "exception") if isinstance(fields.get(key), str))
    return (prefix + message.rstrip("\n") + origin + trace).encode(errors="replace").decode()


def _without_prompt(text: str) -> str:
    found = _PROMPT.search(text)
    return f"{text[: found.start()]}[prompt removed]" if found else text
