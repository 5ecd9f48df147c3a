"""What the terminal, Markdown and HTML reports all show, as plain text."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from stallwatch.probes.stacks import Frame
from stallwatch.watchdog.evidence import Evidence, Process
from stallwatch.watchdog.progress import label_of
from stallwatch.watchdog.report import Report
from stallwatch.watchdog.waits import describe_frame, telling_frames, wait_of


@dataclass(frozen=True)
class StackGroup:
    title: str
    frames: list[str]
    outline: list[str]
    """Only the first frame of each run in one file, which gets past a library's layers in few lines."""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def headline(report: Report) -> str:
    where = f" in {report.stage}" if report.stage else ""
    culprits = ", ".join(f"{label_of(each.role, each.rank)} (pid {each.pid})" for each in report.culprits[:4])
    return f"{report.verdict.upper()}{where}" + (f": {culprits}" if culprits else "")


def stack_groups(report: Report, evidence: Evidence) -> list[StackGroup]:
    """Processes with the same stack share a group. Culprits stand alone and first, then the smallest groups."""
    culprit_pids = {culprit.pid for culprit in report.culprits}
    groups: dict[tuple[bool, tuple[Frame, ...]], list[Process]] = {}
    for process in evidence.processes:
        is_culprit = process.member.pid in culprit_pids
        only_waits = process.member.role == "front" and (evidence.failure or (evidence.ranks and not is_culprit))
        if (frames := telling_frames(process)) and not only_waits:
            groups.setdefault((not is_culprit, tuple(frames)), []).append(process)
    ordered = sorted(groups.items(), key=lambda group: (group[0][0], len(group[1])))
    return [
        StackGroup(
            _group_title(processes, evidence),
            [describe_frame(frame) for frame in frames],
            [describe_frame(next(run)) for _, run in itertools.groupby(frames, lambda frame: frame.file)],
        )
        for (_, frames), processes in ordered
    ]


def _group_title(processes: list[Process], evidence: Evidence) -> str:
    labels = ", ".join(process.member.label for process in processes[:8])
    if len(processes) > 8:
        labels += f" and {len(processes) - 8} more"
    if processes[0].member.stopped_s:
        return f"{labels}, stopped"
    wait = wait_of(processes[0], evidence)
    return f"{labels}, waiting {wait.value}" if wait else labels


def tables(evidence: Evidence) -> list[Table]:
    host = evidence.host
    about_host = {"kernel": host.kernel, "CPUs": _cell(host.num_cpus), **host.versions} if host else {}
    found = [
        Table(
            "Processes",
            ["Process", "Stage", "State", "CPU", "Waits in"],
            [_process_row(process) for process in evidence.processes],
        ),
        _gpu_table(evidence),
        _settings_table(evidence),
        Table("Host", ["Item", "Value"], [list(item) for item in about_host.items()]),
        Table("Could not be had", ["Fact", "Reason"], [list(item) for item in evidence.gaps.items()]),
    ]
    return [table for table in found if table.rows]


def _process_row(process: Process) -> list[str]:
    stage, state = _cell(process.member.stage), process.state
    if state is None:
        return [process.name, stage, "dead" if process.member.is_dead else "-", "-", "-"]
    return [process.name, stage, state.state, f"{state.cpu_percent:.0f}%", _cell(state.wait_channel)]


def _gpu_table(evidence: Evidence) -> Table:
    rows = [
        [
            f"{gpu.index}: {_cell(gpu.name)}",
            f"{_gib(gpu.memory_used_bytes)} of {_gib(gpu.memory_total_bytes)}",
            _cell(gpu.busy_percent, "%"),
            _cell(gpu.memory_busy_percent, "%"),
            f"{_cell(gpu.power_w)} of {_cell(gpu.power_limit_w, ' W')}",
            _cell(gpu.uncorrected_ecc_errors),
            _cell(gpu.driver),
        ]
        for gpu in evidence.gpus
    ]
    return Table("GPUs", ["GPU", "Memory", "Busy", "Memory busy", "Power", "ECC errors", "Driver"], rows)


def _settings_table(evidence: Evidence) -> Table:
    users: dict[tuple[str, str, str], list[str]] = {}
    for rank in evidence.ranks:
        for name, setting in rank.nccl_settings.items():
            users.setdefault((name, setting.value, setting.source), []).append(str(rank.member.rank))
    rows = [[*setting, ", ".join(ranks)] for setting, ranks in sorted(users.items())]
    return Table("Effective NCCL and gloo settings", ["Setting", "Value", "From", "Ranks"], rows)


def _cell(value: object, unit: str = "") -> str:
    return "-" if value is None else f"{value}{unit}"


def _gib(num_bytes: int | None) -> str:
    return "-" if num_bytes is None else f"{num_bytes / (1 << 30):.1f} GiB"
