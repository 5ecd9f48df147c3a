"""Which collective each rank is in, from which line, and how many it has started."""

from __future__ import annotations

from dataclasses import dataclass

from stallwatch.probes.nccl import CollectiveCount
from stallwatch.probes.source import is_users
from stallwatch.probes.stacks import Frame
from stallwatch.watchdog.engines.frame_patterns import short_name
from stallwatch.watchdog.engines.waits import Wait
from stallwatch.watchdog.wait_graph.processes import describe_frame
from stallwatch.watchdog.wait_graph.threads import Thread

_POINT_TO_POINT = ("send", "recv", "isend", "irecv", "send_object_list", "recv_object_list")
_SETUP = ("init_process_group", "_new_process_group_helper")
_IMPLICIT = {"_engine_run_backward": "backward"}


@dataclass(frozen=True)
class Collective:
    operation: str | None
    """None where the stack doesn't show it, as for a wait on the GPU."""
    call_site: Frame | None

    def __str__(self) -> str:
        name = self.operation or "a wait"
        return f"{name} from {describe_frame(self.call_site)}" if self.call_site else name


@dataclass(frozen=True)
class Lag:
    """A rank that has started fewer collectives than its peers."""

    count: CollectiveCount
    peers_started: int


def collective_of(thread: Thread) -> Collective:
    """Return the operation that a thread is in, and the user's line that led there."""
    return Collective(_operation_of(thread), next(filter(is_users, thread.frames), None))


def _operation_of(thread: Thread) -> str | None:
    if thread.wait_in_stack is not Wait.COLLECTIVE or not thread.frames:
        return None
    top = thread.frames[0]
    if "/torch/" in f"/{top.file}" or "/kernels/custom_all_reduce/" in top.file:
        return _IMPLICIT.get(short_name(top), short_name(top))
    return "a functional collective" if is_users(top) else None


def by_collective(ranks: list[Thread]) -> dict[Collective, list[Thread]]:
    """Group the ranks by their call, the smallest group first. It is empty unless they are sure to disagree."""
    calls = {rank: collective_of(rank) for rank in ranks}
    by_operation = {call.operation: call for call in calls.values()}
    if not by_operation.keys().isdisjoint(_SETUP):
        return {}
    # A send and its receive are different calls by design, and so may be the ranks' ways to a device sync.
    if by_operation.keys() <= {None, *_POINT_TO_POINT}:
        return {}
    groups: dict[Collective, list[Thread]] = {}
    for rank, call in calls.items():
        # The call sites decide only where the operations don't.
        key = by_operation[call.operation] if len(by_operation) > 1 else call
        groups.setdefault(key, []).append(rank)
    if len(groups) < 2:
        return {}
    return dict(sorted(groups.items(), key=lambda group: len(group[1])))


def odd_ranks(ranks: list[Thread]) -> list[Thread]:
    """Return those outside the largest group. Without a majority, those that differ from the first rank."""
    groups = list(by_collective(ranks).values())
    largest = max(groups, key=len, default=[])
    return [rank for group in groups if group is not largest for rank in group]


def by_group(counts: list[CollectiveCount]) -> list[list[CollectiveCount]]:
    """Return the counts that can be compared: those of one process group, from one source."""
    groups: dict[tuple[str, str], list[CollectiveCount]] = {}
    for count in counts:
        groups.setdefault((count.source, count.group), []).append(count)
    return list(groups.values())


def lags_in(counts: list[CollectiveCount]) -> list[Lag]:
    """Return the ranks that are behind, in the first group that has any."""
    for group in by_group(counts):
        most = max(count.started for count in group)
        if lags := [Lag(count, most) for count in group if count.started < most and count.rank >= 0]:
            return lags
    return []
