"""The evidence on a wrapped job: today's probes, with what was seen on the way."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from stallwatch.watchdog.collect.attach import with_absent_ranks, with_stages
from stallwatch.watchdog.collect.crash import with_awaited_ranks, with_stage_of_crash
from stallwatch.watchdog.collect.logs import collective_counts
from stallwatch.watchdog.collect.probes import gather_progress, run_intrusive_probes
from stallwatch.watchdog.diagnosis.causes import vocabulary
from stallwatch.watchdog.engines import PROFILES
from stallwatch.watchdog.engines.profile import GENERIC
from stallwatch.watchdog.logs.parsed_log import ParsedLog
from stallwatch.watchdog.model.evidence import Evidence
from stallwatch.watchdog.model.progress import Progress
from stallwatch.watchdog.monitor.sampler import Sample
from stallwatch.watchdog.redaction.redact import redact_for

_DEEPER_S = 2.0
_MAX_HELPERS = 16


def examine(
    progress: Progress,
    sample: Sample,
    last_blocked: Sample,
    logs: dict[str, list[str]],
    engine: str | None,
) -> Evidence:
    tracked = {member.pid for member in progress.members}
    busiest_first = sorted(sample.processes, key=lambda each: -each.state.cpu_percent if each.state else 0)
    others = [each.member for each in busiest_first if each.member.pid not in tracked]
    helpers = [each for each in others if each.role == "helper" and Path(f"/proc/{each.pid}").exists()]
    evidence = gather_progress(replace(progress, members=[*progress.members, *helpers[:_MAX_HELPERS]]))
    sampled = {each.member.pid: each for each in sample.processes}
    processes = [
        # Ctrl-C reaches the job as soon as us, and then the last sample is all there is.
        replace(each, threads=each.threads or last.threads, earlier_stacks=last.earlier_stacks)
        if (last := sampled.get(each.member.pid)) and not each.member.is_dead
        else each
        for each in evidence.processes
    ]
    log = ParsedLog(logs, vocabulary())
    evidence = replace(evidence, engine=engine, processes=processes, logs=logs, collectives=collective_counts(log))
    if progress.condition == "dead":
        evidence = with_stage_of_crash(evidence, log, PROFILES.get(engine or "", GENERIC).has_stages_throughout)
        evidence = with_awaited_ranks(evidence, log, last_blocked)
    if progress.condition == "silent":
        evidence = with_absent_ranks(evidence, sample.nodes)
        has_lost_one = any(each.member.is_dead for each in evidence.processes)
        evidence = replace(evidence, condition="dead") if has_lost_one else run_intrusive_probes(evidence, _DEEPER_S)
        evidence = evidence if evidence.stage else with_stages(evidence)
    return redact_for(evidence, *(node.environment for node in sample.nodes))
