"""Which collective each rank is in, and from which line."""

from __future__ import annotations

from dataclasses import dataclass

from stallwatch.probes.source import is_users
from stallwatch.probes.stacks import Frame
from stallwatch.watchdog.engines.profile import Wait, short_name
from stallwatch.watchdog.wait_graph.processes import describe_frame
from stallwatch.watchdog.wait_graph.threads import Thread

_POINT_TO_POINT = ("send", "recv", "isend", "irecv", "send_object_list", "recv_object_list")
_SETUP = ("init_process_group", "_new_process_group_helper")
_IMPLICIT = {"_engine_run_backward": "backward", "backward": "backward"}


@dataclass(frozen=True)
class Collective:
    operation: str | None
    """None where the stack doesn't show it, as for a wait on the GPU."""
    call_site: Frame | None

    def __str__(self) -> str:
        return (self.operation or "a wait") + (f" from {describe_frame(self.call_site)}" if self.call_site else "")


def collective_of(thread: Thread) -> Collective:
    top = thread.frames[0] if thread.frames else None
    is_named = top is not None and thread.wait is Wait.COLLECTIVE and "/torch/" in top.file
    operation = _IMPLICIT.get(short_name(top), short_name(top)) if top and is_named else None
    if operation is None and thread.wait is Wait.COLLECTIVE and top is not None and is_users(top):
        operation = "a functional collective"
    return Collective(operation, next(filter(is_users, thread.frames), None))


def by_collective(ranks: list[Thread]) -> dict[Collective, list[Thread]]:
    """The smallest group comes first. It is empty unless the ranks are sure to disagree."""
    groups: dict[Collective, list[Thread]] = {}
    calls = {rank: collective_of(rank) for rank in ranks}
    operations = {call.operation: call for call in calls.values()}
    for rank, call in calls.items():  # the call sites decide only where the operations don't
        groups.setdefault(operations[call.operation] if len(operations) > 1 else call, []).append(rank)
    # A send and its receive are different calls by design, and so may be the ranks' ways to a device sync.
    if len(groups) < 2 or not operations.keys().isdisjoint(_SETUP) or operations.keys() <= {None, *_POINT_TO_POINT}:
        return {}
    return dict(sorted(groups.items(), key=lambda group: len(group[1])))


def odd_ranks(ranks: list[Thread]) -> list[Thread]:
    """Those outside the largest group. Without a majority, those that differ from the first rank."""
    groups = list(by_collective(ranks).values())
    largest = max(groups, key=len, default=[])
    return [rank for group in groups if group is not largest for rank in group]
