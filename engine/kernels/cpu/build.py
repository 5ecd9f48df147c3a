"""Compiles this folder's C files for this machine, once. That takes a few seconds."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stallwatch.engine.scheduler.plan import PAGE_SIZE

_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_FLAGS = (
    "-O3",
    "-march=native",
    "-fopenmp",
    "-ffp-contract=fast",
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
    sources = [path.read_bytes() for path in _SOURCES]
    recipe = repr((sources, _compiler(), _FLAGS, _features()))  # hosts may share a home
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


def _features() -> list[str]:
    line = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return line[0].split() if line else []


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def _build(target: Path) -> Path:
    program, *own_flags = _compiler()
    sources = [path for path in _SOURCES if path.suffix == ".c"]
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch, ThreadPoolExecutor() as pool:

        def run(*arguments: str | Path) -> None:
            command = [program, *own_flags, *arguments]
            subprocess.run(command, cwd=scratch, check=True, capture_output=True, timeout=_TIMEOUT_S)

        flags = [flag for flag in _FLAGS if not (flag == "-march=native" and "-march=" in " ".join(own_flags))]
        flags.append(f"-DHOST_HAS_AVX512={int('avx512f' in _features())}")
        try:
            list(pool.map(lambda source: run(*flags, "-c", source), sources))
            # Linked without -fopenmp, since a second OpenMP library's threads would spin against torch's.
            run("-shared", *(f"{source.stem}.o" for source in sources), "-o", "cpu.so", "-lm")
        except FileNotFoundError:
            raise CannotBuild("a C compiler would make it faster") from None
        except subprocess.SubprocessError:
            raise CannotBuild(f"{program} can't build the faster ones; try CC=gcc") from None
        return Path(scratch, "cpu.so").replace(target)
