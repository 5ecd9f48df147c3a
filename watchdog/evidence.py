"""All that is known about a job at one moment. Rules read this and never the machine."""

from __future__ import annotations

from dataclasses import dataclass, field

from stallwatch.probes.gpus import Gpu
from stallwatch.probes.host import Host
from stallwatch.probes.hub_cache import HubCache
from stallwatch.probes.nccl import Setting
from stallwatch.probes.processes import ProcessState
from stallwatch.probes.sockets import Connection
from stallwatch.probes.stacks import Frame, ThreadStack
from stallwatch.watchdog.progress import Condition, Failure, Member, Span

FORMAT = 1


@dataclass(frozen=True)
class Process:
    member: Member
    state: ProcessState | None = None
    threads: list[ThreadStack] = field(default_factory=list)
    """The main thread first."""
    nccl_settings: dict[str, Setting] = field(default_factory=dict)
    connections: list[Connection] | None = None

    @property
    def name(self) -> str:
        return f"{self.member.label} (pid {self.member.pid})"

    @property
    def main_frames(self) -> list[Frame]:
        return self.threads[0].frames if self.threads else []

    def variable(self, name: str) -> str | None:
        if name in self.nccl_settings:
            return self.nccl_settings[name].value
        return self.state.environment.get(name) if self.state else None


@dataclass(frozen=True)
class Evidence:
    condition: Condition
    stage: str | None
    processes: list[Process]
    elapsed_s: float = 0
    quiet_s: float = 0
    timeline: list[Span] = field(default_factory=list)
    failure: Failure | None = None
    host: Host | None = None
    gpus: list[Gpu] = field(default_factory=list)
    hub_cache: HubCache | None = None
    output_tail: list[str] = field(default_factory=list)
    gaps: dict[str, str] = field(default_factory=dict)
    """Each fact that couldn't be had, with the reason."""
    format: int = FORMAT

    @property
    def ranks(self) -> list[Process]:
        return [process for process in self.processes if process.member.rank is not None]

    def fact(self, name: str) -> str | None:
        return next((each.member.facts[name] for each in self.processes if name in each.member.facts), None)
