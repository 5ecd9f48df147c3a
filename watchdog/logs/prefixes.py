"""Takes a line's prefixes apart: who wrote it, when, and what it says."""

from __future__ import annotations

import re
from dataclasses import dataclass

_CLOCK = r"(?P<clock>\d\d:\d\d:\d\d(?:[.,]\d+)?)"
_ISO_TIME = rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?"
_SYSLOG_TIME = rf"[A-Z][a-z]{{2}} +\d+ {_CLOCK}"
# Layers wrap each other in any order, so these are tried again and again at the start of what is left.
_PREFIXES = [
    re.compile(pattern)
    for pattern in (
        r"[\w.-]{1,80} +\|(?: |$)",  # docker compose
        r"\[pod/[^\]]{1,200}\] ?",  # kubectl
        r"std(?:out|err) [FP] ",  # containerd
        r"> ",  # quoted in a bug report
        rf"\[\d{{4}}-\d\d-\d\d {_CLOCK}(?P<name>(?: [A-Z_]+\d+)+)\] ?",  # SGLang
        *(rf"{time} (?P<host>[\w.-]+) (?:[\w./@-]+\[\d+\]|kernel): " for time in (_ISO_TIME, _SYSLOG_TIME)),  # journald
        rf"{_SYSLOG_TIME} (?P<host>[a-z][\w.-]*) [a-z][\w./@-]*: ",
        *(rf"\[?{time}\]?:?(?:\s|$)" for time in (_ISO_TIME, _SYSLOG_TIME, _CLOCK)),
        r"(?: +|\[ *)(?P<elapsed>\d{1,10}\.\d+)\]?(?: |$)",  # dmesg, `ts -s`
        r"(?P<elapsed>\d{1,10}\.\d+) (?=\S*[^\d\s./])",
        r"\[\d+,(?P<rank>\d{1,9})\]<std(?:out|err)>:",  # mpirun
        r"\[(?:rank|default)(?P<rank>\d{1,9})\]: ?",  # torch, torchrun
        r"\((?P<name>[^()]{1,80}) pid=(?P<pid>\d{1,9})[^()]{0,80}\) ?",  # vLLM, Ray
        rf"(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d {_CLOCK} \[?(?P<file>[\w./-]+):\d+\] ?",
        r"(?P<level>DEBUG|INFO|WARNING|ERROR): +",
        rf"\[(?P<level>[IWE])\d{{3,4}} {_CLOCK} \S+\] ",  # c10
        r"(?P<host>[\w.-]{1,80}):(?P<pid>\d{1,9}):\d+ \[\d+\] (?P<level>)",  # NCCL
        r"\d{1,9}(?:: ?|\t)",  # srun --label, and line numbers
    )
]
_RANK_IN_NAME = re.compile(r"(?<![A-Z])TP(\d+)|rank=(\d+)|Worker-(\d+)")
_RANK_IN_MESSAGE = re.compile(r"world_size=\d+ rank=(\d+)|\brank (\d+) n[Rr]anks|\[(?:PG [^\[\]]*)?Rank (\d+)\]")
_VICTIM = re.compile(r"(?:VllmWorker-|Rank |local_rank: |process )(\d{1,5})\b")
_MAX_LAYERS = 8
_MAX_LENGTH = 8000  # more than sifting leaves of a line, but a bundle may hold anything


@dataclass(frozen=True)
class Line:
    message: str
    source: str = ""
    pid: int | None = None
    rank: int | None = None
    host: str | None = None
    process_name: str = ""
    level: str | None = None
    """None where the line has no header of its own, and so may continue the one before."""
    time_s: float | None = None
    """Of the day, or since the start."""
    is_vllm: bool = False


def parse_line(text: str, source: str) -> Line:
    found: dict[str, str] = {}
    text = text[:_MAX_LENGTH]
    for _ in range(_MAX_LAYERS):
        starts = dict.fromkeys([0, len(text) - len(text.lstrip())])  # pasted logs are often indented
        prefix = next(filter(None, (pattern.match(text, at) for at in starts for pattern in _PREFIXES)), None)
        if prefix is None:
            break
        found |= {key: value for key, value in prefix.groupdict().items() if value is not None}
        text = text[prefix.end() :]
    named = rank_in_name(found.get("name", ""))
    told = _first_number(_RANK_IN_MESSAGE.search(text))
    labelled = found.get("rank")
    rank = next((each for each in (labelled and int(labelled), named, told) if isinstance(each, int)), None)
    return Line(
        message=text,
        source=source,
        pid=int(found["pid"]) if "pid" in found else None,
        rank=rank,
        host=found.get("host"),
        process_name=found.get("name", "").strip(),
        level=found.get("level"),
        time_s=_seconds(found),
        is_vllm="file" in found,
    )


def rank_in_name(name: str) -> int | None:
    """From a process title or log tag such as `VLLM::Worker_TP1`. With other parallelism it is the TP rank."""
    return _first_number(_RANK_IN_NAME.search(name))


def victim_in(death_notice: str) -> int | None:
    return _first_number(_VICTIM.search(death_notice))


def _first_number(match: re.Match[str] | None) -> int | None:
    return int(next(filter(None, match.groups()))[:9]) if match else None


def _seconds(found: dict[str, str]) -> float | None:
    if "elapsed" in found:
        return float(found["elapsed"])
    if "clock" not in found:
        return None
    hours, minutes, seconds = found["clock"].replace(",", ".").split(":")
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds)
