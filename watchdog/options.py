"""The options of a watched job."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from stallwatch.watchdog.progress import STAGES

ON_STALL = ("report", "exit")


class OptionError(ValueError):
    """The message names the option and what it takes."""


@dataclass(frozen=True)
class Patience:
    """For how long a stage may show no progress."""

    default_s: float = 20
    by_stage: dict[str, float] = field(default_factory=dict)

    @classmethod
    def parse(cls, values: Iterable[str]) -> Patience:
        """Each value is `SECONDS` or `STAGE=SECONDS`, or several of them with commas between."""
        limits = {"": cls.default_s}
        for value in (part.strip() for each in values for part in each.split(",")):
            stage, _, seconds = value.rpartition("=")
            if stage and stage not in STAGES:
                raise OptionError(f"--stall-after knows no stage {stage!r}. Use one of {', '.join(STAGES)}.")
            limits[stage] = _seconds("--stall-after", seconds)
        return cls(limits.pop(""), limits)

    def for_stage(self, stage: str | None) -> float:
        return self.by_stage.get(stage or "", self.default_s)


@dataclass(frozen=True)
class WatchOptions:
    patience: Patience = field(default_factory=Patience)
    act_after_s: float = 180
    ready_timeout_s: float | None = None
    on_stall: str = "report"
    report_dir: Path | None = None
    then: str | None = None
    max_restarts: int | None = None
    on_report: str | None = None

    def __post_init__(self) -> None:
        if self.act_after_s != 0:
            _seconds("--act-after", self.act_after_s)
        if self.ready_timeout_s is not None:
            _seconds("--ready-timeout", self.ready_timeout_s)
        if self.on_stall not in ON_STALL:
            raise OptionError(f"--on-stall is {self.on_stall!r}. Use {' or '.join(ON_STALL)}.")


def _seconds(option: str, value: str | float) -> float:
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise OptionError(f"{option} is {value!r}. Use a number of seconds above 0.")
    return seconds
