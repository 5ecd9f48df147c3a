"""Runs the probes on a live job."""

from __future__ import annotations

import os
from collections.abc import Callable

from stallwatch.probes.deadline import Probing
from stallwatch.probes.gpus import inspect_gpus
from stallwatch.probes.host import inspect_host
from stallwatch.probes.hub_cache import inspect_hub_cache
from stallwatch.probes.nccl import Setting, effective_settings
from stallwatch.probes.processes import ProcessState, inspect_process
from stallwatch.probes.sockets import tcp_connections
from stallwatch.probes.stacks import read_stacks
from stallwatch.watchdog.evidence import Evidence, Process
from stallwatch.watchdog.progress import Member, Progress
from stallwatch.watchdog.redact import redact, secrets_in

# With the 2 s that prove a stop, a verdict is out within 5 s; and within 3 s of a SIGTERM.
_DEADLINE_S = 2.0
_CHILD_DEADLINE_S = _DEADLINE_S - 0.1


def gather(progress: Progress, output_tail: list[str]) -> Evidence:
    """Secrets are removed here, so nothing downstream ever holds one."""
    probing = Probing(_DEADLINE_S)
    processes = [_start_on(member, probing) for member in progress.members]
    host = probing.start("host", inspect_host)
    gpus = probing.start("GPUs", lambda: inspect_gpus(_CHILD_DEADLINE_S))
    repo_folder = progress.fact("hub_repo_folder")
    hub_cache = (
        probing.start("hub cache", lambda: inspect_hub_cache(repo_folder, _CHILD_DEADLINE_S))
        if repo_folder and any(member.stage == "download" for member in progress.members)
        else lambda: None
    )
    evidence = Evidence(
        condition=progress.condition,
        stage=progress.stage,
        processes=[collect() for collect in processes],
        elapsed_s=round(progress.elapsed_s, 1),
        quiet_s=round(progress.quiet_s, 1),
        timeline=progress.timeline,
        failure=progress.failure,
        host=host(),
        gpus=gpus() or [],
        hub_cache=hub_cache(),
        output_tail=output_tail,
        gaps=probing.gaps,
    )
    return redact(evidence, secrets_in(os.environ))


def _start_on(member: Member, probing: Probing) -> Callable[[], Process]:
    if member.is_dead:
        return lambda: Process(member)
    pid, dump_file = member.pid, member.facts.get("stack_dump_file")
    state = probing.start(f"state of {member.label}", lambda: _state_and_settings(member))
    threads = probing.start(f"stacks of {member.label}", lambda: read_stacks(pid, _CHILD_DEADLINE_S, dump_file))
    # In any other stage the connections are those of clients, whose addresses don't belong in a report.
    connections = (
        probing.start(f"connections of {member.label}", lambda: tcp_connections([pid]))
        if member.stage == "download" and member.rank is None
        else lambda: None
    )

    def collect() -> Process:
        found, settings = state() or (None, {})
        return Process(member, found, threads() or [], settings, connections())

    return collect


def _state_and_settings(member: Member) -> tuple[ProcessState, dict[str, Setting]]:
    state = inspect_process(member.pid)
    settings = effective_settings(state.environment)
    for fact, value in member.facts.items():
        if fact.startswith("env:"):  # set after the start, so /proc doesn't show it
            settings[fact.removeprefix("env:")] = Setting(value, "the engine's default")
    return state, settings
