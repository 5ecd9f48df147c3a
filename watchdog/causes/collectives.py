"""Causes that show as ranks waiting for each other."""

from __future__ import annotations

from stallwatch.watchdog.causes.cause import Match, cause, names, sentence
from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.report import Fix
from stallwatch.watchdog.waits import FOR_PEERS, Wait, is_busy, unexplained, wait_of, whereabouts

_RESTART = Fix("Restart the server. If it comes back, file the bundle with a bug report.")


@cause(
    action="restart",
    fixes=[Fix("Read that rank's stack: it says what the rank waits for. No NCCL setting helps."), _RESTART],
    is_symptom=True,
)
def rank_stuck_elsewhere(evidence: Evidence) -> Match | None:
    """Some ranks wait for the rest, which are somewhere else.

    The waiting ranks spin, and in the end they are the ones that log a timeout. The culprit is the rank
    that differs, and it is often asleep.
    """
    if evidence.condition != "silent":
        return None
    waits = [(rank, wait_of(rank, evidence)) for rank in evidence.ranks if rank.threads]
    waiting = [(rank, wait) for rank, wait in waits if wait in FOR_PEERS]
    outside = [rank for rank, wait in waits if wait not in FOR_PEERS]
    if not waiting:  # between collectives, ranks wait for each other's messages
        waiting = [(rank, wait) for rank, wait in waits if wait is Wait.MESSAGE]
        outside = [rank for rank, wait in waits if wait is not Wait.MESSAGE]
    if not (waiting and outside):
        return None
    waiters, how = [rank for rank, _ in waiting], waiting[0][1]
    assert how is not None
    are_waiting = f"{names(waiters)} {'waits' if len(waiters) == 1 else 'wait'} {how.value}"
    facts = [f"{are_waiting} (stack).", *(f"{rank.name} {whereabouts(rank)} (stack)." for rank in outside)]
    summary = f"{sentence(outside[0].name)} {whereabouts(outside[0])}, while {are_waiting}."
    return Match("possible" if any(map(is_busy, outside)) else "confirmed", summary, facts, outside)


@cause(
    action="reconfigure",
    fixes=[
        Fix(
            "Turn peer-to-peer off. It works at once, and collectives slow down.",
            env={"NCCL_P2P_DISABLE": "1"},
        ),
        Fix(
            "Or keep peer-to-peer on NVLink only, which is faster where there is any.",
            env={"NCCL_P2P_LEVEL": "NVL"},
        ),
        Fix(
            "For good: turn off PCIe ACS, and turn off the IOMMU or boot with iommu=pt. That needs root and a "
            "reboot, and gives up DMA isolation. Don't do it in a virtual machine."
        ),
    ],
)
def p2p_broken(evidence: Evidence) -> Match | None:
    """The driver says that two GPUs can write to each other, but ACS, an IOMMU or a driver bug drops the writes.

    Every rank then spins in its first collective and prints nothing. If one rank is elsewhere, it isn't
    this. A start with NCCL_P2P_DISABLE=1 decides it.
    """
    ranks = evidence.ranks
    if evidence.condition != "silent" or evidence.fact("backend") != "nccl" or len(ranks) < 2:
        return None
    if any(wait_of(rank, evidence) not in (Wait.COLLECTIVE, Wait.DEVICE) for rank in ranks):
        return None
    is_off = any(rank.variable("NCCL_P2P_DISABLE") == "1" or rank.variable("NCCL_P2P_LEVEL") == "LOC" for rank in ranks)
    talk_by_network = len({rank.variable("NCCL_HOSTID") for rank in ranks}) == len(ranks)
    if is_off or talk_by_network:
        return None
    facts = [
        f"All {len(ranks)} ranks wait in NCCL or for their GPUs, in stage {evidence.stage} (stacks).",
        "Peer-to-peer is not turned off (effective NCCL settings).",
        *(
            f"GPU {gpu.index} is {gpu.busy_percent}% busy and moves no memory, at {gpu.power_w} W (NVML)."
            for gpu in evidence.gpus
            if gpu.busy_percent and gpu.memory_busy_percent == 0
        ),
    ]
    if evidence.stage == "comm_init":
        return Match("likely", "Every rank entered NCCL's first collective, and it never finished.", facts)
    return Match("possible", "Every rank waits for the GPUs, though an earlier collective worked.", facts)


@cause(action="restart", fixes=[_RESTART], is_symptom=True)
def engine_step_stall(evidence: Evidence) -> Match | None:
    """The server is up and has requests, but no token comes. A plain health check would still pass.

    This is what is left to say when no rank stands out.
    """
    if evidence.condition != "silent" or evidence.stage != "serving" or rank_stuck_elsewhere.match(evidence):
        return None
    suspects = unexplained(evidence)
    facts = [f"No step has advanced for {evidence.quiet_s:.0f} s (heartbeats)."]
    facts += [f"{process.name} {whereabouts(process)} (stack)." for process in suspects]
    where = f"; {suspects[0].name} {whereabouts(suspects[0])}" if suspects else ""
    summary = f"The engine has not answered for {evidence.quiet_s:.0f} s{where}."
    return Match("possible" if any(map(is_busy, suspects)) else "likely", summary, facts, suspects)
