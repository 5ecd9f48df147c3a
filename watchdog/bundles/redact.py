"""Removes secrets from any record, wherever in it they stand."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from stallwatch.probes.nccl import Setting

Record = TypeVar("Record")
REDACTED = "[redacted]"
_MIN_SECRET_LENGTH = 8  # a shorter value, such as "1", would match all over
_MAX_KNOWN_SECRETS = 200
_OUR_OWN_WORDS = (
    "condition",
    "engine",
    "kind",
    "role",
    "stage",
    "status",
    "cause",
    "confidence",
    "action",
)  # rules depend on these being intact
_ANY_SIGN = re.compile(
    "://|key|token|secret|pass|credential|signature|bearer|authorization|hf_|sk-|gh._|aiza|akia|asia|eyj"
)

# The end of a name that holds a secret. `max_tokens` and `tokenizer` don't end this way.
_SECRET_NAME = (
    r"(?:(?:api|access|account|auth|private|secret)[-_ ]?keys?|token|secret|passw(?:or)?d|passphrase"
    r"|credentials?|signature)"
)
_VALUE = r"""(?!(?:None|null|[Tt]rue|[Ff]alse)\b)(?:"[^"\n]*"?|'[^'\n]*'?|\[[^\]\n]*\]?|[^\s"'&,;)}]+)"""
_IS_SECRET_NAME = re.compile(rf"(?:{_SECRET_NAME}|_key|_pass)$", re.IGNORECASE)
# Each pattern's first group is kept, and the rest of the match is removed.
_PATTERNS = [
    re.compile(r"(://[^\s/:@]{0,256}:)[^\s/]{1,1024}(?=@)"),
    re.compile(r"(://)[^\s/:@]{16,1024}(?=@)"),  # a token in the place of the user name
    re.compile(r"(\bBearer\s{1,8}|\bauthorization\W{1,8}(?:Basic|Token)\s{1,8})[\w.~+/=-]+", re.IGNORECASE),
    re.compile(rf"""({_SECRET_NAME}\\?["']?[ \t]{{0,8}}[=:][ \t]{{0,8}}\\?){_VALUE}""", re.IGNORECASE),
    re.compile(rf"""(--[\w-]{{0,40}}{_SECRET_NAME}["']?,?[ \t]{{1,8}})(?!--){_VALUE}""", re.IGNORECASE),
    re.compile(r"(\b)(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[opsur]_\w{30,}|AIza[\w-]{30,}|(?:AKIA|ASIA)[A-Z0-9]{16})"),
    re.compile(r"((?<![\w-]))eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+"),  # a JSON web token
]


def redact_for(record: Record, *environments: Mapping[str, str]) -> Record:
    """A copy without secrets. One that shows anywhere, or in these environments or ours, is removed everywhere."""
    known = {
        value for each in (os.environ, *environments) for name, value in each.items() if _IS_SECRET_NAME.search(name)
    }

    def strip(found: re.Match[str]) -> str:
        secret = found[0][len(found[1]) :].strip("\\\"'[]")
        if not secret.isalpha():  # a plain word after "token:" is prose, and may stand elsewhere for good reason
            known.add(secret)
        return found[1] + REDACTED

    def by_pattern(text: str) -> str:
        if _ANY_SIGN.search(text.lower()):
            for pattern in _PATTERNS:
                text = pattern.sub(strip, text)
        return text

    record = rewrite(record, by_pattern)
    secrets = sorted((each for each in known if len(each) >= _MIN_SECRET_LENGTH and each != REDACTED[1:-1]), key=len)
    anywhere = re.compile("|".join(map(re.escape, reversed(secrets[-_MAX_KNOWN_SECRETS:]))))
    return rewrite(record, lambda text: anywhere.sub(REDACTED, text)) if secrets else record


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
        names = [field.name for field in dataclasses.fields(value) if field.name not in _OUR_OWN_WORDS]
        return dataclasses.replace(value, **{name: _rewrite(getattr(value, name), change) for name in names})
    return value


def _blank(name: str, value: Any) -> Any:
    if not _IS_SECRET_NAME.search(name):
        return value
    if isinstance(value, Setting):
        return dataclasses.replace(value, value=REDACTED)
    return REDACTED if isinstance(value, str) else value
