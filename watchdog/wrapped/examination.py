"""The evidence on a wrapped job: today's probes, with what was seen on the way."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from stallwatch.watchdog.bundles.redact import redact_for
from stallwatch.watchdog.causes import vocabulary
from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.logs.reading import collective_counts
from stallwatch.watchdog.logs.story import Story
from stallwatch.watchdog.looking.gather import gather_progress, look_deeper, with_dump_file
from stallwatch.watchdog.looking.visit import with_absent_ranks, with_stages
from stallwatch.watchdog.progress import Progress
from stallwatch.watchdog.wrapped.aftermath import with_awaited_ranks, with_stage_of_crash
from stallwatch.watchdog.wrapped.preparation import with_recorder_pipe
from stallwatch.watchdog.wrapped.profiles import GENERIC, PROFILES
from stallwatch.watchdog.wrapped.scout import Look

_DEEPER_S = 2.0
_MAX_HELPERS = 16


def examine(
    progress: Progress, look: Look, last_blocked: Look, logs: dict[str, list[str]], engine: str | None, folder: Path
) -> Evidence:
    tracked = {member.pid for member in progress.members}
    busiest_first = sorted(look.processes, key=lambda each: -each.state.cpu_percent if each.state else 0)
    others = [each.member for each in busiest_first if each.member.pid not in tracked]
    helpers = [each for each in others if each.role == "helper" and Path(f"/proc/{each.pid}").exists()]
    members = [with_recorder_pipe(with_dump_file(each), folder) for each in progress.members]
    evidence = gather_progress(replace(progress, members=[*members, *helpers[:_MAX_HELPERS]]))
    sampled = {each.member.pid: each for each in look.processes}
    processes = [
        # Ctrl-C reaches the job as soon as us, and then the last sample is all there is.
        replace(each, threads=each.threads or last.threads, earlier_stacks=last.earlier_stacks)
        if (last := sampled.get(each.member.pid)) and not each.member.is_dead
        else each
        for each in evidence.processes
    ]
    story = Story(logs, vocabulary())
    evidence = replace(evidence, engine=engine, processes=processes, logs=logs, collectives=collective_counts(story))
    if progress.condition == "dead":
        evidence = with_stage_of_crash(evidence, story, PROFILES.get(engine or "", GENERIC).has_stages_throughout)
        evidence = with_awaited_ranks(evidence, story, last_blocked)
    if progress.condition == "silent":
        evidence = with_absent_ranks(evidence, look.nodes)
        has_lost_one = any(each.member.is_dead for each in evidence.processes)
        evidence = replace(evidence, condition="dead") if has_lost_one else look_deeper(evidence, _DEEPER_S)
        evidence = evidence if evidence.stage else with_stages(evidence)
    return redact_for(evidence, *(node.environment for node in look.nodes))
