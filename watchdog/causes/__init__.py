"""The catalogue of causes. Each has one home: its id, explanation, matcher and fixes."""

from __future__ import annotations

from stallwatch.watchdog.causes import collectives, downloads, processes
from stallwatch.watchdog.causes.cause import Cause

CATALOGUE: dict[str, Cause] = {
    cause.id: cause
    for module in (processes, downloads, collectives)
    for cause in vars(module).values()
    if isinstance(cause, Cause)
}
