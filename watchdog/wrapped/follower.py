"""Follows a job that sends no heartbeats, by its output, its processes and its port, and feeds the tracker."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from stallwatch.probes.counters import read_counters
from stallwatch.probes.deadline import abandonable
from stallwatch.watchdog.looking.roles import engine_of
from stallwatch.watchdog.options import Patience
from stallwatch.watchdog.progress import Member, Progress
from stallwatch.watchdog.tracking.beats import Heartbeat
from stallwatch.watchdog.tracking.monitor import Monitor
from stallwatch.watchdog.tracking.tracker import Service
from stallwatch.watchdog.wrapped.losses import Losses
from stallwatch.watchdog.wrapped.profiles import GENERIC, PROFILES, Profile
from stallwatch.watchdog.wrapped.scout import Look, Scout
from stallwatch.watchdog.wrapped.serving import Serving
from stallwatch.watchdog.wrapped.staging import Staging
from stallwatch.watchdog.wrapped.transcript import News, Transcript

# Stacks cost a py-spy run for each process, so they are taken often only while nothing else moves.
_STACKS_WHILE_STARTING_S = 2
_STACKS_WHILE_WORKING_S = 15
_STACKS_WHILE_SERVING_S = 60
_FIRST_MINUTE_S = 60


class Follower(Monitor):
    def __init__(self, patience: Patience, serving: Serving, pids: Callable[[], list[int]]) -> None:
        """`pids` gives the job's, top first."""
        super().__init__(patience)
        self.transcript = Transcript()
        self.losses = Losses(self.transcript)
        self.look = Look()
        self.last_blocked = Look()
        """The last look in which some process was in a blocking wait."""
        self.serving = serving
        self._named_engine: str | None = None
        self._patience = patience
        self._pids = pids
        self._scout = Scout()
        self._staging = Staging()
        self._survey: Future[Look] | None = None
        self._surveyed_at = self._sampled_at = -1e9
        self._tracked: dict[int, Member] = {}
        self._service: Service | None = None
        self._servers: set[int] = set()
        """Those that it got ready with. A client that comes later may have inherited a RANK, and is free to end."""

    @property
    def engine(self) -> str | None:
        return self._named_engine or self.transcript.engine

    @property
    def profile(self) -> Profile:
        return PROFILES.get(self.engine or "", GENERIC)

    def turn(self, news: News, exit_codes: dict[int, int], now: float) -> Progress:
        self._staging.lasts_until_the_next = self.profile.has_stages_throughout
        if self._survey and self._survey.done():
            survey, self._survey, self._surveyed_at = self._survey, None, now
            if survey.exception() is None:  # a process may end in the middle of any probe
                self._take_in(survey.result(), now)
        self._heed(news, now)
        if self.is_time_to_look(now) or exit_codes:
            self.count_heads(exit_codes, now)
        self._update_members(now)
        self._update_service(now)
        if self._survey is None and now - self._surveyed_at >= self._pause_s():
            self._survey = abandonable(self._next_survey(now))
        return replace(self.conclude(now), has_served=self.serving.has_served)

    def hear(self, pid: int, beat: Heartbeat, now: float) -> None:
        """Of our own engine's heartbeats, the stages count. Its port and its end are judged as any job's are."""
        if beat.failure:
            self.losses.note_failure(beat.failure)
        else:
            role = "rank" if beat.role == "rank" else "process"
            super().hear(pid, replace(beat, role=role, answers_http=False, has_requests=False, stopping=False), now)

    def count_heads(self, exit_codes: dict[int, int], now: float) -> None:
        for pid in self.tracker.pids():
            counters = read_counters(pid)
            if counters and counters.state != "Z":
                polls = pid in self.look.pollers
                self.tracker.observe(pid, replace(counters, read_bytes=None) if polls else counters, now)
            if counters is None or counters.state == "Z" or pid not in self.tracker.live_pids():
                code = exit_codes.get(pid, counters.exit_code if counters else None)
                member = self.tracker.member(pid, now)
                self.losses.note_departure(member, code, now, while_serving=pid in self._servers)
                self.tracker.forget(pid, now)
                self._tracked.pop(pid, None)

    def _pause_s(self) -> float:
        patience_s = self._patience.for_stage(self.progress.stage)
        if self._service and self.serving.needs_stacks and self.look.nodes and not self.look.has_fresh_stacks:
            return 0  # they may show a request, whose wait has begun already
        if self._service or self.progress.quiet_s > 2 * patience_s:
            return min(patience_s / 5, 3)
        return min(patience_s / 8, 0.75)

    def _next_survey(self, now: float) -> Callable[[], Look]:
        progress = self.progress
        if self._service:
            every_s = 0 if self.serving.needs_stacks else _STACKS_WHILE_SERVING_S
        elif progress.quiet_s > 1.5 * self._pause_s():
            every_s = 0
        else:
            is_starting = progress.stage is not None or now < _FIRST_MINUTE_S
            every_s = _STACKS_WHILE_STARTING_S if is_starting else _STACKS_WHILE_WORKING_S
        if with_stacks := now - self._sampled_at >= every_s:
            self._sampled_at = now
        with_gpus = progress.quiet_s >= self._patience.for_stage(progress.stage) / 3
        look = partial(
            self._scout.look, ranks=dict(self.transcript.ranks), with_stacks=with_stacks, with_gpus=with_gpus
        )
        ports, profile = set(self.transcript.ports), self.profile
        last_look = self.look if self.serving.service and not with_stacks else None

        def survey() -> Look:
            seen = last_look.with_fresh_sockets() if last_look and not last_look.has_grown() else look(self._pids())
            self.serving.ask(seen, profile, ports)
            return seen

        return survey

    def _take_in(self, look: Look, now: float) -> None:
        self.look = look
        if look.is_blocked:
            self.last_blocked = look
        self._named_engine = engine_of(look.nodes) or self._named_engine
        self._staging.lasts_until_the_next = self.profile.has_stages_throughout
        self._staging.see(look)
        for member in (each.member for each in look.processes):
            pid, is_top = member.pid or 0, member.pid == look.nodes[0].pid
            if (member.role != "helper" or is_top or self.serving.is_at(pid)) and _lives(pid):
                if self._tracked.get(pid) != member:
                    self.losses.note_arrival(member)
                self._tracked[pid] = member
        if self.serving.judge(look) or (look.finishes_commands and not self._service and not look.is_blocked):
            self.tracker.note_movement(now)

    def _heed(self, news: News, now: float) -> None:
        if self._service:
            moved = self.serving.hear(news)
        else:
            for mark in news.marks:
                self._staging.hear(mark)
            moved = news.counts_on or (news.chatters and not self.look.is_blocked)
        if moved:
            self.tracker.note_movement(now)

    def _update_members(self, now: float) -> None:
        members, has_entered_a_stage = self._staging.members()
        for member in members:
            if member.pid in self._tracked:
                serves = replace(member, stage="serving", done=0, unit="")
                self.tracker.infer(serves if self._service else member, now)
        if has_entered_a_stage and not self._service:
            self.tracker.note_movement(now)

    def _update_service(self, now: float) -> None:
        self._service = self.serving.service
        if self._service is None and not self.serving.expects_a_port and (pid := self.tracker.says_it_serves()):
            self._service = Service(pid, answers=True, has_requests=False)
        self._servers = (self._servers or set(self._tracked)) if self._service else set()
        self.tracker.note_service(self._service, now)


def _lives(pid: int) -> bool:
    """A look may be older than a process's end."""
    return (counters := read_counters(pid)) is not None and counters.state != "Z"
