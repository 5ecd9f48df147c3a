"""The evidence on our engine, from every host that it runs on."""

from __future__ import annotations

import socket
from dataclasses import replace

from stallwatch.watchdog.bundles.redact import redact_for
from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.hosts.fleet import Fleet
from stallwatch.watchdog.hosts.merging import joined, placed
from stallwatch.watchdog.looking.gather import gather_watched
from stallwatch.watchdog.progress import Progress


def examine_served(progress: Progress, output_tail: list[str], fleet: Fleet) -> Evidence:
    if not fleet.lines:
        return gather_watched(progress, output_tail)
    collect = fleet.start_looking(progress)
    here = gather_watched(replace(progress, members=[m for m in progress.members if m.host is None]), output_tail)
    return redact_for(replace(joined(here, [placed(here, socket.gethostname()), *collect()]), logs=here.logs))
