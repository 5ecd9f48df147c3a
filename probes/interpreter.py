"""How to start a Python that is just like a running job's."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from stallwatch.probes import procfs
from stallwatch.probes.deadline import Unavailable


@dataclass(frozen=True)
class Interpreter:
    path: str
    environment: dict[str, str]
    """All of it, secrets too. It must not go into any report."""
    folder: str
    uid: int
    gid: int
    groups: list[int]


def find_interpreter(pids: Sequence[int]) -> Interpreter:
    """That of the first process which is a Python. One that has rewritten its title gets its kin's environment."""
    for pid in pids:
        with contextlib.suppress(OSError, IndexError):
            executable, folder = (Path(f"/proc/{pid}/{name}").readlink() for name in ("exe", "cwd"))
            if "python" not in executable.name:
                continue
            if any(procfs.namespace_of(pid, kind) != procfs.namespace_of("self", kind) for kind in ("mnt", "net")):
                raise Unavailable("The job is in another container. Run this inside it")
            environments = [procfs.environment_of(each) for each in (pid, *pids)]
            environment = next((each for each in environments if "PATH" in each), environments[0])
            names = (name for name in _names_of(pid, folder, environment) if name.exists())
            return Interpreter(
                str(next((name for name in names if name.samefile(executable)), executable)),
                environment,
                str(folder),
                uid=int(procfs.status_field(pid, "Uid")[1]),
                gid=int(procfs.status_field(pid, "Gid")[1]),
                groups=list(map(int, procfs.status_field(pid, "Groups"))),
            )
    raise Unavailable("No process of the job is a Python that this user may inspect")


def _names_of(pid: int, folder: Path, environment: dict[str, str]) -> Iterator[Path]:
    """The executable alone won't do: a venv is chosen by the link through which Python was started."""
    first_word = procfs.text(f"/proc/{pid}/cmdline").partition("\0")[0][:1000]
    if "/" in first_word and " " not in first_word.rpartition("/")[2]:
        yield folder / first_word
    elif found := shutil.which(first_word or "python", path=environment.get("PATH", os.defpath)):
        yield folder / found
    for path in procfs.mapped_files(pid):
        if prefix := re.match(r"(.*)/lib(64)?/python[^/]*/site-packages/", path):
            yield Path(prefix[1], "bin/python")
