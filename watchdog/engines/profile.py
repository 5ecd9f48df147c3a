"""`EngineProfile`: everything that stallwatch knows about one engine."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stallwatch.watchdog.engines.frame_patterns import FramePattern
from stallwatch.watchdog.engines.waits import Wait
from stallwatch.watchdog.model.progress import STAGES

CLOCK = r"(?P<clock>\d\d:\d\d:\d\d(?:[.,]\d+)?)"
WORKERS = "the workers"


@dataclass(frozen=True, kw_only=True)
class EngineProfile:
    """A *pattern* is a regular expression. A *phrase* is text as printed, with ` ... ` for any words between."""

    name: str = ""
    display_name: str = ""
    priority: int = 0
    """Where several profiles fit a job, the highest wins."""

    # Recognition
    command: str = ""
    """Pattern for its own command, from the program's name on."""
    child_command: str = ""
    """Pattern for the start of the title or command line of a process that it starts."""
    launcher_command: str = ""
    """Like `command`, for a program that only starts the ranks of other programs."""
    log_names: Sequence[str] = ()
    """Phrases that show a log to be its own."""
    package: str = ""
    """Its Python distribution, which gives the version of a live job."""
    version_pattern: str = ""
    """For the version in a log, as group 1."""

    # Processes and ranks
    titles: Mapping[str, str] = field(default_factory=dict)
    """Patterns for process titles, by role: `worker`, `engine core`, `api server` or `helper`."""
    size_patterns: Mapping[str, str] = field(default_factory=dict)
    """By axis, for the flag or setting that precedes its size."""
    rank_variables: Mapping[str, str] = field(default_factory=dict)
    """The environment variables that hold a rank's global `number` and its `dp` number."""
    tp_may_span_dp: bool = False
    """Its TP numbers can run on through the DP groups, as with data-parallel attention."""

    # Logs
    log_prefixes: Sequence[str] = ()
    """Patterns, with any of the groups `level`, `clock`, `name`, `pid` and `rank`."""
    banners: Sequence[str] = ()
    """Phrases that begin a run."""
    stage_markers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Phrases, by the stage that a process is in once it has printed one."""
    ready_markers: Sequence[str] = ()
    warms_up_after_listening: bool = False
    """Its HTTP server's start-up message doesn't mean that it is ready."""
    completion_markers: Sequence[str] = ()
    """Phrases that it prints once a request has had its whole answer."""
    shutdown_markers: Sequence[str] = ()
    death_notices: Sequence[str] = ()
    """Phrases by which one process reports that another has died."""
    failure_notices: Sequence[str] = ()
    """Phrases that say that the job has failed, but not why."""
    engine_deaths: Sequence[str] = ()
    """Failure notices after which it may still exit with status 0."""
    opaque_errors: Sequence[str] = ()
    """Phrases of errors whose reason is in another line nearby."""
    harmless_errors: Sequence[str] = ()
    """Phrases of errors that a healthy server logs, such as a bad request's."""
    waiting_lines: Mapping[str, str] = field(default_factory=dict)
    """For each phrase, what the process that prints it is waiting for."""
    token_rate_pattern: str = ""
    """Precedes the rate of generated tokens in its statistics line."""
    statistics_markers: Sequence[str] = ()
    statistics_pattern: str = ""
    """For a line with such a phrase. Its groups: prompt rate, generation rate, running, waiting, and cache percent."""

    # Stacks
    wait_frames: Mapping[Wait, Sequence[FramePattern]] = field(default_factory=dict)
    stage_frames: Mapping[str, Sequence[FramePattern]] = field(default_factory=dict)
    request_frames: Sequence[FramePattern] = ()
    """The process is working on a request."""
    answer_frames: Sequence[FramePattern] = ()
    """The process waits for its workers to answer a call."""
    loop_frames: Sequence[FramePattern] = ()
    """The loops in which its processes take work, once they have started."""
    headless_flags: Sequence[str] = ()
    """With one of these it runs only workers, for a server on another node."""
    idle_frames: Sequence[FramePattern] = ()
    """The scheduler has nothing to run."""

    # Health and metrics
    default_port: int | None = None
    """None if it may not be a server at all."""
    port_flag: str = "--port"
    in_flight: tuple[str, ...] = ()
    """Metrics that count open requests."""
    work: tuple[str, ...] = ()
    """Metrics that change while steps run."""
    replica_label: str = ""
    """The label of those metrics that holds the data-parallel rank."""
    health_route: str = "/health"
    health_runs_a_step: bool = False
    """Its /health generates a token, so it is not polled."""
    key_variable: str | None = None
    metrics_hint: str = ""
    has_stages_throughout: bool = False
    """It is in one of our stages from launch to readiness, so a stage lasts until the next is seen."""
    gauges_lag: bool = False
    """`in_flight` can stay up for half a minute after the last request."""

    # What may be shared
    harmless_settings: Sequence[str] = ()
    """Its flags, with hyphens, and variables that never hold a secret or anyone's text. A bundle keeps their values."""

    # Remedies
    remedies: Mapping[str, str | Mapping[str, str]] = field(default_factory=dict)
    """By remedy id: flags and `NAME=value` settings, or those by the first version that takes them, oldest first."""
    usual_suspects: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By feature, the likeliest first: the ways to do without it, written as for `reproduce --try`."""
    suspects_with_ranks: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Like `usual_suspects`, for features that only a job with several ranks uses."""
    batch_size_flag: str = ""
    """Caps how many requests run together."""

    def __post_init__(self) -> None:
        """A mistake in a plugin's profile must show when it loads, not in the middle of a job."""
        patterns = (self.command, self.child_command, self.launcher_command, self.token_rate_pattern)
        for pattern in (*patterns, *self.titles.values(), *self.size_patterns.values(), *self.log_prefixes):
            re.compile(f"(?:{pattern})")
        for pattern, count in ((self.version_pattern, 1), (self.statistics_pattern, 5)):
            if pattern and re.compile(pattern).groups != count:
                raise ValueError(f"{pattern!r} needs {count} groups")
        unknown = {*self.stage_markers, *self.stage_frames} - {*STAGES}
        if unknown := unknown | {*self.rank_variables} - {"number", "dp"}:
            raise ValueError(f"unknown stage or rank field: {', '.join(sorted(unknown))}")
        if not all(re.search("[A-Za-z0-9]", phrase) for phrase in self.phrases):
            raise ValueError("a phrase has no word; give phrases as a list of strings")

    @property
    def phrases(self) -> list[str]:
        stages = (*self.stage_markers.values(), self.banners, self.ready_markers, self.shutdown_markers)
        errors = (self.death_notices, self.failure_notices, self.engine_deaths, self.opaque_errors)
        others = (self.harmless_errors, self.waiting_lines, self.statistics_markers, self.completion_markers)
        return [phrase for group in (self.log_names, *stages, *errors, *others) for phrase in group]

    def sizes_in(self, text: str) -> dict[str, int]:
        found = {axis: re.search(rf"(?:{name})\W{{1,4}}(\d{{1,5}})", text) for axis, name in self.size_patterns.items()}
        return {axis: int(size[1]) for axis, size in found.items() if size}

    def setting_for(self, remedy_id: str, version: str | None = None) -> str | None:
        """An unknown version is taken to be the newest."""
        settings = self.remedies.get(remedy_id)
        if settings is None or isinstance(settings, str):
            return settings
        usable = [each for since, each in settings.items() if not version or _release(since) <= _release(version)]
        return usable[-1] if usable else None


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d{1,9}", version)[:3]]


GENERIC = EngineProfile()
