"""What the ranks' records of collectives show when they are lined up."""

from __future__ import annotations

from dataclasses import dataclass, field

from stallwatch.probes.source import is_standard_library, is_users
from stallwatch.probes.stacks import Frame, Guard


@dataclass(frozen=True)
class MadeCall:
    """One call of one rank."""

    operation: str
    shapes: str
    group: str
    members: list[int]
    """At most the first few."""
    number: int
    """In its group, from 1, as Flight Recorder counts."""
    frames: list[Frame] = field(default_factory=list)

    @property
    def site(self) -> Frame | None:
        """The user's innermost line, or else that of the first library outside torch."""
        callers = [frame for frame in self.frames if not is_plumbing(frame)]
        return next(filter(is_users, callers), next(iter(callers or self.frames), None))


@dataclass(frozen=True)
class Branch:
    """A guard, with where it is."""

    guard: Guard
    function: str
    file: str
    is_installed: bool = False

    @property
    def weakness(self) -> int:
        """The lower it is, the likelier the branch is to differ between ranks."""
        by_kind = 3 if self.guard.is_periodic else {"try": 1, "break": 1, "loop": 2}.get(self.guard.kind, 0)
        return by_kind if is_users(self.frame) else 4 + by_kind

    @property
    def frame(self) -> Frame:
        return Frame(self.function, self.file, self.guard.line, self.guard.source, is_installed=self.is_installed)


@dataclass(frozen=True)
class Split:
    """The first call in which some ranks differ from the rest."""

    ranks: list[int]
    peers: list[int]
    call: MadeCall | None
    """What the first of `ranks` did. None if it ended instead."""
    expected: MadeCall | None
    """What its peers did there, or what it used to do itself. None if they ended instead."""
    step: int | None = None
    last_step: int | None = None
    is_step_estimated: bool = False
    may_be_earlier: bool = False
    """One side has made more steps than the other, and whole steps pair off silently."""
    suspect_step: int | None = None
    """Then the step to which the rank came out of time, if one stands out."""
    taken: list[Branch] = field(default_factory=list)
    """The branches that lead to `call` and not to `expected`, the likeliest first."""
    missed: list[Branch] = field(default_factory=list)
    """Those that can keep a rank from `expected`."""
    is_certain: bool = False
    """The calls can't work together. Otherwise they fit, and only come from other lines."""
    is_from_own_past: bool = False
    """`expected` is what it used to do."""
    is_in_an_rpc: bool = False
    """The ranks are an engine's workers, so one without a call has only returned from its RPC."""
    is_a_tie: bool = False
    """Nothing shows which side is the odd one."""

    @property
    def is_extra(self) -> bool:
        """Whether the odd call is likelier to be the fault than the one that was left out."""
        if self.call is None or not self.missed:
            return self.call is not None
        return bool(self.taken) and self.taken[0].weakness <= self.missed[0].weakness

    @property
    def branches(self) -> list[Branch]:
        """Those that best explain it."""
        return self.taken if self.is_extra else self.missed


@dataclass(frozen=True)
class Waiter:
    """A rank whose latest call some others haven't made."""

    rank: int
    awaited: list[int]
    call: MadeCall


@dataclass(frozen=True)
class SlowRank:
    rank: int
    peers: list[int]
    own_ms: float
    """Its time in a step outside waits for other ranks."""
    peers_ms: float
    step_ms: float
    num_steps: int
    num_slow_steps: int
    late_for: MadeCall
    """The call before which it loses the most."""
    line: Frame | None = None
    """Where samples of its stack find it more often than they find a peer."""
    line_share: float = 0
    callers: list[Frame] = field(default_factory=list)
    """The user's lines that lead to `line`, innermost first."""
    is_against_its_past: bool = False
    """No peer has the same work, so `peers_ms` is what its own earlier steps suggest."""
    reasons: list[str] = field(default_factory=list)
    """What holds it back from outside, as sentences."""

    @property
    def cost(self) -> float:
        """The share of a step that it takes beyond its peers."""
        return min((self.own_ms - self.peers_ms) / self.step_ms, 1) if self.step_ms > 0 else 0


@dataclass(frozen=True)
class Lane:
    """One rank's row in the picture of ranks against steps."""

    rank: int
    first_step: int
    num_calls: list[int]
    """For each step."""


@dataclass(frozen=True)
class Lineup:
    ranks: list[int]
    """Those that have a record."""
    waiters: list[Waiter] = field(default_factory=list)
    split: Split | None = None
    slow: SlowRank | None = None
    lanes: list[Lane] = field(default_factory=list)
    idle_ranks: list[int] = field(default_factory=list)
    """Those whose collectives are all known to have ended."""

    @property
    def laggards(self) -> list[int]:
        """The ranks that others wait for, and that wait for none."""
        awaited = {rank for waiter in self.waiters for rank in waiter.awaited}
        return sorted(awaited - {waiter.rank for waiter in self.waiters})


def is_plumbing(frame: Frame) -> bool:
    """Return whether it is torch's, Python's or generated, and so may differ between ranks that do the same."""
    is_generated = "torchinductor" in frame.file or frame.file.startswith("<eval_with_key")
    return is_generated or "/torch/" in f"/{frame.file}" or is_standard_library(frame)
