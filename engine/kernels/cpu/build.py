"""Compiles this folder's C files for this machine, once. That takes a few seconds."""

from __future__ import annotations

import contextlib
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
    "--param=avoid-fma-max-bits=0",  # or a sum would be rounded differently in tiles of different sizes
    "-fno-trapping-math",
    "-fno-math-errno",
    "-fPIC",
    f"-DPAGE_SIZE={PAGE_SIZE}",
)
_TIMEOUT_S = 120
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_MAX_ERROR = 200


class CannotBuild(Exception):
    """The message says why, in a few words."""


@functools.cache
def library() -> ctypes.CDLL:
    """Call it after torch is imported: it runs on torch's own OpenMP threads."""
    sources = [path.read_bytes() for path in _SOURCES]
    recipe = repr((sources, _compiler(), _FLAGS, _features()))  # hosts may share a home
    name = f"cpu-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    with contextlib.suppress(OSError, RuntimeError):
        return _load(_cache_folder() / name)
    compiled = _compile()
    with contextlib.suppress(OSError, RuntimeError):  # no home, or one that is read-only or allows no programs
        return _load(_store(compiled, _cache_folder() / name))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return _load(_store(compiled, Path(scratch, name)))
    except OSError as error:
        raise CannotBuild(f"the compiled ones can't be loaded: {str(error).rpartition(': ')[2]}") from None


@functools.cache
def source_text() -> str:
    """Return all the C sources, one after another."""
    return "\n".join(path.read_text(encoding="utf-8") for path in _SOURCES)


def _cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stallwatch")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _store(compiled: bytes, target: Path) -> Path:
    """Replaces `target` atomically. A checksum follows the library, where the loader doesn't look."""
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        staged = Path(scratch, target.name)
        staged.write_bytes(compiled + hashlib.sha256(compiled).digest())
        return staged.replace(target)


def _load(path: Path) -> ctypes.CDLL:
    """Raises OSError for a damaged file, on which the loader itself could die of SIGBUS."""
    content = path.read_bytes()
    if hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() != content[-_CHECKSUM_BYTES:]:
        raise OSError(f"{path}: wrong checksum")
    return ctypes.CDLL(str(path))


def _features() -> list[str]:
    line = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return line[0].split() if line else []


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def _compile() -> bytes:
    program, *own_flags = _compiler()
    sources = [path for path in _SOURCES if path.suffix == ".c"]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:

        def run(*arguments: str | Path) -> None:
            command = [program, *own_flags, *arguments]
            english = os.environ | {"LC_ALL": "C"}
            subprocess.run(command, cwd=scratch, env=english, check=True, capture_output=True, timeout=_TIMEOUT_S)

        flags = [flag for flag in _FLAGS if not (flag == "-march=native" and "-march=" in " ".join(own_flags))]
        flags.append(f"-DHOST_HAS_AVX512={int('avx512f' in _features())}")
        try:
            list(pool.map(lambda source: run(*flags, "-c", source), sources))
            # Linked without -fopenmp, since a second OpenMP library's threads would spin against torch's.
            run("-shared", *(f"{source.stem}.o" for source in sources), "-o", "cpu.so", "-lm")
        except FileNotFoundError:
            raise CannotBuild("a C compiler would make it faster") from None
        except (OSError, subprocess.SubprocessError) as error:
            raise CannotBuild(f"{program} can't build the faster ones: {_cause(error)}; try CC=gcc") from None
        return Path(scratch, "cpu.so").read_bytes()


def _cause(error: OSError | subprocess.SubprocessError) -> str:
    """Returns the compiler's first error, or else how it ended."""
    if isinstance(error, subprocess.TimeoutExpired):
        return f"it took over {_TIMEOUT_S} s"
    if not isinstance(error, subprocess.CalledProcessError):
        return str(error)
    lines: list[str] = error.stderr.decode(errors="replace").strip().splitlines()
    # collect2 only says that the linker failed, whose own message comes before.
    errors = [line for line in lines if "error:" in line and not line.startswith("collect2")]
    if not lines:
        return f"it exited with status {error.returncode}"
    return (errors or lines)[0].replace(f"{Path(__file__).parent}/", "")[:_MAX_ERROR]
