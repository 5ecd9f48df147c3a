"""The evidence on our engine, from every host that it runs on."""

from __future__ import annotations

import socket
from dataclasses import replace

from stallwatch.probes import children, procfs
from stallwatch.watchdog.collect.hosts.merging import joined, placed
from stallwatch.watchdog.collect.hosts.remote_hosts import RemoteHosts
from stallwatch.watchdog.collect.live import collect_evidence
from stallwatch.watchdog.collect.logs import read_text
from stallwatch.watchdog.model.evidence import Evidence
from stallwatch.watchdog.model.progress import Member, Progress


def engine_evidence(progress: Progress, output_tail: list[str], remote_hosts: RemoteHosts) -> Evidence:
    progress = replace(progress, members=list(map(_dead_if_reused, progress.members)))
    failure = progress.failure
    texts = {
        "the engine's report": f"{failure.traceback}\n{failure.message}" if failure else "",
        "the server's output": "\n".join(output_tail),
    }
    logs = {source: read_text(text) for source, text in texts.items() if text}
    if not remote_hosts.clients:
        return collect_evidence(progress, engine="stallwatch", logs=logs)
    remote_parts = remote_hosts.start_collecting(progress)

    def with_remote_hosts(here: Evidence) -> Evidence:
        return replace(joined(here, [placed(here, socket.gethostname()), *remote_parts()]), logs=here.logs)

    local = replace(progress, members=[each for each in progress.members if each.host is None])
    return collect_evidence(local, engine="stallwatch", logs=logs, refine=with_remote_hosts)


def _dead_if_reused(member: Member) -> Member:
    """A death counts only after a moment, by which time the pid may be a stranger's."""
    pid = member.pid or 0
    is_reused = member.host is None and not children.is_ours(pid) and procfs.name_of(pid)
    return replace(member, is_dead=True, stopped_s=None) if is_reused else member
