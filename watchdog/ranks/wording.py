"""Puts a split, a lag and a slow rank into words."""

from __future__ import annotations

from collections.abc import Sequence

from stallwatch.probes.source import is_users
from stallwatch.probes.stacks import Frame
from stallwatch.watchdog.model.lineup import Branch, MadeCall, SlowRank, Split, is_plumbing
from stallwatch.watchdog.ranks.rows import parting

_MAX_SHOWN_RANKS = 8
_MAX_SHOWN_CALLERS = 4
_HOW_IT_LEADS = {
    "if": "under",
    "else": "in the else of",
    "except": "under",
    "loop": "inside",
    "break": "until",
    "exit": "past",
    "sets": "after",
    "try": "in the try of",
}


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:_MAX_SHOWN_RANKS]))
    if len(ranks) > _MAX_SHOWN_RANKS:
        shown += f" and {len(ranks) - _MAX_SHOWN_RANKS:,} more"
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"


def place_of(frame: Frame) -> str:
    """Return its file and line. A library's file keeps its folder."""
    return "/".join(frame.file.split("/")[-1 if is_users(frame) else -2 :]) + f":{frame.line}"


def describe_call(call: MadeCall, with_shapes: bool = False) -> str:
    name = {"step": "a step", "replay": "a CUDA graph"}.get(call.operation, call.operation)
    if call.shapes and (with_shapes or call.site is None):
        name += f" on {call.shapes}"
    return f"{name} at {place_of(call.site)}" if call.site else name


def describe_group(call: MadeCall) -> str:
    if call.operation.lstrip("i").startswith(("send", "recv", "batch_isend")) and len(call.members) == 2:
        return f"message {call.number} from rank {call.members[0]} to rank {call.members[1]}"
    is_small = 0 < len(call.members) <= _MAX_SHOWN_RANKS
    return f"call {call.number} of group {call.group}" + (f" ({name_ranks(call.members)})" if is_small else "")


def describe_branch(branch: Branch) -> str:
    return f"{_HOW_IT_LEADS[branch.guard.kind]} `{branch.guard.source}` ({place_of(branch.frame)})"


def describe_split(split: Split) -> str:
    """Return a sentence such as "Rank 2 split from ranks 0, 1 at step 3: it called ..., under ..."."""
    # Any call may be in a loop and under conditions, so only one side's are told, unless it is a tie.
    taken = split.taken if split.is_extra or split.is_a_tie else []
    missed = split.missed if not split.is_extra or split.is_a_tie else []
    ended = "returned from the engine's RPC" if split.is_in_an_rpc else "ended"
    did = _what_it_did(split.call, split.expected, taken) if split.call else ended
    usual = _what_it_did(split.expected, split.call, missed) if split.expected else ended
    ranks, peers, when = name_ranks(split.ranks), name_ranks(split.peers), _when(split)
    if split.is_a_tie:
        return f"The ranks split{when}: {ranks} {did}, and {peers} {usual}."
    subject = "it" if len(split.ranks) == 1 else "they"
    others = f"In earlier steps {subject}" if split.is_from_own_past else peers.capitalize()
    return f"{ranks.capitalize()} split from {peers}{when}: {subject} {did}. {others} {usual}."


def _when(split: Split) -> str:
    if split.step is None:
        return ""
    step = f"{'about ' * split.is_step_estimated}step {split.step}"
    if split.suspect_step is not None:
        return f" by {step}, probably at step {split.suspect_step}"
    return f" by {step}" if split.may_be_earlier else f" at {step}"


def _what_it_did(call: MadeCall, other: MadeCall | None, branches: list[Branch]) -> str:
    """Describe a call in as much detail as it takes to tell it from the other."""
    text = describe_call(call)
    if other and text == describe_call(other):
        callers, _ = parting(call.frames, other.frames)
        if call.shapes != other.shapes:
            text = describe_call(call, with_shapes=True)
        elif callers:
            text += f" from {place_of(callers[0])}"
        else:
            text += f", as {describe_group(call)}"
    return f"called {text}, {describe_branch(branches[0])}" if branches else f"called {text}"


def describe_path(call: MadeCall) -> str:
    """Describe a call with its shapes, and the user's lines that led to it."""
    callers = [frame for frame in call.frames if is_users(frame) and not is_plumbing(frame)][1:_MAX_SHOWN_CALLERS]
    return ", from ".join([describe_call(call, with_shapes=True), *map(place_of, callers)])


def describe_slow_rank(slow: SlowRank) -> str:
    text = f"Rank {slow.rank} is slow, and waiting for it takes {slow.cost:.0%} of each step."
    if slow.reasons:
        text += f" {slow.reasons[0]}"
    if slow.line:
        source = f": `{slow.line.source}`" if slow.line.source else ""
        return f"{text} It spends the extra time in {slow.line.function} ({place_of(slow.line)}){source}."
    return f"{text} It loses the time before {describe_call(slow.late_for)}."
