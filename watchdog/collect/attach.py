"""`diagnose --pid`: watches a running job for a few seconds, with no help from it."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from stallwatch.probes import procfs
from stallwatch.probes.counters import Counters
from stallwatch.probes.deadline import ProbeGroup, Unavailable, run_in_daemon_thread
from stallwatch.probes.nccl import debug_log_path
from stallwatch.probes.stacks import Frame, read_stacks
from stallwatch.probes.tree import Node
from stallwatch.watchdog.collect.logs import collective_counts, read_end_of
from stallwatch.watchdog.collect.probes import gather, run_intrusive_probes
from stallwatch.watchdog.diagnosis.causes import vocabulary
from stallwatch.watchdog.engines.frames import stage_in
from stallwatch.watchdog.engines.profile import Wait
from stallwatch.watchdog.logs.parsed_log import ParsedLog
from stallwatch.watchdog.model.evidence import Evidence, Process
from stallwatch.watchdog.model.progress import STAGES, Condition, Member
from stallwatch.watchdog.monitor.activity import Reader, Reading, movements
from stallwatch.watchdog.monitor.roles import engine_of, find_job, identify, is_a_watchdog, local_world_size
from stallwatch.watchdog.redaction.redact import redact_for
from stallwatch.watchdog.wait_graph.processes import (
    FOR_PEERS,
    IDLE,
    is_busy,
    relevant_frames,
    takes_requests,
    wait_of,
    works_on_a_request,
)

_GATHER_S = 3.0
_DEEPER_S = 2.0
_SMALL_PROBE_S = 0.5
_SAMPLES = 5


def attach_to_job(pid: int, window_s: float) -> Evidence:
    """Raises `Unavailable` if there is no such process."""
    nodes = find_job(pid)
    members = identify(nodes)
    read = partial(Reader().read, members, with_other_compilers=True)
    before = read()
    sampling = {
        m.pid: run_in_daemon_thread(partial(_sample, m, window_s)) for m in members if m.pid and m.role != "helper"
    }
    time.sleep(window_s)
    after = read()
    seconds = after.at - before.at
    evidence = gather([seen for member in members if (seen := _as_seen(member, before, after))], _GATHER_S)
    samples = {pid: future.result() for pid, future in sampling.items() if future.done() and not future.exception()}
    processes = [replace(each, earlier_stacks=samples.get(each.member.pid or 0, [])) for each in evidence.processes]
    evidence = replace(
        evidence, source="pid", engine=engine_of(nodes), processes=processes, elapsed_s=round(seconds, 1)
    )
    watchdogs = {node.pid for node in nodes if is_a_watchdog(node)}
    moved = [each for each in movements(evidence, before, after) if each.pid not in watchdogs]
    evidence = with_absent_ranks(replace(evidence, movements=moved), nodes)
    condition = condition_of(evidence)
    evidence = replace(evidence, condition=condition, quiet_s=0 if evidence.movements else evidence.elapsed_s)
    if condition in ("silent", "dead", "stopped"):
        evidence = _with_logs(evidence)
    if condition == "silent":
        evidence = run_intrusive_probes(evidence, _DEEPER_S)
    return redact_for(with_stages(evidence), *(node.environment for node in nodes))


def describe_host() -> Evidence:
    return redact_for(replace(gather([], _GATHER_S, vantage_pid=os.getpid()), source="host"))


def condition_of(evidence: Evidence) -> Condition:
    members = [process.member for process in evidence.processes]
    if any(member.stopped_s is not None for member in members):
        return "stopped"
    listens = any(each.state == "listening" for process in evidence.processes for each in process.sockets or [])
    is_server = listens and any(takes_requests(process, evidence) for process in evidence.processes)
    if evidence.movements:
        is_starting = any(stage_in(relevant_frames(each)) not in (None, "serving") for each in evidence.processes)
        return "ready" if is_server and not is_starting else "starting"
    if any(member.is_dead for member in members):
        return "dead"
    return "ready" if is_server and all(_is_idle(process, evidence) for process in evidence.processes) else "silent"


def with_stages(evidence: Evidence) -> Evidence:
    """Each process's stage as its stack shows it. The job's is that of the ranks that wait, or else the earliest."""
    processes = []
    for each in evidence.processes:
        shown = stage_in(each.native_frames) or stage_in(relevant_frames(each))
        processes.append(replace(each, member=replace(each.member, stage=shown)))
    waiters = [each for each in processes if each.member.stage and wait_of(each, evidence) in FOR_PEERS]
    stages = [each.member.stage for each in waiters or processes if each.member.stage]
    kinds = {movement.kind for movement in evidence.movements}
    by_movement = next((stage for stage in ("download", "compile") if stage in kinds), None)
    stage = min(stages, key=STAGES.index, default=by_movement or evidence.stage)
    return replace(evidence, processes=processes, stage="serving" if evidence.condition == "ready" else stage)


def _is_idle(process: Process, evidence: Evidence) -> bool:
    if process.state and any(call.name == "write" for call in process.state.blocked_calls):
        return False
    if process.member.role == "helper":
        return True
    wait = wait_of(process, evidence)
    if stage_in(relevant_frames(process)) not in (None, "serving") or works_on_a_request(process):
        return False
    # Some servers leave their main thread to sleep, and some were caught answering a health check.
    is_front = not process.member.is_worker and takes_requests(process, evidence)
    return wait in IDLE or (wait is None and is_front and not is_busy(process))


def _sample(member: Member, window_s: float) -> list[list[Frame]]:
    samples, began = [], time.monotonic()
    for number in range(_SAMPLES):
        time.sleep(max(began + number * window_s / _SAMPLES - time.monotonic(), 0))
        if time.monotonic() - began > window_s:
            break
        with contextlib.suppress(Unavailable):  # the last look records why
            threads = read_stacks(member.pid or 0, 1.5)
            samples += [thread.frames for thread in threads[:1]]
    return samples


def _as_seen(member: Member, before: Reading, after: Reading) -> Member | None:
    """None for a process whose end means nothing, such as a compiler's."""
    old: Counters | None = before.counters.get(member.pid or 0)
    new: Counters | None = after.counters.get(member.pid or 0)
    if new is None or new.state == "Z":
        exit_code = new.exit_code if new else None
        matters = member.is_worker or (exit_code and member.role != "helper")
        return replace(member, is_dead=True, exit_code=exit_code) if matters else None
    if old and old.is_stopped and new.is_stopped and old.cpu_s == new.cpu_s:
        return replace(member, stopped_s=after.at - before.at)
    return member


def with_absent_ranks(evidence: Evidence, nodes: list[Node]) -> Evidence:
    """An absent rank never came if the others are still at the rendezvous. If they are past it, it has died."""
    present = {process.member.rank for process in evidence.workers}
    absent = [rank for rank in range(local_world_size(nodes) or 0) if rank not in present]
    if None in present or not absent or evidence.movements:
        return evidence
    processes, waits = list(evidence.processes), {wait_of(process, evidence) for process in evidence.workers}
    corpses = [each for each in processes if each.member.is_dead and each.member.rank is None]
    if len(corpses) == len(absent) == 1:  # a zombie's environment can't be read
        named = replace(corpses[0].member, role="rank", rank=absent[0])
        processes[processes.index(corpses[0])] = Process(named)
    elif not waits.isdisjoint(FOR_PEERS):
        processes += [Process(Member(None, "rank", rank, is_dead=Wait.RENDEZVOUS not in waits)) for rank in absent]
    return replace(evidence, processes=processes)


def _with_logs(evidence: Evidence) -> Evidence:
    """What the job has written to files: its own output, and NCCL's."""
    paths: dict[str, Path] = {}
    for process in evidence.processes:
        if (pid := process.member.pid) and process.state:
            outputs = (path for fd, path in procfs.open_files(pid).items() if fd in (1, 2))
            paths |= {
                path: procfs.inside(pid, path)
                for path in outputs
                if path.startswith("/") and not path.startswith("/dev/")
            }
            if pattern := process.variable("NCCL_DEBUG_FILE"):
                path = debug_log_path(pid, pattern, evidence.host.name if evidence.host else "")
                paths[procfs.as_seen_inside(path)] = path
    probes = ProbeGroup(_SMALL_PROBE_S)
    readers = {name: probes.start(f"log {name}", partial(_read_if_regular, path)) for name, path in paths.items()}
    logs = {name: lines for name, read in readers.items() if (lines := read())}
    log = ParsedLog(logs, vocabulary())
    return replace(
        evidence,
        logs=logs,
        stage=log.stage,
        engine=evidence.engine or log.engine,
        collectives=collective_counts(log),
        gaps=evidence.gaps | probes.gaps,
    )


def _read_if_regular(path: Path) -> list[str]:
    """Reading a FIFO would take the output away from its reader."""
    return read_end_of(path) if path.is_file() else []
