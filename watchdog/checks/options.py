"""The options of a check."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from stallwatch.watchdog.model.options import OptionError, require_positive
from stallwatch.watchdog.trials.kinds import START_METHODS

TRIALS = ("gpu-pairs", "collectives", *(f"start-{method}" for method in START_METHODS), "hub", "engine")
DEVICES = ("cuda", "cpu")
MAX_RANKS = 64


@dataclass(frozen=True)
class CheckOptions:
    device: str = "cuda"
    ranks: int | None = None
    model: str | None = None
    expect_gpus: int | None = None
    min_bandwidth: float | None = None
    strict: bool = False
    timeout_s: float = 600
    stall_after_s: float | None = None
    only: tuple[str, ...] = TRIALS

    def __post_init__(self) -> None:
        if self.device not in DEVICES:
            raise OptionError(f"--device is {self.device!r}. Use cuda or cpu.")
        if self.ranks is not None and not 1 <= self.ranks <= MAX_RANKS:
            raise OptionError(f"--ranks is {self.ranks}. Use 1 to {MAX_RANKS}.")
        numbers = {
            "--expect-gpus": self.expect_gpus,
            "--min-bandwidth": self.min_bandwidth,
            "--timeout": self.timeout_s,
            "--stall-after": self.stall_after_s,
        }
        for option, value in numbers.items():
            require_positive(option, value)
        if unknown := [name for name in self.only if name not in TRIALS]:
            raise OptionError(f"--only knows no trial {unknown[0]!r}. Use {', '.join(TRIALS)}.")
        if (
            self.model is not None
            and not self.hub_repo
            and not (Path(self.model).expanduser() / "config.json").exists()
        ):
            raise OptionError(f"{self.model!r} has no config.json. Give --model a model's folder, or org/name.")

    @property
    def hub_repo(self) -> str | None:
        is_id = self.model and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.model) and not Path(self.model).exists()
        return self.model if is_id else None
