"""From log files to evidence."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO

from stallwatch.probes.counters import COMPILERS
from stallwatch.probes.gpus import Gpu, Link
from stallwatch.probes.host import Host
from stallwatch.probes.nccl import CollectiveCount, parse_ras
from stallwatch.probes.processes import ProcessState
from stallwatch.watchdog.diagnosis.causes import vocabulary
from stallwatch.watchdog.engines.frames import stage_in
from stallwatch.watchdog.logs import markers
from stallwatch.watchdog.logs.decoding import LineBuffer, UnusableLog, text_blocks
from stallwatch.watchdog.logs.filter import filter_lines
from stallwatch.watchdog.logs.parsed_log import Entry, ParsedLog
from stallwatch.watchdog.logs.prefixes import rank_in_name
from stallwatch.watchdog.logs.stack_dumps import DumpedProcess, find_dumped_processes
from stallwatch.watchdog.model.evidence import Evidence, Process
from stallwatch.watchdog.model.progress import Member, Span
from stallwatch.watchdog.monitor.roles import role_in_title
from stallwatch.watchdog.wait_graph.processes import relevant_frames

_END_OF_A_LIVE_LOG_BYTES = 2 << 20
_DAY_S = 24 * 3600
_VERSIONS = {
    "torch": r"PyTorch version\s*: *(\d\S*)",
    "vllm": r"(?:vLLM Version\s*: *|vLLM API server version |LLM engine \(v)(\d[\w.+]*)",
    "driver": r"Nvidia driver version\s*: *(\d\S*)",
    "nccl": r"(?:NCCL version |using nccl==)(\d[\w.+]*\w)",
}


def read_log(file: IO[bytes]) -> list[str]:
    lines = filter_lines(text_blocks(file), vocabulary())
    if not lines:
        raise UnusableLog("is empty. Capture both of the job's outputs, as in `COMMAND 2>&1 | tee job.log`.")
    return lines


def read_text(text: str) -> list[str]:
    return filter_lines([LineBuffer(0).add(text.encode(errors="replace") + b"\n")], vocabulary())


def read_end_of(path: Path) -> list[str]:
    """For the log of a running job, where there is no time to read it all."""
    with path.open("rb") as file:
        start = file.seek(max(file.seek(0, io.SEEK_END) - _END_OF_A_LIVE_LOG_BYTES, 0))
        end = file.read(_END_OF_A_LIVE_LOG_BYTES)
    if start:  # half a line may be half a prompt, or a secret without its name
        end = b"".join(re.split(rb"[\r\n]", end, maxsplit=1)[1:])
    return filter_lines(text_blocks(io.BytesIO(end)), vocabulary())


def evidence_from_logs(logs: Mapping[str, list[str]]) -> Evidence:
    log = ParsedLog(logs, vocabulary())
    ranks_by_pid = {e.line.pid: e.line.rank for e in log.this_run if e.line.pid and e.line.rank is not None}
    processes = _processes(log, ranks_by_pid)
    timeline = _timeline(log, ranks_by_pid)
    shown = [stage for each in processes if (stage := stage_in(relevant_frames(each)))]
    return Evidence(
        source="log",
        engine=log.engine,
        condition="unseen",
        stage=log.stage or next(iter(shown), None),
        processes=processes,
        elapsed_s=max((span.end_s or span.start_s for span in timeline), default=0),
        timeline=timeline,
        host=_host(log),
        gpus=_topology(log),
        collectives=collective_counts(log),
        logs=dict(logs),
    )


def collective_counts(log: ParsedLog) -> list[CollectiveCount]:
    counts = {}
    for entry in log.find(markers.COUNTS[0]):
        found = re.search(
            r"(?i)enqueued (?:NCCL )?work: (-?\d{1,18}),.{0,60}?completed (?:NCCL )?work: (-?\d{1,18})", entry.message
        )
        if found and entry.line.rank is not None:
            group = (re.search(r"PG (?:GUID )?(\d+)", entry.message) or ["", "0"])[1]
            counts[entry.line.rank, group] = CollectiveCount(
                entry.line.rank, int(found[1]), "log", group, int(found[2])
            )
    return [*counts.values(), *parse_ras("\n".join(each.message for each in log.current if not each.is_joined))]


def _processes(log: ParsedLog, ranks_by_pid: Mapping[int, int]) -> list[Process]:
    seen: dict[object, DumpedProcess] = {}
    stages: dict[object, str] = {}

    def note(dumped: DumpedProcess) -> object:
        rank = next((n for n in (dumped.rank, rank_in_name(dumped.command)) if n is not None), None)
        rank = ranks_by_pid.get(dumped.pid or 0) if rank is None else rank
        key = ("rank", rank) if rank is not None else ("pid", dumped.pid) if dumped.pid else len(seen)
        known = seen.setdefault(key, DumpedProcess(None, rank))
        known.pid, known.command = dumped.pid or known.pid, dumped.command or known.command
        known.state, known.threads = dumped.state or known.state, dumped.threads or known.threads
        return key

    for entry in log.this_run:
        if entry.line.pid or entry.line.rank is not None:
            key = note(DumpedProcess(entry.line.pid, entry.line.rank, entry.line.process_name))
            stages |= {key: entry.stage} if entry.stage else {}
    for dumped in find_dumped_processes([entry.line for entry in log.current if not entry.is_joined]):
        note(dumped)
    return [_process(dumped, stages.get(key)) for key, dumped in seen.items()]


def _process(seen: DumpedProcess, stage: str | None) -> Process:
    is_compiler = not set(re.findall(r"[\w+]+", seen.command[:200])[:6]).isdisjoint({*COMPILERS, "ninja"})
    role = "rank" if seen.rank is not None else "compiler" if is_compiler else role_in_title(seen.command)
    member = Member(seen.pid, role or "process", seen.rank, stage, stopped_s=0 if seen.state in ("T", "t") else None)
    process = Process(member, ProcessState(seen.command, seen.state) if seen.state else None, seen.threads)
    shown = stage_in(relevant_frames(process))
    return replace(process, member=replace(member, stage=shown or stage))


def _timeline(log: ParsedLog, ranks_by_pid: Mapping[int, int]) -> list[Span]:
    marks: list[tuple[Entry, float]] = [
        (e, e.line.time_s) for e in log.this_run if e.stage and e.line.time_s is not None
    ]
    spans: list[Span] = []
    open_spans: dict[int | None, int] = {}
    for entry, time_s in marks:
        at = round((time_s - marks[0][1] + 60) % _DAY_S - 60, 1)  # processes' lines can be a little out of order
        rank = ranks_by_pid.get(entry.line.pid or 0) if entry.line.rank is None else entry.line.rank
        before = spans[open_spans[rank]] if rank in open_spans else None
        if entry.stage and (before is None or (before.stage != entry.stage and at >= before.start_s)):
            if before:
                spans[open_spans[rank]] = replace(before, end_s=at)
            open_spans[rank] = len(spans)
            spans.append(Span(rank, entry.stage, max(at, 0), None, "job" if rank is None else "rank"))
    return spans


def _host(log: ParsedLog) -> Host:
    text = "\n".join(entry.message for entry in log.entries if entry.phrases)
    versions = {name: found[1] for name, pattern in _VERSIONS.items() if (found := re.search(pattern, text))}
    kernel = (re.search(r"Python platform\s*: *(\S+)", text) or ["", ""])[1]
    sandbox = "gVisor" if re.match(r"Linux-4\.4\.0-(x86|aarch)", kernel) else None
    name = next((entry.line.host for entry in log.entries if entry.line.host), "")
    return Host(name, kernel, versions=versions, sandbox=sandbox)


def _topology(log: ParsedLog) -> list[Gpu]:
    """From the table that `nvidia-smi topo -m` prints."""
    rows = {}
    for entry in log.entries:
        name, *cells = entry.message.split()[:70] or [""]
        if re.fullmatch(r"GPU\d{1,3}", name) and "X" in cells:
            rows[int(name[3:])] = cells
    return [
        Gpu(
            index,
            links=[
                Link(to, "NVLink" if cell.startswith("NV") else cell)
                for to, cell in enumerate(cells[: len(rows)])
                if to != index
            ],
        )
        for index, cells in rows.items()
    ]
