"""Compiles `cpu.c` for this machine, once. That takes about a second."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

from stallwatch.engine.scheduler.plan import PAGE_SIZE

_SOURCE = Path(__file__).with_name("cpu.c")
_FLAGS = (
    "-O3",
    "-march=native",
    "-fopenmp",
    "-fno-trapping-math",
    "-fno-math-errno",
    "-fPIC",
    f"-DPAGE_SIZE={PAGE_SIZE}",
)
_TIMEOUT_S = 120


class CannotBuild(Exception):
    """The message says why, in a few words."""


@functools.cache
def library() -> ctypes.CDLL:
    """Call it after torch is imported: it runs on torch's own OpenMP threads."""
    features = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    recipe = repr((_SOURCE.read_bytes(), _FLAGS, features and features[0]))  # hosts may share a home
    name = f"cpu-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stallwatch")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return ctypes.CDLL(str(folder / name if (folder / name).exists() else _build(folder / name)))
    except (OSError, RuntimeError):  # no home, or one that is read-only or allows no programs
        with tempfile.TemporaryDirectory() as scratch:
            try:
                return ctypes.CDLL(str(_build(Path(scratch, name))))
            except OSError as error:
                raise CannotBuild(f"the compiled ones can't be loaded: {str(error).rpartition(': ')[2]}") from None


def _build(target: Path) -> Path:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        # Linked without -fopenmp, since a second OpenMP library's threads would spin against torch's.
        steps = [*_FLAGS, "-c", str(_SOURCE), "-o", "cpu.o"], ["-shared", "cpu.o", "-o", "cpu.so", "-lm"]
        try:
            for step in steps:
                subprocess.run([*compiler, *step], cwd=scratch, check=True, capture_output=True, timeout=_TIMEOUT_S)
        except FileNotFoundError:
            raise CannotBuild("a C compiler would make it faster") from None
        except subprocess.SubprocessError:
            raise CannotBuild(f"{compiler[0]} can't build the faster ones; try CC=gcc") from None
        return Path(scratch, "cpu.so").replace(target)
