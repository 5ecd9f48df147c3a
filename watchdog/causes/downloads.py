"""Causes between the job and the model hub."""

from __future__ import annotations

from stallwatch.probes.hub_cache import HeldLock
from stallwatch.watchdog.causes.cause import Match, cause, names, sentence
from stallwatch.watchdog.causes.processes import failed_processes
from stallwatch.watchdog.evidence import Evidence, Process
from stallwatch.watchdog.report import Fix
from stallwatch.watchdog.waits import Wait, wait_shown_by

_OWN_CACHE = Fix("Use a cache of this server's own (--download-dir). The model is downloaded once more.")
_NO_XET = Fix("Download over plain HTTP, not Xet. It is slower.", env={"HF_HUB_DISABLE_XET": "1"})
_NETWORK_FIXES = [
    Fix("Check the way to the hub (HF_ENDPOINT, proxy variables, firewall), then restart. Finished files are kept."),
    Fix("Fetch the model beforehand with `hf download`, or name a folder. A cached model needs no hub."),
]


@cause(
    action="restart",
    fixes=[
        Fix("End the lock's holder. Don't delete the lock: two writers would corrupt the file."),
        _OWN_CACHE,
    ],
)
def hub_lock_held(evidence: Evidence) -> Match | None:
    """Another process holds a lock in the hub cache and isn't downloading. The hub client waits without limit.

    The kernel frees such a lock when its holder dies, so there is a live holder: an orphan, another pod,
    or a stalled download. A holder whose download moves is progress, and raises no alarm.
    """
    waiters = _waiting(evidence, Wait.FILE_LOCK)
    if not waiters:
        return None
    own_pids = {process.member.pid for process in evidence.processes}
    locks = [
        lock for lock in (evidence.hub_cache.locks if evidence.hub_cache else []) if lock.holder_pid not in own_pids
    ]
    facts = [
        f"{names(waiters)} waits in filelock, under the hub client (stack).",
        *(f"{lock.path} is held by {_holder(lock)} (/proc/locks)." for lock in locks),
        f"No partial file of the model has grown for {evidence.quiet_s:.0f} s.",
    ]
    holders = sorted({lock.holder_pid for lock in locks if lock.holder_pid})
    if not holders:
        summary = "The download waits for a lock in the hub cache, held from another container or host."
        return Match("likely", summary, facts, waiters)
    pids = " ".join(map(str, holders))
    end_holder = Fix(f"If the holder isn't needed, `kill {pids}`; the start then goes on. Don't delete the lock.")
    summary = f"The download waits for a lock in the hub cache. Its holder, pid {pids}, is not downloading."
    return Match("confirmed", summary, facts, waiters, [end_holder, _OWN_CACHE])


def _holder(lock: HeldLock) -> str:
    return f"pid {lock.holder_pid}: {lock.holder_command[:200]}" if lock.holder_pid else "a process out of sight"


@cause(action="restart", fixes=[_NO_XET, *_NETWORK_FIXES])
def download_stalled(evidence: Evidence) -> Match | None:
    """A request to the hub is open, and no bytes arrive.

    A slow download is not this: any byte on the socket counts as progress, however long the file takes.
    """
    failure = evidence.failure
    if failure and "Timeout" in failure.message:
        gave_up = [process for process in failed_processes(evidence) if process.member.stage == "download"]
        summary, facts = (
            "The hub went silent, and its client gave up.",
            [f"The engine reported: {failure.message}"],
        )
        return Match("confirmed", summary, facts, gave_up, _NETWORK_FIXES) if gave_up else None
    waiters = _waiting(evidence, Wait.HUB)
    if not waiters:
        return None
    member, connections = waiters[0].member, waiters[0].connections
    fetched = f"{member.done:,.0f}" + (f" of {member.total:,.0f}" if member.total else "")
    facts = [
        f"{names(waiters)} waits in the hub client (stack).",
        f"{fetched} bytes have come, and none in the last {evidence.quiet_s:.0f} s (heartbeats).",
        *(f"Its connection to {each.peer} is {each.state} and silent (sock_diag)." for each in (connections or [])[:3]),
    ]
    uses_xet = any(frame.function == "xet_get" for thread in waiters[0].threads for frame in thread.frames)
    summary = sentence(
        f"no byte has come from {evidence.fact('hub_endpoint') or 'the hub'} for {evidence.quiet_s:.0f} s."
    )
    fixes = None if uses_xet else _NETWORK_FIXES
    return Match("likely" if connections is None else "confirmed", summary, facts, waiters, fixes)


def _waiting(evidence: Evidence, wait: Wait) -> list[Process]:
    """Files are downloaded side by side, so any thread counts."""
    return [
        process
        for process in evidence.processes
        if evidence.condition == "silent"
        and any(
            wait_shown_by(thread.frames) is wait and any("/huggingface_hub/" in frame.file for frame in thread.frames)
            for thread in process.threads
        )
    ]
