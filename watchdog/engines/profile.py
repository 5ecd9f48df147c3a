"""`EngineProfile`: everything that stallwatch knows about one engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from stallwatch.probes.stacks import Frame


class Wait(Enum):
    COLLECTIVE = "in a collective"
    RENDEZVOUS = "at the rendezvous"
    DEVICE = "for its GPU"
    MESSAGE = "for a message from another process"
    FILE_LOCK = "for a file lock"
    BUILD_LOCK = "for a build lock"
    HUB = "for the hub"
    HTTP = "for an HTTP answer"
    CHILD = "for a child process"
    REQUESTS = "for requests"
    PARKED = "for work"


def short_name(frame: Frame) -> str:
    return frame.function.rpartition(".")[2]


@dataclass(frozen=True)
class FramePattern:
    file: str
    """A part of the path."""
    functions: tuple[str, ...] = ()
    """Empty matches any function."""
    innermost_only: bool = True

    def matches(self, frames: Sequence[Frame]) -> bool:
        return any(
            self.file in f"/{frame.file}" and (not self.functions or short_name(frame) in self.functions)
            for frame in (frames[:1] if self.innermost_only else frames)
        )


def innermost(file: str, *functions: str) -> FramePattern:
    return FramePattern(file, functions)


def anywhere(file: str, *functions: str) -> FramePattern:
    return FramePattern(file, functions, innermost_only=False)


@dataclass(frozen=True, kw_only=True)
class EngineProfile:
    name: str = ""

    # Stacks
    wait_frames: Mapping[Wait, Sequence[FramePattern]] = field(default_factory=dict)
    stage_frames: Mapping[str, Sequence[FramePattern]] = field(default_factory=dict)
    request_frames: Sequence[FramePattern] = ()
    """The process is working on a request."""
    idle_frames: Sequence[FramePattern] = ()
    """The scheduler has nothing to run."""

    # Health and metrics
    default_port: int | None = None
    """None if it may not be a server at all."""
    in_flight: tuple[str, ...] = ()
    """Metrics that count open requests."""
    work: tuple[str, ...] = ()
    """Metrics that change while steps run."""
    key_variable: str | None = None
    metrics_hint: str = ""
    has_stages_throughout: bool = False
    """It is in one of our stages from launch to readiness, so a stage lasts until the next is seen."""
    gauges_lag: bool = False
    """`in_flight` can stay up for half a minute after the last request."""


GENERIC = EngineProfile()
