"""What a host's agent tells the watchdog each second. It holds no time, so the hosts' clocks needn't agree."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stallwatch.probes.counters import Counters
from stallwatch.watchdog.channel import Heartbeat, heartbeat_from

PULSE_S = 1.0


@dataclass(frozen=True)
class Pulse:
    beats: list[tuple[int, Heartbeat]]
    counters: list[tuple[int, Counters | None]]
    has_compiled: bool


def encode_pulse(
    beats: list[tuple[int, Heartbeat]], counters: Mapping[int, Counters | None], has_compiled: bool
) -> bytes:
    return json.dumps(Pulse(beats, list(counters.items()), has_compiled), default=vars).encode()


def pulse_from(raw: dict[str, Any]) -> Pulse:
    return Pulse(
        [(int(pid), beat) for pid, each in raw["beats"] if (beat := heartbeat_from(each))],
        [(int(pid), Counters(**each) if each else None) for pid, each in raw["counters"]],
        bool(raw["has_compiled"]),
    )
