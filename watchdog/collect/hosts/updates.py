"""What a host's agent tells the watchdog each second. It holds no time, so the hosts' clocks needn't agree.

Most heartbeats differ from the one before only in two counts, and then only those travel. So each connection has
a writer and a reader of its own.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stallwatch.probes.counters import Counters
from stallwatch.watchdog.monitor.messages import Heartbeat, StageCount, heartbeat_from

UPDATE_INTERVAL_S = 1.0


@dataclass(frozen=True)
class Update:
    beats: list[tuple[int, Heartbeat]]
    counters: list[tuple[int, Counters | None]]
    has_compiled: bool


class UpdateWriter:
    def __init__(self) -> None:
        self._logged: dict[int, Heartbeat] = {}

    def write(
        self, beats: list[tuple[int, Heartbeat]], counters: Mapping[int, Counters | None], has_compiled: bool
    ) -> bytes:
        changes: list[tuple[int, object]] = []
        for pid, beat in beats:
            before, self._logged[pid] = self._logged.get(pid), beat
            if beat != before:
                counts = (beat.work, beat.stages[-1].done) if beat.stages else None
                is_a_tick = before and before.stages and counts and _advanced(before, *counts) == beat
                changes.append((pid, counts if is_a_tick else beat))
        readings = [(pid, each and list(vars(each).values())) for pid, each in counters.items()]
        return json.dumps({"beats": changes, "counters": readings, "has_compiled": has_compiled}, default=vars).encode()


class UpdateReader:
    def __init__(self) -> None:
        self._heard: dict[int, Heartbeat] = {}

    def read(self, raw: dict[str, Any]) -> Update:
        beats = []
        for pid, changes in raw["beats"]:
            if beat := _advanced(self._heard[pid], *changes) if isinstance(changes, list) else heartbeat_from(changes):
                self._heard[pid] = beat
                beats.append((int(pid), beat))
        counters = [(int(pid), Counters(*each) if each else None) for pid, each in raw["counters"]]
        return Update(beats, counters, bool(raw["has_compiled"]))


def _advanced(beat: Heartbeat, work: int, done: float) -> Heartbeat:
    *outer, current = beat.stages
    stages = [*outer, StageCount(current.name, done, current.total, current.unit)]
    return Heartbeat(work, stages, beat.role, beat.rank, beat.facts)
