"""The evidence on our engine, from every host that it runs on."""

from __future__ import annotations

import socket
from dataclasses import replace

from stallwatch.probes import children, procfs
from stallwatch.watchdog.collect.hosts.merging import joined, placed
from stallwatch.watchdog.collect.hosts.remote_hosts import RemoteHosts
from stallwatch.watchdog.collect.probes import gather_watched
from stallwatch.watchdog.model.evidence import Evidence
from stallwatch.watchdog.model.progress import Member, Progress
from stallwatch.watchdog.redaction.redact import redact_for


def engine_evidence(progress: Progress, output_tail: list[str], remote_hosts: RemoteHosts) -> Evidence:
    progress = replace(progress, members=list(map(_dead_if_reused, progress.members)))
    if not remote_hosts.clients:
        return gather_watched(progress, output_tail)
    collect = remote_hosts.start_looking(progress)
    here = gather_watched(replace(progress, members=[m for m in progress.members if m.host is None]), output_tail)
    return redact_for(replace(joined(here, [placed(here, socket.gethostname()), *collect()]), logs=here.logs))


def _dead_if_reused(member: Member) -> Member:
    """A death counts only after a moment, by which time the pid may be a stranger's."""
    pid = member.pid or 0
    is_reused = member.host is None and not children.is_ours(pid) and procfs.name_of(pid)
    return replace(member, is_dead=True, stopped_s=None) if is_reused else member
