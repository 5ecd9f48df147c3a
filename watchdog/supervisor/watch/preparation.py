"""Sets a job up so that evidence exists when it hangs. Whatever the user has set stays."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from stallwatch.probes import procfs
from stallwatch.probes.deadline import unless_mount_is_dead
from stallwatch.probes.nccl import effective_settings
from stallwatch.probes.readiness import ptrace_fault

_RECORDED_COLLECTIVES = "2000"
_STACK_TRIAL_S = 5


def prepared(environment: Mapping[str, str], folder: Path) -> dict[str, str]:
    """`folder` is private, and lasts as long as the job."""
    hooks = folder / "python"
    hooks.mkdir()
    shutil.copyfile(Path(__file__).with_name("startup_hook.py"), hooks / "sitecustomize.py")
    # Each group is one setting: under two names, or in parts that only make sense together.
    groups = [
        {"PYTHONUNBUFFERED": "1"},
        {"SPT_NOENV": "1"},  # or a new process title erases the environment from /proc
        {"TORCH_FR_BUFFER_SIZE": _RECORDED_COLLECTIVES, "STALLWATCH_SIZED_RECORDER": "1"},
        dict.fromkeys(("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"), f"{folder}/trace-"),
        {"NCCL_DEBUG": "info", "NCCL_DEBUG_FILE": f"{folder}/nccl-%p.log"},
    ]
    given = {*environment, *_nccl_settings_in_use(environment)}
    if "NCCL_DEBUG_SUBSYS" in given:  # at INFO, some subsystems write a line for every collective
        given.add("NCCL_DEBUG")
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" in given:  # its older name
        given.add("TORCH_FR_BUFFER_SIZE")
    added = {name: value for group in groups if given.isdisjoint(group) for name, value in group.items()}
    if procfs.text("/proc/sys/kernel/yama/ptrace_scope").strip() == "1":
        added["STALLWATCH_TRACER_PID"] = str(os.getpid())
    path = os.pathsep.join(filter(None, [str(hooks), environment.get("PYTHONPATH")]))
    return {**environment, **added, "PYTHONPATH": path}


def _nccl_settings_in_use(environment: Mapping[str, str]) -> set[str]:
    try:
        return set(unless_mount_is_dead(lambda: effective_settings(os.getpid(), environment)))
    except OSError:  # ~/.nccl.conf may hold it, and must not be overridden
        return {"NCCL_DEBUG"}


def tidy(folder: Path) -> None:
    """A job may start any number of Python processes, and each leaves a file."""
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            owner = re.match(r"(?:stacks|recorder)-(\d+)", path.name)
            if owner and not Path(f"/proc/{owner[1]}").exists():
                path.unlink(missing_ok=True)


def word_on_stacks(environment: Mapping[str, str], is_prepared: bool) -> str | None:
    """None if py-spy works on a process that is started as the job is."""
    if not (fault := ptrace_fault(_STACK_TRIAL_S, environment)):
        return None
    if is_prepared:
        return f"Stacks will come only from Python's faulthandler, without C frames. {fault}"
    return f"Stacks won't be available. {fault} Or leave out --no-prepare."
