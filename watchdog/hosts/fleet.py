"""All the hosts of a job: their pulses go to one tracker, and their evidence into one record."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from stallwatch.probes.deadline import Probing
from stallwatch.watchdog.evidence import Evidence, Process
from stallwatch.watchdog.hosts.line import Line
from stallwatch.watchdog.hosts.merging import placed
from stallwatch.watchdog.looking.gather import WATCH_DEADLINE_S
from stallwatch.watchdog.progress import Progress
from stallwatch.watchdog.tracking.beats import Heartbeat
from stallwatch.watchdog.tracking.tracker import Tracker

_JOURNEY_S = 0.8


class Fleet:
    def __init__(self, tracker: Tracker) -> None:
        self.lines: list[Line] = []
        self._tracker = tracker

    def call(self, beat: Heartbeat) -> None:
        """The front's heartbeats say where the agents are."""
        if not self.lines:
            self.lines = [Line(outpost, beat.secret) for outpost in beat.outposts]

    def feed(self, now: float) -> None:
        tracker = self._tracker
        for line in self.lines:
            host, has_spoken = line.outpost.name, bool(line.pulses)
            while line.pulses:
                pulse = line.pulses.popleft()
                for pid, beat in pulse.beats:
                    tracker.hear(pid, beat, now, host)
                for pid, counters in pulse.counters:
                    tracker.observe(pid, counters, now, host)
                if pulse.has_compiled:
                    tracker.note_movement(now)
            # If only the agent's port is blocked from the start, the job may be well.
            if has_spoken or (line.has_connected and line.host_answers()):
                tracker.note_answer(host, now)

    def start_looking(self, progress: Progress) -> Callable[[], list[Evidence]]:
        """The result waits for each host's evidence, but only so long."""
        probing = Probing(WATCH_DEADLINE_S + _JOURNEY_S)
        asked = [line for line in self.lines if line.outpost.name not in progress.silent_hosts]
        looks = {line: probing.start(line.outpost.name, line.look) for line in asked}

        def part_of(line: Line) -> Evidence:
            name, found = line.outpost.name, looks[line]() if line in looks else None
            part = found or Evidence("unseen", None, [], gaps={"stacks": probing.gaps.get(name, f"{name} is silent")})
            seen = {process.member.pid: process for process in part.processes}
            members = [member for member in progress.members if member.host == name]
            processes = [replace(seen.get(each.pid, Process(each)), member=each) for each in members]
            part = placed(replace(part, processes=processes), name, line.outpost.address)
            return replace(part, sites=[replace(part.sites[0], silent_s=progress.silent_hosts.get(name))])

        return lambda: list(map(part_of, self.lines))

    def close(self) -> None:
        for line in self.lines:
            line.close()
