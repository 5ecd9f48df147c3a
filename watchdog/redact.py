"""Removes secrets from any record, wherever in it they stand."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar, cast

from stallwatch.probes.nccl import Setting

Record = TypeVar("Record")
REDACTED = "[redacted]"
_MIN_SECRET_LENGTH = 8  # a shorter value, such as "1", would match all over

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


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    """Known secrets are removed even where nothing around them gives them away."""
    found = {value for name, value in environment.items() if _IS_SECRET_NAME.search(name)}
    return sorted((value for value in found if len(value) >= _MIN_SECRET_LENGTH), key=len, reverse=True)


def redact(record: Record, known_secrets: Collection[str] = ()) -> Record:
    """A copy of a string, or of any nesting of dataclasses, lists and dicts."""
    return cast(Record, _clean(record, known_secrets))


def _clean(value: Any, known: Collection[str]) -> Any:
    if isinstance(value, str):
        for secret in known:
            value = value.replace(secret, REDACTED)
        for pattern in _PATTERNS:
            value = pattern.sub(rf"\1{REDACTED}", value)
        return value
    if isinstance(value, list):
        return [_clean(item, known) for item in value]
    if isinstance(value, dict):
        return {
            _clean(key, known): _blank(item) if _IS_SECRET_NAME.search(key) else _clean(item, known)
            for key, item in value.items()
        }
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **{name: _clean(item, known) for name, item in vars(value).items()})
    return value


def _blank(value: Any) -> Any:
    """What stands under a secret's name."""
    return dataclasses.replace(value, value=REDACTED) if isinstance(value, Setting) else REDACTED
