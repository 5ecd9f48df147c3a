"""Decides where the ranks split, and which of them is the odd one."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace

from stallwatch.probes.stacks import Frame
from stallwatch.watchdog.model.lineup import Split
from stallwatch.watchdog.ranks.branches import OF_A_LOOP, has_a_condition, missed_before, taken_to
from stallwatch.watchdog.ranks.departures import Departure, first_departure
from stallwatch.watchdog.ranks.drift import begins_a_step, is_routine, step_out_of_time
from stallwatch.watchdog.ranks.groups import Group, OpenCall, deadlocked
from stallwatch.watchdog.ranks.history import Entry, History
from stallwatch.watchdog.ranks.rows import Difference, Rows, parting

_Side = dict[int, Entry | None]


def find_split(histories: Mapping[int, History], groups: list[Group], calls: Mapping[int, OpenCall]) -> Split | None:
    rows = Rows(histories)
    differences = filter(None, map(rows.first_difference, groups))
    difference = min(differences, key=lambda found: found.time_us, default=None)
    impasse = _impasse(histories, calls)
    is_closed = impasse is not None or (difference is not None and difference.is_certain)
    departure = first_departure(histories, groups, calls, is_closed)
    if difference and not (departure and _comes_first(departure, difference)):
        return _between(difference, histories, _has_a_channel(difference))
    if impasse and (passed_by := _passed_by(histories, calls, departure)):
        return _between(passed_by, histories, has_roles=False)
    if departure and not (impasse and _is_decided_by(impasse, departure, histories)):
        return _from_its_past(departure, histories, calls, is_certain=is_closed)
    return _between(impasse, histories, _has_a_channel(impasse)) if impasse else None


def _comes_first(departure: Departure, difference: Difference) -> bool:
    """The rank's own clock decides, if it takes part in both."""
    own = next((side[departure.rank] for side in difference.sides if departure.rank in side), None)
    return departure.entry.time_us < (own.time_us if own else difference.time_us)


def _is_decided_by(impasse: Difference, departure: Departure, histories: Mapping[int, History]) -> bool:
    """Return whether the departure is just one side of an impasse that has a majority."""
    is_in_it = any(side.get(departure.rank) == departure.entry for side in impasse.sides)
    return is_in_it and len(set(map(len, impasse.sides))) > 1 and not _has_a_channel(impasse)


def _has_a_channel(difference: Difference) -> bool:
    return any(entry and entry.stream.kind == "channel" for side in difference.sides for entry in side.values())


def _impasse(histories: Mapping[int, History], calls: Mapping[int, OpenCall]) -> Difference | None:
    """Return the ranks that wait for each other in different groups, or for some that have finished."""

    def finished_for(rank: int) -> list[int]:
        awaited = (histories[other].record for other in calls[rank].awaited if other in histories)
        return [other.rank for other in awaited if other.will_not_come_for(histories[rank].record)]

    sides: dict[int | None, _Side] = {}
    for rank in deadlocked(calls) or filter(finished_for, calls):
        entry = calls[rank].entry
        sides.setdefault(histories[rank].site_of_call[entry.call], {})[rank] = entry
        for gone in finished_for(rank):
            sides.setdefault(None, {})[gone] = None
    if len(sides) == 1:  # they have come to the same line for different groups or peers
        sides = {rank: {rank: entry} for side in sides.values() for rank, entry in side.items()}
    return Difference(list(sides.values()), is_certain=True) if sides else None


def _passed_by(
    histories: Mapping[int, History], calls: Mapping[int, OpenCall], departure: Departure | None
) -> Difference | None:
    """Return both sides, if the departure is into a rare collective of most members, and the rest began a new step."""
    if departure is None or departure.entry.stream.kind == "channel":
        return None
    if is_routine(histories[departure.rank], departure.entry):
        return None
    stream = departure.entry.stream
    members = {rank: calls[rank].entry for rank in stream.members if rank in calls}
    place = stream.group, stream.members, departure.entry.position
    inside: _Side = {
        rank: own for rank, own in members.items() if (own.stream.group, own.stream.members, own.position) == place
    }
    rest = {rank: own for rank, own in members.items() if rank not in inside}
    have_gone_on = all(histories[rank].index_of(own) in histories[rank].step_starts for rank, own in rest.items())
    is_most = 2 * len(inside) > len(stream.members)
    return Difference([inside, {**rest}], is_certain=True) if rest and is_most and have_gone_on else None


def _between(difference: Difference, histories: Mapping[int, History], has_roles: bool) -> Split:
    """The smallest side is the odd one. Failing that, the one that left its earlier pattern, or that took a branch.

    If the ranks have roles, as a pipeline's stages do, a majority means nothing.
    """
    smallest = min(map(len, difference.sides))
    candidates = [side for side in difference.sides if has_roles or len(side) == smallest]

    def usualness(side: _Side) -> tuple[int, int]:
        rank, entry = min(side.items(), key=lambda item: item[0])
        history = histories[rank]
        opposite = max((other for other in difference.sides if other is not side), key=len)
        if entry is None:
            return (sys.maxsize if _was_right_to_return(history, opposite, histories) else 0), 0
        taken = taken_to(history.frames_of(entry), _frames_of(opposite, histories))
        return history.familiarity(history.index_of(entry)), -sum(branch.guard.kind != "loop" for branch in taken)

    scored = sorted(((usualness(side), place) for place, side in enumerate(candidates[:16])))
    odd = candidates[scored[0][1]]
    usual = max((side for side in difference.sides if side is not odd), key=len)
    history, peer = histories[min(odd)], histories[min(usual)]
    entry, expected = odd[history.rank], usual[peer.rank]
    index = history.index_of(entry) if entry else len(history.entries)
    own_usual = history.usual_at(index)
    if has_roles and own_usual and not (entry and own_usual.call == entry.call):
        split = _split(history, entry, history, own_usual)
    else:
        split = _split(history, entry, peer, expected)
    peers = sorted(rank for side in difference.sides if side is not odd for rank in side)
    is_a_tie = len(scored) > 1 and scored[0][0] == scored[1][0]
    return replace(split, ranks=sorted(odd), peers=peers, is_certain=difference.is_certain, is_a_tie=is_a_tie)


def _was_right_to_return(history: History, opposite: _Side, histories: Mapping[int, History]) -> bool:
    """Return whether a worker that returned from an RPC knows its peers' call, and didn't use to make it here."""
    entry, usual = opposite[min(opposite)], history.usual_at(len(history.entries))
    if history.record.ending or entry is None or usual is None:
        return False
    site = histories[min(opposite)].site_of_call[entry.call]
    return site in history.sites and site != history.site_of_call[usual.call]


def _frames_of(side: _Side, histories: Mapping[int, History]) -> list[Frame]:
    entry = side[min(side)]
    return histories[min(side)].frames_of(entry) if entry else []


def _from_its_past(
    departure: Departure, histories: Mapping[int, History], calls: Mapping[int, OpenCall], is_certain: bool
) -> Split:
    history = histories[departure.rank]
    split = _split(history, departure.entry, history, history.usual_at(history.index_of(departure.entry)))
    waiters = [rank for rank, call in calls.items() if departure.rank in call.awaited]
    awaited = calls[departure.rank].awaited if departure.rank in calls else []
    return replace(split, peers=sorted({*departure.peers, *waiters, *awaited}), is_certain=is_certain)


def _split(history: History, entry: Entry | None, source: History, expected: Entry | None) -> Split:
    """Describe a rank's call beside the one that was expected, which is from `source`."""
    index = history.index_of(entry) if entry else len(history.entries)
    frames = history.frames_of(entry) if entry else []
    expected_frames = source.frames_of(expected) if expected else []
    previous = history.frames_of(history.entries[index - 1]) if index else []
    split = Split(
        ranks=[history.rank],
        peers=[],
        call=history.describe(entry) if entry else None,
        expected=source.describe(expected) if expected else None,
        last_step=history.step_of(len(history.entries)),
        is_step_estimated=bool(history.steps_before) and not history.has_marked_steps,
        taken=taken_to(frames, expected_frames),
        missed=missed_before(frames, expected_frames, previous),
        is_from_own_past=source is history,
        is_in_an_rpc=not (history.record.ending or source.record.ending) and history.record.rpcs is not None,
    )
    if split.is_in_an_rpc and expected is None:  # any way around the call may be the one that its peers took
        split = replace(split, taken=missed_before([], frames, previous=[]))
    is_a_stages_call = entry is not None and entry.stream.kind == "channel" and source is not history
    if split.missed and is_routine(history, entry) and (is_a_stages_call or is_routine(source, expected)):
        split = replace(split, taken=[])  # it takes those in every step
    has_left_the_loop = not split.is_extra and any(branch.guard.kind in OF_A_LOOP for branch in split.missed[:1])
    has_left_the_loop &= begins_a_step(source, expected)  # and not an inner one, as of generation
    has_stayed_in_the_loop = split.is_extra and [branch.guard.kind for branch in split.taken[:1]] == ["loop"]
    stacks = [[] if has_left_the_loop else frames, [] if has_stayed_in_the_loop else expected_frames]
    split = replace(split, step=_step_at(history, index, list(filter(None, stacks))))
    if source is history:
        return split
    if begins_a_step(source, expected) and not is_routine(history, entry) and not has_a_condition(split.taken):
        split = replace(split, missed=missed_before(frames, expected_frames, previous=[]))
    elif not begins_a_step(history, entry) or is_routine(source, expected) or has_a_condition(split.missed):
        return split
    return replace(split, may_be_earlier=True, suspect_step=step_out_of_time(history, source, index))


def _step_at(history: History, index: int, stacks: list[list[Frame]]) -> int | None:
    """A new step has begun only if both the call and the expected one are back at the top of the loop."""
    step = history.step_of(index)
    if step is None or not index or history.has_marked_steps or not stacks:
        return step if step is None or step >= 0 else None
    before = history.step_of(index - 1) or 0
    if before < 0:  # the first round has a part before its first collective
        return 0 if any(guard.kind == "loop" for frame in stacks[0] for guard in frame.guards) else None
    previous = history.frames_of(history.entries[index - 1])
    partings = [parting(previous, stack) for stack in stacks]
    if len(partings) > 1 and not any(was or now for was, now in partings):  # one line makes them all
        return step
    return before + all(now[0].line < was[0].line for was, now in partings if was and now)
