"""What a cause is made of."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stallwatch.watchdog.evidence import Evidence, Process
from stallwatch.watchdog.report import Action, Confidence, Fix


@dataclass(frozen=True)
class Match:
    confidence: Confidence
    summary: str
    evidence: list[str]
    culprits: Sequence[Process] = ()
    fixes: Sequence[Fix] | None = None
    """Where the evidence allows better ones than the cause's own."""


Matcher = Callable[[Evidence], Match | None]


@dataclass(frozen=True)
class Cause:
    id: str
    explanation: str
    action: Action
    fixes: Sequence[Fix]
    """Cheapest first."""
    is_symptom: bool
    """A symptom ranks below any root cause that is at least likely."""
    match: Matcher


def cause(*, action: Action, fixes: Sequence[Fix], is_symptom: bool = False) -> Callable[[Matcher], Cause]:
    """Makes a matcher a cause. Its name becomes the id, and its docstring the explanation."""

    def define(match: Matcher) -> Cause:
        return Cause(match.__name__.replace("_", "-"), inspect.getdoc(match) or "", action, fixes, is_symptom, match)

    return define


def names(processes: Sequence[Process]) -> str:
    listed = [process.name for process in processes[:4]]
    if len(processes) > len(listed):
        listed.append(f"{len(processes) - len(listed)} more")
    return " and ".join(filter(None, [", ".join(listed[:-1]), *listed[-1:]]))


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
