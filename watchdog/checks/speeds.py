"""Judges the copies between GPUs, and the bandwidth."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from stallwatch.probes.gpus import Gpu
from stallwatch.watchdog.model.report import Check

_SLOW_SHARE = 0.5
_MAX_NAMED = 4


@dataclass(frozen=True)
class Copy:
    sender: str
    receiver: str
    is_intact: bool
    gb_per_s: float

    def __str__(self) -> str:
        return f"{self.sender} to {self.receiver}"


def judge_copies(copies: Sequence[Copy], gpus: Sequence[Gpu]) -> Check:
    """A pair is slow only beside others that are joined in the same way."""
    if broken := [str(each) for each in copies if not each.is_intact]:
        return Check("gpu-pairs", "fail", f"Data is lost on the way from {_some(broken)}.", "p2p-broken")
    uuids = {gpu.index: gpu.uuid for gpu in gpus}
    paths = {(gpu.uuid, uuids.get(link.to_index)): link.path for gpu in gpus for link in gpu.links or []}
    by_path: dict[str | None, list[Copy]] = {}
    for copy in copies:
        by_path.setdefault(paths.get((copy.sender, copy.receiver)), []).append(copy)
    slow = []
    for alike in by_path.values():
        usual = statistics.quantiles([each.gb_per_s for each in alike] * 2, n=4)[-1]  # one bad GPU slows many pairs
        slow += [f"{c} ({c.gb_per_s:.3g}, not {usual:.3g} GB/s)" for c in alike if c.gb_per_s < _SLOW_SHARE * usual]
    if slow:
        return Check("gpu-pairs", "warn", f"Slow: {_some(slow)}.")
    rates = [each.gb_per_s for each in copies]
    return Check(
        "gpu-pairs", "pass", f"{len(copies)} copies came intact, at {min(rates):.3g} to {max(rates):.3g} GB/s."
    )


def judge_bandwidth(least: float, all_reduce: float | None, copies: Sequence[Copy]) -> Check:
    rates = {str(each): each.gb_per_s for each in copies} | ({"the all-reduce": all_reduce} if all_reduce else {})
    if slow := [f"{name} ({rate:.3g} GB/s)" for name, rate in rates.items() if rate < least]:
        return Check("bandwidth", "fail", f"Below {least:g} GB/s: {_some(slow)}.")
    if all_reduce is None:
        return Check("bandwidth", "fail", f"{least:g} GB/s is required, and no all-reduce between ranks was timed.")
    return Check("bandwidth", "pass", f"The slowest is {min(rates.values()):.3g} GB/s, and {least:g} is required.")


def _some(items: Sequence[str]) -> str:
    return "; ".join(items[:_MAX_NAMED]) + f"; and {len(items) - _MAX_NAMED} more" * (len(items) > _MAX_NAMED)
