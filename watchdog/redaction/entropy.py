"""Finds secrets that have no name and no known prefix, by how random they look.

Shannon entropy can't tell 24 random characters from a long class name. The measure here is how little of a string is
made of words. Hexadecimal is never enough alone: commit hashes, etags, UUIDs and most request ids are written in it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

Span = tuple[int, int]
_MIN_LENGTH = 20
_MIN_SINGLE_CASE_LENGTH = 24
_MIN_RUN_LENGTH = 10
_MAX_WORD_SHARE = 0.42
_CANDIDATE = re.compile(rf"(?<![A-Za-z0-9+/_-])[A-Za-z0-9+/_-]{{{_MIN_LENGTH},}}={{0,2}}")
_SEGMENT = re.compile(rf"[^/]{{{_MIN_LENGTH},}}")
_LONG_RUN = re.compile(rf"[A-Za-z0-9]{{{_MIN_RUN_LENGTH}}}")
_IN_A_URL = re.compile(r"(?:://|\b(?:url:|GET|POST|PUT) )\S*$")
_RUN = re.compile(r"[A-Za-z0-9]+")
_WORD = re.compile(r"[A-Z][a-z]{2,}|[a-z]{3,}|[A-Z]{4,}(?![a-z])")
# The letters that commonly follow each letter. They cover 97% of the pairs in Python's source code.
_FOLLOWERS = """
a:bcdfgiklmnprstuvwxy b:aceilorsuy c:acehiklmorstuy d:adeilnorstu e:abcdefgilmnopqrstuvwxy f:aefilorstuy
g:aeghilmnorsu h:aeiortu i:abcdefglmnoprstvxz j:u k:eils l:acdeilopstuvy m:abdeimopsu n:acdefghiklnopstuv
o:abcdfgiklmnoprstuvw p:adehiloprstuy q:u r:acdefgiklmnoprstuvy s:acefhiklmnopstuwy t:acdefhilmoprstuy
u:abcdefgilmnprst v:aeio w:aehinors x:ceipt y:imnpst z:aei
"""
_COMMON_PAIRS = {entry[0] + letter for entry in _FOLLOWERS.split() for letter in entry[2:]}
_HEX = re.compile(r"(?:0x)?[0-9a-f]+|[0-9A-F]+")
# Random, and public: ids of requests, checksums, and the linker's names.
_PUBLIC_PREFIX = re.compile(r"(?:(?:chat)?cmpl|req|resp|msg|call|toolu|sha\d+)[-_]|_+Z|01[0-9A-Z]{24}$")
_PUBLIC_LABEL = re.compile(
    r"(?:(?:request|req|trace|span|correlation|host|cf|amz|run|job|upload|version)[-_ ]?id(?:-2)?|etag|sha\d*|md5"
    r"|hash|digest|checksum|integrity|fingerprint|commit|revision|symbol)(?:\W{1,6}W/)?\W{1,6}$",
    re.IGNORECASE,
)


def random_strings(text: str) -> Iterator[Span]:
    for found in _CANDIDATE.finditer(text):
        before = text[max(found.start() - 80, 0) : found.start()].rpartition("\n")[2]
        if not _LONG_RUN.search(found[0]) or is_public_id(found[0]) or _PUBLIC_LABEL.search(before[-40:]):
            continue
        if not _is_path(found[0]):
            yield from _random_part(text, *found.span())
        elif found[0].startswith("//") or _IN_A_URL.search(before):  # in a file's path it is a cache's key
            for segment in _SEGMENT.finditer(text, *found.span()):
                yield from _random_part(text, *segment.span())


def _is_path(string: str) -> bool:
    """Base64 has slashes too, but hardly ever a folder's name between them."""
    folders = [part for part in string.split("/") if re.fullmatch("[a-z_-]{4,}", part) and is_made_of_words(part)]
    return len(folders) > 1 or bool(re.match("/[a-z]{3,12}/", string))


def _random_part(text: str, start: int, end: int) -> Iterator[Span]:
    """Without the words and hashes at either end."""
    runs = list(_RUN.finditer(text, start, end))
    if any(len(run[0]) >= _MIN_RUN_LENGTH and _looks_random(run[0]) for run in runs):
        unreadable = [run for run in runs if not _is_readable(run[0])]
        start, end = unreadable[0].start(), end if unreadable[-1] is runs[-1] else unreadable[-1].end()
        string = text[start:end]
        is_single_case = string.islower() or string.isupper()
        is_long = len(string) >= (_MIN_SINGLE_CASE_LENGTH if is_single_case else _MIN_LENGTH)
        if is_long and _looks_random(string) and not (is_single_case and not re.search(r"\d", string)):
            yield start, end


def is_public_id(value: str) -> bool:
    return _PUBLIC_PREFIX.match(value) is not None


def is_made_of_words(value: str) -> bool:
    """As a variable, a tensor's name or a path is. Short numbers and abbreviations may stand between the words."""
    return all(len(run) < 8 or _word_share(run) >= 0.7 for run in _RUN.findall(value))


def _is_readable(run: str) -> bool:
    return _word_share(run) == 1 or bool(re.fullmatch("[a-z]{3,4}|[0-9a-f]{32,}", run))


def _looks_random(string: str) -> bool:
    return not _HEX.fullmatch(string) and len(set(string)) >= 8 and _word_share(string) < _MAX_WORD_SHARE


def _word_share(string: str) -> float:
    return sum(len(word) for word in _WORD.findall(string) if _is_word(word.lower())) / len(string)


def _is_word(letters: str) -> bool:
    rare_pairs = sum(letters[place : place + 2] not in _COMMON_PAIRS for place in range(len(letters) - 1))
    return rare_pairs <= (len(letters) - 1) // 4
