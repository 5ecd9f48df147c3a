"""Picks the branches in the source that explain why a rank made one call and not another."""

from __future__ import annotations

import re
from collections.abc import Iterator

from stallwatch.probes.source import is_users
from stallwatch.probes.stacks import Frame, Guard
from stallwatch.watchdog.model.lineup import Branch, MadeCall, is_plumbing
from stallwatch.watchdog.ranks.rows import parting

_MAX_BRANCHES = 3
_CONDITIONS = ("if", "else", "except", "sets")
OF_A_LOOP = ("loop", "break")
_TESTS_THE_RANK = re.compile(r"rank|main|master")


def condition_of(call: MadeCall) -> Branch | None:
    """Return the user's branch that is likeliest to have kept another rank from this call."""
    return next((branch for branch in _branches_in(call.frames) if branch.weakness == 0), None)


def has_a_condition(branches: list[Branch]) -> bool:
    return any(branch.guard.kind in _CONDITIONS and not branch.guard.is_periodic for branch in branches)


def taken_to(frames: list[Frame], expected: list[Frame]) -> list[Branch]:
    """Return the branches that lead to a call and not to the expected one."""
    return _likeliest([branch for branch in _only_in(frames, expected) if _leads_in(branch.guard)])


def _leads_in(guard: Guard) -> bool:
    """`if rank != 0: return` is another way to write `if rank == 0:`. Any other exit is a way around the call."""
    if guard.kind == "exit":
        return bool(_TESTS_THE_RANK.search(guard.source))
    return guard.kind not in ("try", "break")


def missed_before(frames: list[Frame], expected: list[Frame], previous: list[Frame]) -> list[Branch]:
    """Return the branches that can keep a rank from the expected call, but for those that it had passed already."""
    branches = list(_only_in(expected, frames))
    passed = {_place_of(branch) for branch in _branches_in(previous) if branch.guard.kind not in OF_A_LOOP}
    ahead = [branch for branch in branches if _place_of(branch) not in passed]
    is_back = bool(previous) and parting(previous, expected)[1][:1] == []
    return _likeliest(branches if is_back else ahead or branches)


def _only_in(frames: list[Frame], others: list[Frame]) -> Iterator[Branch]:
    """Yield the branches of one stack that the other doesn't pass through, innermost first."""
    own, theirs = parting(frames, others)
    shared = {_place_of(branch) for branch in _branches_in(theirs[:1])}
    return (branch for branch in _branches_in(own[::-1]) if _place_of(branch) not in shared)


def _branches_in(frames: list[Frame]) -> list[Branch]:
    callers = (frame for frame in frames if not is_plumbing(frame))
    return [Branch(guard, own.function, own.file, own.is_installed) for own in callers for guard in own.guards]


def _place_of(branch: Branch) -> tuple[str, int, str]:
    return branch.function, branch.guard.line, branch.guard.kind


def _likeliest(branches: list[Branch]) -> list[Branch]:
    """A library's many branches seldom depend on the rank, so they count only where the user has none.

    Then the outermost are those that part the two paths, and the user's code may have set what one of them tests.
    """
    users = [branch for branch in branches if is_users(branch.frame)]
    if not users:
        branches = branches[::-1]
        for branch in branches:
            if setter := branch.guard.setter:
                return [Branch(Guard("sets", setter.line, setter.source), "", setter.file), branch]
    return sorted(users or branches, key=lambda branch: branch.weakness)[:_MAX_BRANCHES]
