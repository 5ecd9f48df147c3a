"""Causes that show as ranks waiting for each other."""

from __future__ import annotations

from stallwatch.probes.nccl import CollectiveCount
from stallwatch.watchdog.diagnosis.causes.cause import ONE_GPU, Cause, Match, likely, names, possible, sentence, try_it
from stallwatch.watchdog.diagnosis.causes.remedy import EAGER, LOCAL_DISK, NEWER_NCCL, RESTART, Remedy
from stallwatch.watchdog.engines.profile import Wait
from stallwatch.watchdog.logs.parsed_log import ParsedLog
from stallwatch.watchdog.model.evidence import Evidence, Process
from stallwatch.watchdog.model.progress import Member
from stallwatch.watchdog.wait_graph.collectives import by_collective
from stallwatch.watchdog.wait_graph.graph import graph_of
from stallwatch.watchdog.wait_graph.processes import FOR_PEERS, wait_of
from stallwatch.watchdog.wait_graph.steps import whereabouts
from stallwatch.watchdog.wait_graph.threads import State, threads_of

_TIMEOUT = "Watchdog caught collective operation timeout"
GAVE_UP_WAITING = (_TIMEOUT, "Timed out waiting ... operation to complete")


def _elsewhere(evidence: Evidence, log: ParsedLog) -> Match | None:
    """Some ranks wait for their peers and the others don't, or one rank has started fewer collectives."""
    if not evidence.may_be_stuck:
        return None
    graph = graph_of(evidence)
    if not graph.ranks:
        return _behind(evidence)
    # Between collectives, ranks wait for each other's messages.
    waiting = [each for each in graph.ranks if each.state is State.COLLECTIVE] or [
        each for each in graph.ranks if each.wait is Wait.MESSAGE
    ]
    absent = [each for each in graph.ranks if each not in waiting]
    if not (waiting and absent and waiting[0].wait):
        return None
    waiters = names([each.process for each in waiting])
    are_waiting = f"{waiters} {'waits' if len(waiting) == 1 else 'wait'} {waiting[0].wait.value}"
    facts = [f"{are_waiting} (stack).", *(lagging.evidence if (lagging := _behind(evidence)) else ())]
    summary = f"{sentence(absent[0].process.name)} {whereabouts(absent[0])}, while {are_waiting}."
    is_unsure = (graph.doubt and evidence.source != "log") or any(each.state is State.BUSY for each in absent)
    return Match("possible" if is_unsure else "confirmed", facts, summary, [each.process for each in absent])


def _by_group(evidence: Evidence) -> list[list[CollectiveCount]]:
    groups: dict[tuple[str, str], list[CollectiveCount]] = {}
    for count in evidence.collectives:
        groups.setdefault((count.source, count.group), []).append(count)
    return list(groups.values())


def _behind(evidence: Evidence) -> Match | None:
    for counts in _by_group(evidence):
        most = max(count.started for count in counts)
        if laggards := [count for count in counts if count.started < most and count.rank >= 0]:
            known = {rank.member.rank: rank for rank in evidence.workers}
            culprits = [known.get(each.rank) or Process(Member(None, "rank", each.rank)) for each in laggards]
            facts = [
                f"Rank {each.rank} is {most - each.started} behind: it has started {each.started} collectives, "
                f"and its peers {most} ({each.source})."
                for each in laggards[:4]
            ]
            return Match(
                "likely",
                facts,
                f"{sentence(names(culprits))} never entered the collective that the others wait in.",
                culprits,
            )
    return None


rank_stuck_elsewhere = Cause(
    "rank-stuck-elsewhere",
    "Some ranks wait in a collective for the rest, which are somewhere else.",
    [Remedy("Read that rank's stack: it says what the rank waits for. No NCCL setting helps."), RESTART],
    ["collective-mismatch", "slow-rank-timeout", "process-stopped"],
    note="The ranks that spin and log a timeout are the victims. The culprit is the one that differs, "
    "and it is often asleep.",
    verdict="stalled",
    action="restart",
    log_patterns=[possible(_TIMEOUT)],
    inspect=_elsewhere,
    is_symptom=True,
    blames_speaker=False,
)


def _mismatch(evidence: Evidence, log: ParsedLog) -> Match | None:
    """Every rank waits for its peers, in different collectives or after earlier ones worked."""
    ranks = graph_of(evidence).ranks if evidence.may_be_stuck else []
    if len(ranks) < 2 or any(rank.wait not in (Wait.COLLECTIVE, Wait.DEVICE) for rank in ranks):
        return None
    if groups := by_collective(ranks):
        facts = [f"{names([each.process for each in own])}: {call} (stack)." for call, own in groups.items()]
        operations = list(dict.fromkeys(call.operation or "a wait for the GPU" for call in groups))
        summary = f"The ranks are in different collectives: {' and '.join(operations)}."
        if len(operations) == 1:
            summary = f"The ranks have reached {operations[0]} from different lines."
        is_certain = len(operations) > 1 and all(call.operation for call in groups)
        facts += lagging.evidence if (lagging := _behind(evidence)) else []
        return Match("confirmed" if is_certain else "likely", facts, summary, graph_of(evidence).culprit_processes)
    for counts in _by_group(evidence):
        if len({count.last_operation for count in counts}) > 1 and len({count.started for count in counts}) == 1:
            return Match(
                "confirmed",
                [f"Rank {c.rank}'s collective {c.started} is {c.last_operation} ({c.source})." for c in counts[:4]],
            )
    facts = [f"All {len(ranks)} ranks wait for their peers or GPUs (stacks)."]
    if worked := [count for count in evidence.collectives if (count.completed or 0) > 0 or count.source == "NCCL RAS"]:
        facts.append(
            f"Earlier collectives worked: rank {worked[0].rank} has started {worked[0].started} ({worked[0].source})."
        )
        return Match("likely", facts)
    return Match("possible", facts) if evidence.stage != "comm_init" else None


collective_mismatch = Cause(
    "collective-mismatch",
    "The ranks disagree on the next collective, usually because one has skipped a step.",
    [
        RESTART,
        Remedy(
            "Make every rank call the same collectives in the same order: upgrade the engine, or turn off the feature."
        ),
    ],
    ["rank-stuck-elsewhere", "nccl-graph-deadlock", "gpu-hardware-fault"],
    note="It is typical of data-parallel attention with an empty batch. No NCCL variable or longer timeout helps.",
    verdict="stalled",
    action="restart",
    log_patterns=[
        likely("Detected mismatch between collectives on ranks", "Mismatch between collectives"),
        possible("DeepEP ... timeout", "ranks have different ... operation counts"),
        possible(_TIMEOUT, unless=["SeqNum=1, OpType"]),
    ],
    inspect=_mismatch,
    next_step="Compare all ranks' stacks while it hangs: `stallwatch diagnose --pid PID`.",
    blames_speaker=False,
)


def _graph_deadlock(evidence: Evidence, log: ParsedLog) -> Match | None:
    """Ranks wait in NCCL while graphs are captured, or in its launch code for captured work."""
    ranks = [rank for rank in evidence.workers if wait_of(rank, evidence) in FOR_PEERS] if evidence.may_be_stuck else []
    launching = [
        rank for rank in ranks if any("ncclLaunchKernelBefore" in frame.function for frame in rank.native_frames)
    ]
    if launching or (len(ranks) == len(evidence.workers) > 1 and evidence.stage == "graph_capture"):
        return Match("likely", [f"{names(launching or ranks)} waits in NCCL with CUDA graphs in use (stack)."])
    return None


nccl_graph_deadlock = Cause(
    "nccl-graph-deadlock",
    "This NCCL version deadlocks when collectives run inside CUDA graphs.",
    [EAGER, NEWER_NCCL],
    ["collective-mismatch", "jit-compile-slow", "nccl-wrong-build"],
    note="If it still hangs without graphs, it is something else. NCCL 2.22.3 fixed one such bug, and 2.30.4 another.",
    stage="graph_capture",
    verdict="stalled",
    log_patterns=[possible("ncclLaunchKernelBefore_NoUncapturedCuda", "RPC call to sample_tokens timed out")],
    inspect=_graph_deadlock,
    suspect_in=["graph_capture"],
    cleared_by=ONE_GPU,
    next_step=try_it("collectives with and without graphs"),
    blames_speaker=False,
)


def slower_than_its_peers(evidence: Evidence, log: ParsedLog) -> Match | None:
    """A rank has died of a timeout in a collective, while another was last seen at work outside it."""
    moving = {each.pid for each in evidence.movements}
    slow = [
        e for e in evidence.workers if e.member.pid in moving and e.threads and wait_of(e, evidence) not in FOR_PEERS
    ]
    if evidence.condition != "dead" or not (slow and (timeouts := log.find(*GAVE_UP_WAITING))):
        return None
    where = whereabouts(threads_of(slow[0], evidence)[0])
    facts = [f"The log says {timeouts[0].quote}.", f"Just before, {slow[0].name} {where}, and made progress."]
    return Match("confirmed", facts, f"{sentence(names(slow))} was still at work when its peers gave up waiting.", slow)


slow_rank_timeout = Cause(
    "slow-rank-timeout",
    "Nothing is broken: one rank loaded or compiled for longer than the others would wait.",
    [Remedy("Raise the timeout. For this cause alone, that is right."), LOCAL_DISK],
    ["slow-weight-load", "rank-stuck-elsewhere", "host-oom-kill"],
    note="It is common with huge models on network storage.",
    stage="weight_load",
    log_patterns=[
        likely("could finish the model loading, but there are other ranks"),
        possible(
            _TIMEOUT,
            given=["Load weight end", "Loading ... checkpoint shards"],
            without=["Application startup complete", "generation throughput", "gen throughput"],
        ),
    ],
    inspect=slower_than_its_peers,
    reads=GAVE_UP_WAITING,
    next_step="Read the other ranks' logs, to see whether their loading still moved.",
    is_symptom=True,
    blames_speaker=False,
)
