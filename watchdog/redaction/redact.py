"""Removes secrets and terminal escapes from any record. A secret is found by structure, by value or by entropy."""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar, cast, get_origin
from urllib.parse import quote, unquote

from stallwatch.probes.nccl import Setting
from stallwatch.probes.records import hints_of
from stallwatch.watchdog.redaction.entropy import Span, is_made_of_words, random_strings
from stallwatch.watchdog.redaction.escapes import strip_escapes
from stallwatch.watchdog.redaction.names import holds_secret
from stallwatch.watchdog.redaction.structure import named_secrets, private_keys, unquoted

Record = TypeVar("Record")
REDACTED = "[redacted]"
_MIN_KNOWN_LENGTH = 6  # a shorter value, such as "1", would match all over
_MAX_LEARNED = 200
_MAX_ROUNDS = 6
_FIXED_FIELDS = ("engine", "kind", "role", "stage", "cause")  # rules depend on these being intact
_VARIABLE = re.compile(r"[a-z_.]*_(?:key|token|secret|password)s?")
_BETWEEN_SECRETS = re.compile(rf"""["'], ?\\?["']|{re.escape(REDACTED)}""")  # a list, or one that is partly gone


def redact_for(record: Record, *environments: Mapping[str, str]) -> Record:
    """A copy without secrets.

    One that is named anywhere in the record, in these environments, or in our own environment or command line is
    removed everywhere.
    """
    variables = {entry for each in (os.environ, *environments) for entry in each.items()}
    given = {secret for entry in (*variables, ("", shlex.join(sys.argv))) for secret in _secrets_in_variable(*entry)}
    groups: set[tuple[str, ...]] = set()

    def collect(texts: list[str]) -> list[str]:
        groups.add(tuple(texts := list(map(strip_escapes, texts))))
        return texts

    record = _rewrite(record, collect)
    learned = {secret for texts in groups for secret in _secrets_in("\n".join(texts))}
    known = _encodings([*given, *sorted(learned, key=lambda each: (-len(each), each))[:_MAX_LEARNED]])
    redact = functools.cache(lambda texts: _redact(texts, known))
    return cast(Record, _rewrite(record, lambda texts: redact(tuple(texts))))


@functools.lru_cache(maxsize=4096)
def _secrets_in_variable(name: str, value: str) -> frozenset[str]:
    """Any variable may hold one inside, as DATABASE_URL does."""
    value = strip_escapes(value)
    if not holds_secret(name, value):
        return frozenset(_secrets_in(value))
    parts = [part for part in re.split(r"[\s,:]+", value) if not is_made_of_words(part)]
    return frozenset([value, value.strip(), *parts, *_secrets_in(value)])


def _secrets_in(text: str) -> Iterator[str]:
    for start, end in named_secrets(text):
        for secret in map(unquoted, _BETWEEN_SECRETS.split(text[start:end])):
            is_word = (secret.isalpha() and is_made_of_words(secret)) or _VARIABLE.fullmatch(secret)
            if not is_word:  # which may stand elsewhere for good reason
                yield secret


def _encodings(secrets: Iterable[str]) -> set[str]:
    """As a job may print them: in a URL, in JSON, in a repr, in base64."""
    forms = set()
    for secret in secrets:
        if len(secret) >= _MIN_KNOWN_LENGTH:
            raw = secret.encode(errors="replace")
            forms |= {secret, unquote(secret), quote(raw, safe=""), json.dumps(secret)[1:-1], repr(secret)[1:-1]}
            forms.add(base64.b64encode(raw).decode().rstrip("="))
    return {form for form in forms if len(form) >= _MIN_KNOWN_LENGTH and form not in REDACTED}


def _redact(texts: tuple[str, ...], known: set[str]) -> list[str]:
    """They are searched as one, since a name and its value may be on different lines or in different arguments."""
    text = "\n".join(texts)
    for _ in range(_MAX_ROUNDS):  # the texts on both sides of a gap may make a new match
        spans = [*named_secrets(text), *private_keys(text), *random_strings(text), *_occurrences(text, known)]
        before, text = text, _without(text, spans)
        if text == before:
            break
    lines = iter(text.split("\n"))
    return ["\n".join(next(lines) for _ in range(each.count("\n") + 1)) for each in texts]


def _occurrences(text: str, secrets: set[str]) -> Iterator[Span]:
    for secret in secrets:
        start = text.find(secret)
        while start >= 0:
            end = start + len(secret)
            if len(secret) >= 8 or not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()):
                yield start, end
            start = text.find(secret, end)


def _without(text: str, spans: list[Span]) -> str:
    """Line feeds stay."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(merged.pop()[1], end)
        merged.append((start, end))
    parts, done = [], 0
    for start, end in merged:
        parts += [text[done:start], re.sub(r"[^\n]+", REDACTED, text[start:end])]
        done = end
    return "".join(parts) + text[done:]


def rewrite(record: Record, change: Callable[[str], str]) -> Record:
    """A copy of any nesting of dataclasses, lists and dicts with every text changed, and secret entries blank."""
    return cast(Record, _rewrite(record, lambda texts: list(map(change, texts))))


def _rewrite(value: Any, change: Callable[[list[str]], list[str]]) -> Any:
    """`change` gets a list of texts as a whole."""
    if isinstance(value, str):
        return change([value])[0]
    if isinstance(value, list):
        is_texts = value and all(isinstance(item, str) for item in value)
        return list(change(value)) if is_texts else [_rewrite(item, change) for item in value]
    if isinstance(value, dict):
        return {_rewrite(key, change): _blank(key, _rewrite(item, change)) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = _free_fields(type(value))
        return dataclasses.replace(value, **{name: _rewrite(getattr(value, name), change) for name in names})
    return value


@functools.cache
def _free_fields(kind: type) -> list[str]:
    hints = hints_of(kind).items()
    return [name for name, hint in hints if name not in _FIXED_FIELDS and get_origin(hint) is not Literal]


def _blank(name: object, value: Any) -> Any:
    if isinstance(value, Setting):
        return dataclasses.replace(value, value=_blank(name, value.value))
    is_variable = isinstance(name, str) and " " not in name and isinstance(value, str)
    return REDACTED if is_variable and holds_secret(str(name).removeprefix("env:"), value) else value
