"""Causes in the life of a process: stopped, dead, or badly forked."""

from __future__ import annotations

import signal

from stallwatch.watchdog.causes.cause import Match, cause, names, sentence
from stallwatch.watchdog.evidence import Evidence, Process
from stallwatch.watchdog.report import Fix
from stallwatch.watchdog.waits import is_busy, unexplained, whereabouts

_RESTART = Fix("Restart the server. Open requests are lost.")
_SPAWN = Fix("Start the ranks as fresh interpreters. It costs only their imports.", args=["--start-method", "spawn"])
_BAD_FORK = "Cannot re-initialize CUDA in forked subprocess"


@cause(
    action="restart",
    fixes=[Fix("Resume it: `kill -CONT PID`, detach the debugger, or thaw its cgroup."), _RESTART],
)
def process_stopped(evidence: Evidence) -> Match | None:
    """A process is frozen by SIGSTOP, a debugger or the cgroup freezer, and the others wait for it.

    Its stack can look just like theirs, so only the process state names it. A stop counts after 2 s,
    because profilers stop a process briefly.
    """
    stopped = [process for process in evidence.processes if process.member.stopped_s]
    if not stopped:
        return None
    agents, remedies = zip(*map(_stopped_by, stopped), strict=True)
    facts = [
        f"{process.name} has been stopped for {process.member.stopped_s:.0f} s, by {agent} (/proc)."
        for process, agent in zip(stopped, agents, strict=True)
    ]
    summary = f"{sentence(names(stopped))} {'is' if len(stopped) == 1 else 'are'} stopped by {agents[0]}."
    return Match("confirmed", summary, facts, stopped, [*map(Fix, dict.fromkeys(remedies)), _RESTART])


def _stopped_by(process: Process) -> tuple[str, str]:
    if process.state and process.state.state == "frozen":
        return "the cgroup freezer", "Thaw its cgroup, for example with `docker unpause`. Nothing is lost."
    if process.state and (tracer := process.state.tracer_pid):
        return f"a debugger (pid {tracer})", f"Detach the debugger, pid {tracer}. Nothing is lost."
    return "a signal", f"Resume it with `kill -CONT {process.member.pid}`. Nothing is lost."


@cause(
    action="restart",
    fixes=[Fix("Mend what its error or exit signal points to, then restart the server.")],
    is_symptom=True,
)
def worker_crashed(evidence: Evidence) -> Match | None:
    """A process raised an error or was killed.

    Its peers fail next, with errors about closed connections. Only the first failure matters.
    """
    failure = evidence.failure
    if evidence.condition != "dead" or (failure and failure.is_bad_input):
        return None
    culprits = failed_processes(evidence)
    if failure:
        summary = failure.message.strip().partition("\n")[0]
        facts = [f"The engine reported: {failure.message}", *filter(None, [failure.traceback.strip()])]
    else:
        facts = [f"{process.name} {_ending(process.member.exit_code)} (/proc)." for process in culprits]
        summary = f"{sentence(names(culprits))} {_ending(culprits[0].member.exit_code)}."
    fixes = None
    if any(process.member.exit_code == -9 for process in culprits):
        hint = "Unless a person or supervisor sent the SIGKILL, host memory ran out: `dmesg | grep -i oom` tells."
        fixes = [Fix(hint), _RESTART]
    return Match("confirmed", summary, facts, culprits, fixes)


def failed_processes(evidence: Evidence) -> list[Process]:
    if evidence.failure:
        return [process for process in evidence.processes if process.member.rank == evidence.failure.rank]
    dead = [process for process in evidence.processes if process.member.is_dead or process.member.exit_code is not None]
    return [process for process in dead if process.member.role == "front"] or dead  # ranks end with their front


def _ending(exit_code: int | None) -> str:
    if exit_code is None:
        return "is gone"
    if exit_code < 0:
        return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with status {exit_code}"


@cause(action="reconfigure", fixes=[_SPAWN])
def fork_after_cuda(evidence: Evidence) -> Match | None:
    """The parent touched CUDA, often through an import, and then forked. CUDA can't be used in such a child."""
    if not (evidence.failure and _BAD_FORK in evidence.failure.message + evidence.failure.traceback):
        return None
    culprits = failed_processes(evidence)
    summary = f"{sentence(names(culprits))} was forked from a process that had already used CUDA."
    return Match("confirmed", summary, [f'torch raised "{_BAD_FORK}" in it.'], culprits)


@cause(
    action="reconfigure",
    fixes=[
        _SPAWN,
        Fix("Keep the fork, without OpenMP threads. CPU work slows down.", env={"OMP_NUM_THREADS": "1"}),
    ],
)
def fork_thread_deadlock(evidence: Evidence) -> Match | None:
    """The parent used OpenMP or other threads and then forked. The child waits for threads that it doesn't have.

    There is no message. The child sleeps on a lock, typically under a trivial tensor operation.
    """
    if evidence.condition != "silent":
        return None
    stuck = [process for process in unexplained(evidence) if _is_forked(process) and _sleeps_on_a_lock(process)]
    if not stuck:
        return None
    facts = [
        f"{process.name} has multiprocessing's fork in its stack, {whereabouts(process)}, and uses no CPU."
        for process in stuck
    ]
    channels = {process.state.wait_channel for process in stuck if process.state and process.state.wait_channel}
    facts += [f"It waits in the kernel's {channel} (/proc)." for channel in sorted(channels)]
    # A child that has served before has got past its first use of the inherited threads.
    is_typical = bool(channels) and evidence.stage != "serving"
    summary = f"{sentence(names(stuck))} was forked, and waits on a lock that no thread of its own will release."
    return Match("likely" if is_typical else "possible", summary, facts, stuck)


def _is_forked(process: Process) -> bool:
    return any(frame.file.endswith("multiprocessing/popen_fork.py") for frame in process.main_frames)


def _sleeps_on_a_lock(process: Process) -> bool:
    """Where the kernel hides the wait channel, sleep is all that can be seen."""
    return process.state is not None and not is_busy(process) and "futex" in (process.state.wait_channel or "futex")
