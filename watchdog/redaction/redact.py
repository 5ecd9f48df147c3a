"""Removes secrets from any record, wherever in it they stand."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast, get_origin

from stallwatch.probes.nccl import Setting
from stallwatch.probes.records import hints_of

Record = TypeVar("Record")
REDACTED = "[redacted]"
_MIN_SECRET_LENGTH = 8  # a shorter value, such as "1", would match all over
_MAX_KNOWN_SECRETS = 200
_MAX_ROUNDS = 4
_OUR_OWN_WORDS = ("engine", "kind", "role", "stage", "cause")  # rules depend on these being intact
_ANY_SIGN = re.compile(
    "://|key|token|secret|pass|credential|signature|bearer|authorization|hf_|sk-|gh._|aiza|akia|asia|eyj"
)

# The end of a name that holds a secret. `max_tokens` and `tokenizer` don't end this way.
_SECRET_NAME = (
    r"(?=[acpst])"  # their first letters, which makes a search several times faster
    r"(?:(?:api|access|account|auth|private|secret)[-_ ]?keys?|token|secret|passw(?:or)?d|passphrase"
    r"|credentials?|signature)"
)
_VALUE = (
    r"(?!(?:None|null|[Tt]rue|[Ff]alse)\b)"
    r"""(?:(?<!\\)"[^"\\\n]*(?:\\.[^"\\\n]*){0,100}"?|"[^"\n]*"?|'[^'\n]*'?|\[[^\]\n]*\]?|[^\s"'&,;)}]+)"""
)
_FLAG = r"--(?!-)(?:\w|-(?!-)){0,40}"  # it holds no second `--`, so no text is tried twice
_IS_SECRET_NAME = re.compile(rf"(?:{_SECRET_NAME}|_key|_pass)$", re.IGNORECASE)
_NAMES_A_SECRET = re.compile(rf"(?:{_SECRET_NAME}|bearer|authorization)\b", re.IGNORECASE)
_BETWEEN_SECRETS = re.compile(rf"""["'], ?\\?["']|{re.escape(REDACTED)}""")  # a list, or one that is partly gone
# Each pattern's first group is kept, and the rest of the match is removed.
_PATTERNS = [
    re.compile(r"(://[^\s/:@]{0,256}:)[^\s/]{1,1024}(?=@)"),
    re.compile(r"(://)[^\s/:@]{16,1024}(?=@)"),  # a token in the place of the user name
    re.compile(r"(\bBearer\s{1,8}|\bauthorization\W{1,8}(?:Basic|Token)\s{1,8})[\w.~+/=-]+", re.IGNORECASE),
    re.compile(rf"""({_SECRET_NAME}\\?["']?[ \t]{{0,8}}[=:][ \t]{{0,8}}\\?){_VALUE}""", re.IGNORECASE),
    re.compile(rf"""({_FLAG}{_SECRET_NAME}["']?,?[ \t]{{1,8}})(?!--){_VALUE}""", re.IGNORECASE),
    re.compile(r"(\b)(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[opsur]_\w{30,}|AIza[\w-]{30,}|(?:AKIA|ASIA)[A-Z0-9]{16})"),
    re.compile(r"((?<![\w-]))eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+"),  # a JSON web token
]


def redact_for(record: Record, *environments: Mapping[str, str]) -> Record:
    """A copy without secrets. One that shows anywhere, or in these environments or ours, is removed everywhere."""
    given = {
        value for each in (os.environ, *environments) for name, value in each.items() if _IS_SECRET_NAME.search(name)
    }
    seen: set[str] = set()

    def strip(found: re.Match[str]) -> str:
        secrets = _BETWEEN_SECRETS.split(found[0][len(found[1]) :])
        # A plain word after "token:" is prose, and may stand elsewhere for good reason.
        seen.update(secret for each in secrets if not (secret := each.strip("\\\"'[]")).isalpha())
        return found[1] + REDACTED

    def by_pattern(text: str) -> str:
        """Again if anything went, as the texts on both sides of the gap may make a new match."""
        for _ in range(_MAX_ROUNDS if _ANY_SIGN.search(text.lower()) else 0):
            before = text
            for pattern in _PATTERNS:
                text = pattern.sub(strip, text)
            if text == before:
                break
        return text

    record = rewrite(record, by_pattern)
    known = _longest_first(given.union(_longest_first(seen)[:_MAX_KNOWN_SECRETS]))

    def by_value(text: str) -> str:
        before = text
        for secret in known:
            text = text.replace(secret, REDACTED)
        return text if text == before else by_pattern(text)

    return rewrite(record, by_value) if known else record


def names_a_secret(text: str) -> bool:
    return _NAMES_A_SECRET.search(text) is not None


def _longest_first(secrets: set[str]) -> list[str]:
    worthy = (each for each in secrets if len(each) >= _MIN_SECRET_LENGTH and each not in REDACTED)
    return sorted(worthy, key=lambda each: (-len(each), each))


def rewrite(record: Record, change: Callable[[str], str]) -> Record:
    """A copy of any nesting of dataclasses, lists and dicts with every text changed, and secret entries blank."""
    return cast(Record, _rewrite(record, change))


def _rewrite(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_rewrite(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): _blank(key, _rewrite(item, change)) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = _free_fields(type(value))
        return dataclasses.replace(value, **{name: _rewrite(getattr(value, name), change) for name in names})
    return value


@functools.cache
def _free_fields(kind: type) -> list[str]:
    hints = hints_of(kind).items()
    return [name for name, hint in hints if name not in _OUR_OWN_WORDS and get_origin(hint) is not Literal]


def _blank(name: str, value: Any) -> Any:
    if not _IS_SECRET_NAME.search(name):
        return value
    if isinstance(value, Setting):
        return dataclasses.replace(value, value=REDACTED)
    return REDACTED if isinstance(value, str) else value
