"""Reads what a trial's processes report, and passes it on to the tracker as heartbeats."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import IO, Any

from stallwatch.watchdog.model.progress import Failure
from stallwatch.watchdog.monitor.messages import Heartbeat, StageCount
from stallwatch.watchdog.monitor.tracker import Tracker


class Events:
    def __init__(self, file: IO[bytes], tracker: Tracker, num_finishers: int) -> None:
        self.unable: str | None = None
        self.doing: str | None = None
        self._file = file
        self._tracker = tracker
        self._num_finishers = num_finishers
        self._unfinished_line = b""
        self._beats: dict[int, Heartbeat] = {}
        self._results: dict[str, dict[int, dict[str, Any]]] = {}

    @property
    def results(self) -> dict[str, list[dict[str, Any]]]:
        """Of the steps that all have finished."""
        return {step: list(each.values()) for step, each in self._results.items() if len(each) >= self._num_finishers}

    def take_in(self, now: float) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + self._file.read()).split(b"\n")
        for event in map(json.loads, lines):
            pid, rank = event["pid"], event["rank"]
            before = self._beats.get(
                pid, Heartbeat(0, [StageCount("spawn")], "process" if rank is None else "rank", rank)
            )
            beat = replace(before, work=before.work + 1, facts=before.facts | event.get("facts", {}))
            if "stage" in event:
                beat = replace(beat, stages=[StageCount(event["stage"])] if event["stage"] else [])
            if "failure" in event:
                beat = replace(beat, failure=Failure(event["failure"], rank=rank))
            if "finished" in event:
                self._results.setdefault(event["finished"], {})[pid] = event["result"]
            self.unable, self.doing = event.get("unable", self.unable), event.get("doing", self.doing)
            self._beats[pid] = beat
            self._tracker.on_heartbeat(pid, beat, now)
