"""Rank identity: one number that is unique in the job, and the process's place on each axis of parallelism."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

AXES = ("dp", "pp", "pcp", "tp")
"""Outermost first, as vLLM numbers its ranks. `pcp` is prefill context parallelism."""
_AXIS_IN_NAME = re.compile(r"(?<!MOE_)(?<![A-Z])(DP|PP|PCP|TP)(\d{1,5})")
_NUMBER_IN_NAME = re.compile(r"(?:rank=|Worker-|stallwatch-r)(\d{1,9})")


@dataclass(frozen=True)
class RankId:
    number: int | None = None
    dp: int | None = None
    pp: int | None = None
    pcp: int | None = None
    tp: int | None = None

    @classmethod
    def in_name(cls, name: str) -> RankId:
        """From a process title or log prefix, such as `VLLM::Worker_PP1_TP0`."""
        number = _NUMBER_IN_NAME.search(name)
        axes = {axis.lower(): int(value) for axis, value in _AXIS_IN_NAME.findall(name)}
        return cls(int(number[1]) if number else None, **axes)

    @property
    def axes(self) -> dict[str, int]:
        return {axis: value for axis in AXES if (value := getattr(self, axis)) is not None}

    def __or__(self, other: RankId) -> RankId:
        """With its gaps filled from `other`."""
        return replace(other, number=other.number if self.number is None else self.number, **self.axes)


class RankLayout:
    """The size of each axis: as the job states it, or else as far as its ranks show."""

    def __init__(self, ranks: Iterable[RankId], stated_sizes: Mapping[str, int], tp_may_span_dp: bool = False) -> None:
        seen = set(ranks)
        self._sizes = {
            axis: max(stated_sizes.get(axis, 1), 1, *(each.axes.get(axis, 0) + 1 for each in seen)) for axis in AXES
        }
        pairs = {(each.dp, each.tp) for each in seen if each.dp is not None}
        distinct_tp = {tp for _, tp in pairs if tp is not None}
        self._tp_spans_dp = tp_may_span_dp and len(distinct_tp) == len(pairs)

    def number(self, rank: RankId) -> int | None:
        """A stated number is global, unless the process belongs to a replica and has no other axis."""
        if not rank.axes:
            return rank.number
        number = 0
        for axis in AXES[self._tp_spans_dp :]:
            number = number * self._sizes[axis] + rank.axes.get(axis, 0)
        if rank.axes.keys() == {"dp"} and (rank.number or 0) < number:
            return number + (rank.number or 0)
        return max(number, rank.number or 0)
