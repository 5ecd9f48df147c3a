"""A heartbeat as the watchdog reads it. Whatever isn't one is dropped."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from typing import Any, cast

from stallwatch.watchdog.progress import Failure

_MAX_STAGES = 16
_NONE = type(None)


@dataclass(frozen=True)
class StageCount:
    name: str
    done: float = 0
    total: float | None = None
    unit: str = ""


@dataclass(frozen=True)
class Outpost:
    """A host with ranks, and where its agent listens. Ranks are numbered host by host."""

    name: str
    address: str
    port: int
    num_ranks: int


@dataclass(frozen=True)
class Heartbeat:
    """A process's whole state. Only a rise of `work` is progress."""

    work: int = 0
    stages: list[StageCount] = field(default_factory=list)
    role: str = "process"
    rank: int | None = None
    facts: dict[str, str] = field(default_factory=dict)
    # The rest comes from the front.
    rank_pids: list[int] = field(default_factory=list)
    answers_http: bool = False
    has_requests: bool = False
    stopping: bool = False
    failure: Failure | None = None
    outposts: list[Outpost] = field(default_factory=list)
    secret: str = field(default="", repr=False)


def parse_heartbeat(message: bytes) -> Heartbeat | None:
    try:
        return heartbeat_from(json.loads(message))
    except (RecursionError, ValueError):
        return None


def heartbeat_from(raw: Any) -> Heartbeat | None:
    try:
        _only(raw, dict)
        failure = _only(raw.get("failure"), dict, _NONE)
        return Heartbeat(
            work=_only(raw["work"], int),
            stages=[_parse_stage(each) for each in _only(raw["stages"], list)[-_MAX_STAGES:]],
            role=_only(raw.get("role", "process"), str)[:40],
            rank=_only(raw.get("rank"), int, _NONE),
            facts={name: _only(value, str) for name, value in _only(raw.get("facts", {}), dict).items()},
            rank_pids=[_only(pid, int) for pid in _only(raw.get("rank_pids", []), list)],
            answers_http=bool(raw.get("answers_http")),
            has_requests=bool(raw.get("has_requests")),
            stopping=bool(raw.get("stopping")),
            failure=_parse_failure(failure) if failure else None,
            outposts=[_parse_outpost(each) for each in _only(raw.get("outposts", []), list)],
            secret=_only(raw.get("secret", ""), str),
        )
    except (LookupError, OverflowError, RecursionError, TypeError, ValueError):
        return None


def _parse_stage(raw: Any) -> StageCount:
    total = None if raw["total"] is None else _finite(raw["total"])
    return StageCount(_only(raw["name"], str)[:40], _finite(raw["done"]), total, _only(raw["unit"], str)[:20])


def _parse_outpost(raw: Any) -> Outpost:
    port, num_ranks = _only(raw["port"], int), _only(raw["num_ranks"], int)
    return Outpost(_only(raw["name"], str), _only(raw["address"], str), port, num_ranks)


def _parse_failure(raw: dict[str, Any]) -> Failure:
    return Failure(
        message=_only(raw["message"], str),
        traceback=_only(raw.get("traceback", ""), str),
        rank=_only(raw.get("rank"), int, _NONE),
        exit_code=_only(raw.get("exit_code"), int, _NONE),
        is_bad_input=bool(raw.get("is_bad_input")),
    )


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return cast(float, value)


def _only(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(value)
    return value
