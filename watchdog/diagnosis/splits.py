"""What a report says of the place where ranks split. The culprit and the line need no cause."""

from __future__ import annotations

from stallwatch.watchdog.logs.markers import GAVE_UP_WAITING
from stallwatch.watchdog.logs.parsed_log import ParsedLog
from stallwatch.watchdog.model.evidence import Evidence, Process
from stallwatch.watchdog.model.lineup import Lineup, MadeCall, Split
from stallwatch.watchdog.model.report import SplitReport, WaitStep
from stallwatch.watchdog.ranks.branches import condition_of
from stallwatch.watchdog.ranks.wording import describe_branch, describe_call, describe_group, describe_path, name_ranks
from stallwatch.watchdog.wait_graph.processes import describe_line

MAX_CULPRITS = 64
_MAX_SHOWN_WAITS = 4


def split_behind(evidence: Evidence, log: ParsedLog) -> Split | None:
    """Return the split, if it is the job's trouble. A rank that fails by itself also leaves the others' path."""
    if evidence.split is None or evidence.condition not in ("silent", "dead", "unseen"):
        return None
    error = log.error if evidence.condition == "dead" else log.failure
    if error is None:
        return None if evidence.condition == "dead" else evidence.split
    is_from_a_collective = "gloo" in error.error.text.lower() or bool(log.find(*GAVE_UP_WAITING))
    return evidence.split if error.is_consequence or is_from_a_collective else None


def odd_processes(evidence: Evidence, log: ParsedLog) -> list[Process]:
    split = split_behind(evidence, log)
    if split is None or split.is_a_tie:
        return []
    return list(map(evidence.process_of_rank, split.ranks[:MAX_CULPRITS]))


def report_on_split(split: Split) -> SplitReport:
    site, expected_site = (call.site if call else None for call in (split.call, split.expected))
    branch = next(iter(split.branches), None)
    return SplitReport(
        ranks=split.ranks,
        peers=split.peers,
        step=split.step,
        may_be_earlier=split.may_be_earlier,
        operation=split.call.operation if split.call else None,
        file=site.file if site else None,
        line=site.line if site else None,
        expected_operation=split.expected.operation if split.expected else None,
        expected_file=expected_site.file if expected_site else None,
        expected_line=expected_site.line if expected_site else None,
        branch=branch.guard.source if branch else None,
        branch_file=branch.file if branch else None,
        branch_line=branch.guard.line if branch else None,
    )


def steps_of_split(split: Split, evidence: Evidence) -> list[WaitStep]:
    """Return the lines that follow the wait chain: the call that was made or left out, and the branches to it."""
    call = split.call if split.is_extra else split.expected
    if call is None or call.site is None:
        return []
    pid, site = evidence.process_of_rank(split.ranks[0]).member.pid, call.site
    verb = "split off by calling" if split.is_extra else "left out"
    text = f"{name_ranks(split.ranks)} {verb} {call.operation} in {describe_line(site)}"
    steps = [WaitStep(0, text, pid, "MainThread", site.file, site.line)]
    for branch in split.branches:
        steps.append(WaitStep(1, describe_branch(branch), pid, file=branch.file, line=branch.guard.line))
    return steps


def facts_on_split(split: Split) -> list[str]:
    facts = []
    usual = "Its earlier" if split.is_from_own_past else "Its peers'"
    sides = (f"Rank {split.ranks[0]}'s", split.call, split.taken), (usual, split.expected, split.missed)
    for whose, call, branches in sides:
        if call:
            facts.append(f"{whose} {describe_group(call)} is {describe_path(call)}.")
        if branches:
            facts.append(f"That is {', and '.join(map(describe_branch, branches))}.")
    if split.may_be_earlier:
        facts.append("A whole step that is left out or added pairs off silently, so they may have split earlier.")
    if split.suspect_step is not None:
        facts.append(f"Rank {split.ranks[0]} came to step {split.suspect_step} out of its usual time, and to no other.")
    if split.step is not None and split.last_step is not None and split.last_step > split.step + 1:
        facts.append(f"The job went on until step {split.last_step}, so what it has computed since may be wrong.")
    return facts


def facts_on_waits(lineup: Lineup) -> list[str]:
    by_wait: dict[tuple[str, str], list[int]] = {}
    places: dict[object, MadeCall] = {}
    for waiter in lineup.waiters:
        call = waiter.call
        place = places.setdefault((call.group, call.number, waiter.awaited[0]), call)
        where = f"{describe_call(place)}, {describe_group(place)}"
        if branch := condition_of(place):
            where += f", {describe_branch(branch)}"
        by_wait.setdefault((name_ranks(waiter.awaited), where), []).append(waiter.rank)
    return [
        f"{name_ranks(ranks).capitalize()} {'waits' if len(ranks) == 1 else 'wait'} for {awaited} in {where}."
        for (awaited, where), ranks in list(by_wait.items())[:_MAX_SHOWN_WAITS]
    ]


def words_on_dumps(lineup: Lineup, found: str | None) -> tuple[str, str | None]:
    """Return the summary and the next step, for when Flight Recorder's dumps are all that was given."""
    if found and lineup.split:
        return found, None
    if found and lineup.slow:
        return found, "For its line, run the job under `stallwatch watch`."
    if found:
        return found, "Read that rank's log, or its stack: `stallwatch diagnose --pid PID` on its host."
    if len(lineup.ranks) == 1:
        return "This is one rank's dump, so there is nothing to compare.", "Give the folder with every rank's dump."
    summary = f"The dumps of {len(lineup.ranks):,} ranks agree, and none is behind."
    return summary, "If the job hung, suspect the network or a GPU, and give its log together with the dumps."
