"""The evidence on our engine, from every host that it runs on."""

from __future__ import annotations

import socket
from dataclasses import replace

from stallwatch.probes import children, procfs
from stallwatch.watchdog.bundles.redact import redact_for
from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.hosts.fleet import Fleet
from stallwatch.watchdog.hosts.merging import joined, placed
from stallwatch.watchdog.looking.gather import gather_watched
from stallwatch.watchdog.progress import Member, Progress


def examine_served(progress: Progress, output_tail: list[str], fleet: Fleet) -> Evidence:
    progress = replace(progress, members=list(map(_dead_if_reused, progress.members)))
    if not fleet.lines:
        return gather_watched(progress, output_tail)
    collect = fleet.start_looking(progress)
    here = gather_watched(replace(progress, members=[m for m in progress.members if m.host is None]), output_tail)
    return redact_for(replace(joined(here, [placed(here, socket.gethostname()), *collect()]), logs=here.logs))


def _dead_if_reused(member: Member) -> Member:
    """A death counts only after a moment, by which time the pid may be a stranger's."""
    pid = member.pid or 0
    is_reused = member.host is None and not children.is_ours(pid) and procfs.name_of(pid)
    return replace(member, is_dead=True, stopped_s=None) if is_reused else member
