"""The values that a shell offers. Each list is imported only when it is asked for."""

from __future__ import annotations

from collections.abc import Callable


def causes() -> list[tuple[str, str]]:
    from stallwatch.watchdog.diagnosis.causes import CATALOGUE

    return [(name, CATALOGUE[name].summary) for name in sorted(CATALOGUE)]


def stall_actions() -> list[str]:
    from stallwatch.watchdog.model.options import ON_STALL

    return list(ON_STALL)


def stages() -> list[str]:
    from stallwatch.watchdog.model.progress import STAGES

    return [f"{stage}=" for stage in STAGES]


def trials() -> list[str]:
    from stallwatch.watchdog.checks.options import TRIALS

    return list(TRIALS)


def check_devices() -> list[str]:
    from stallwatch.watchdog.checks.options import DEVICES

    return list(DEVICES)


def engine_choices(name: str) -> Callable[[], list[str]]:
    def choices() -> list[str]:
        from stallwatch.engine.config import CHOICES

        return list(CHOICES[name])

    return choices
