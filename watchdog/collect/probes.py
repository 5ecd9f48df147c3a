"""Runs the probes on a live job."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from stallwatch.probes import nccl, procfs
from stallwatch.probes.cgroup import inspect_cgroup
from stallwatch.probes.deadline import ProbeGroup
from stallwatch.probes.gpus import read_gpus
from stallwatch.probes.host import inspect_host
from stallwatch.probes.hub_cache import read_hub_cache
from stallwatch.probes.isolated import isolated
from stallwatch.probes.processes import inspect_process, relevant_environment
from stallwatch.probes.sockets import Connection, tcp_sockets
from stallwatch.probes.stacks import Frame, read_native_stack, read_stacks
from stallwatch.probes.storage import read_storage
from stallwatch.watchdog.collect.logs import read_text
from stallwatch.watchdog.engines.profile import Wait
from stallwatch.watchdog.model.evidence import Evidence, Process
from stallwatch.watchdog.model.progress import Member, Progress
from stallwatch.watchdog.monitor.activity import hub_location
from stallwatch.watchdog.monitor.own_gpus import without_other_gpus
from stallwatch.watchdog.redaction.redact import redact_for
from stallwatch.watchdog.wait_graph.processes import uses_nccl, wait_of

Result = TypeVar("Result")
# With the 2 s that prove a stop, a verdict is out within 5 s; and within 3 s of a SIGTERM.
WATCH_DEADLINE_S = 2.0
_MAX_NATIVE_DUMPS = 2
_MAX_SOCKETS = 50


def gather_watched(progress: Progress, output_tail: list[str]) -> Evidence:
    failure = progress.failure
    texts = {
        "the engine's report": f"{failure.traceback}\n{failure.message}" if failure else "",
        "the server's output": "\n".join(output_tail),
    }
    logs = {source: read_text(text) for source, text in texts.items() if text}
    return redact_for(replace(gather_progress(progress), engine="stallwatch", logs=logs))


def gather_progress(progress: Progress, timeout_s: float = WATCH_DEADLINE_S) -> Evidence:
    """Not yet redacted. Once the job is gone, its host and cgroup are seen as we see them."""
    is_gone = not any(each.role != "helper" and procfs.command_of(each.pid or 0) for each in progress.members)
    return replace(
        gather(progress.members, timeout_s, vantage_pid=os.getpid() if is_gone else None),
        condition=progress.condition,
        stage=progress.stage,
        elapsed_s=round(progress.elapsed_s, 1),
        quiet_s=round(progress.quiet_s, 1),
        timeline=progress.timeline,
        failure=progress.failure,
    )


def gather(members: list[Member], timeout_s: float, vantage_pid: int | None = None) -> Evidence:
    """The facts alone; the caller says what state the job is in. The host is seen as `vantage_pid` sees it."""
    probes, for_child_s = ProbeGroup(timeout_s), timeout_s - 0.1
    living = [member for member in members if member.pid and not member.is_dead and procfs.name_of(member.pid)]
    collectors = [_start_on(member, probes, for_child_s) for member in members]
    pid = vantage_pid or next((member.pid for member in reversed(living) if member.role != "helper"), None)
    cache, repos = hub_location(living)

    def start(name: str, probe: Callable[..., Result], *arguments: object) -> Callable[[], Result | None]:
        return probes.start(name, partial(probe, pid, *arguments)) if pid else lambda: None

    def apart(probe: Callable[..., Result]) -> Callable[..., Result]:
        return partial(isolated, probe, for_child_s)

    gpus = probes.start("GPUs", partial(read_gpus, for_child_s - 0.3))  # its partial answers must be in on time
    sockets = probes.start("sockets", lambda: tcp_sockets([member.pid for member in living if member.pid]))
    host, cgroup = start("host", inspect_host), start("cgroup", inspect_cgroup)
    storage = start("file systems", apart(read_storage), cache or None)
    hub_cache = start("hub cache", apart(read_hub_cache), cache, repos) if cache else lambda: None
    by_pid = sockets() or {}
    evidence = Evidence(
        condition="unseen",
        stage=None,
        processes=[_with_sockets(each, by_pid.get(each.member.pid or 0)) for each in (c() for c in collectors)],
        host=host(),
        cgroup=cgroup(),
        storage=storage(),
        hub_cache=hub_cache(),
        gpus=gpus() or [],
        gaps=probes.gaps,
    )
    return without_other_gpus(evidence, procfs.environment_of(pid)) if members and pid else evidence


def run_intrusive_probes(evidence: Evidence, timeout_s: float) -> Evidence:
    """The probes that a job can notice. They are for when it has stopped making progress."""
    probes, for_child_s = ProbeGroup(timeout_s), timeout_s - 0.1
    natives = {
        process.member.pid: probes.start(
            f"native stack of {process.name}", partial(read_native_stack, process.member.pid or 0, for_child_s)
        )
        for process in _safe_to_pause(evidence)[:_MAX_NATIVE_DUMPS]
    }
    users = [each for each in evidence.workers if uses_nccl(each)]
    askings = [
        probes.start(f"Flight Recorder of {each.name}", partial(_ask_recorder, each, for_child_s)) for each in users
    ]
    ras = probes.start("NCCL RAS", partial(_ask_ras, users, for_child_s)) if users else lambda: None
    frames = {pid: collect() or [] for pid, collect in natives.items()}
    status = ras() or ""
    return replace(
        evidence,
        processes=[replace(each, native_frames=frames.get(each.member.pid, [])) for each in evidence.processes],
        collectives=[*evidence.collectives, *(c for ask in askings for c in ask() or []), *nccl.parse_ras(status)],
        logs=evidence.logs | ({"NCCL RAS": read_text(status)} if status else {}),
        gaps=evidence.gaps | probes.gaps,
    )


def _safe_to_pause(evidence: Evidence) -> list[Process]:
    """One process for each stack that C frames could say more about.

    A pause never ends on a thread in state D, and would upset a stop or a debugger. It also cuts a blocked
    write short, and unbuffered Python then drops the rest of the text.
    """
    chosen: dict[tuple[Frame, ...], Process] = {}
    for process in evidence.workers or evidence.processes:
        state = process.state
        if not (state and process.threads) or wait_of(process, evidence) not in (None, Wait.COLLECTIVE, Wait.DEVICE):
            continue
        is_writing = any(call.name == "write" for call in state.blocked_calls) or "write" in (state.wait_channel or "")
        if set(state.thread_states) <= set("RS") and not (state.tracer_pid or is_writing):
            chosen.setdefault(tuple(process.main_frames), process)
    return list(chosen.values())


def _ask_recorder(process: Process, timeout_s: float) -> list[nccl.CollectiveCount]:
    pid, rank = process.member.pid, process.member.rank
    environment = process.state.environment if process.state else {}
    environment = environment | {name: setting.value for name, setting in process.nccl_settings.items()}
    return nccl.read_flight_recorder(pid, rank, environment, timeout_s) if pid and rank is not None else []


def _ask_ras(users: list[Process], timeout_s: float) -> str:
    ports = [each.local_port for user in users for each in user.sockets or [] if each.state == "listening"]
    pids = [user.member.pid for user in users if user.member.pid]
    return nccl.ask_ras(pids, users[0].variable("NCCL_RAS_ADDR"), ports, timeout_s)


def _with_sockets(process: Process, sockets: list[Connection] | None) -> Process:
    """Those who connect to a rank are its peers. They are kept if they have stopped answering."""
    if sockets is None:
        return process
    listening = {each.local_port for each in sockets if each.state == "listening"}
    kept = [
        each
        for each in sockets
        if each.state == "listening" or each.local_port not in listening or (each.resends and process.member.is_worker)
    ]
    kept.sort(key=lambda each: each.state == "established" and not each.resends)
    return replace(process, sockets=kept[:_MAX_SOCKETS])


def _start_on(member: Member, probes: ProbeGroup, timeout_s: float) -> Callable[[], Process]:
    pid, name = member.pid, Process(member).name
    if member.is_dead or pid is None:
        return lambda: Process(member)
    state = probes.start(f"state of {name}", lambda: inspect_process(pid))
    # Apart from the state, since ~/.nccl.conf may be on the very mount that hangs the job.
    settings = probes.start(f"NCCL settings of {name}", lambda: _nccl_settings(pid, member.facts))
    threads = (
        probes.start(f"stacks of {name}", lambda: read_stacks(pid, timeout_s))
        if member.role != "helper"
        else lambda: None
    )
    return lambda: Process(member, state(), threads() or [], settings() or {})


def _nccl_settings(pid: int, facts: Mapping[str, str]) -> dict[str, nccl.Setting]:
    settings = nccl.effective_settings(pid, relevant_environment(pid)) | nccl.prepared_settings(pid)
    for fact, value in facts.items():
        if fact.startswith("env:"):  # set after the start, so /proc doesn't show it
            settings[fact.removeprefix("env:")] = nccl.Setting(value, "the engine's default")
    return settings
