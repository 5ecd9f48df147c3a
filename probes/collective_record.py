"""One rank's record of collectives, and how it is built from Flight Recorder's entries and our own."""

from __future__ import annotations

import functools
import json
import math
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from stallwatch.probes.stacks import Frame

ANY_RANK = -1
UNKNOWN_CALL = -1
_MAX_GAP = 100
_MAX_DEPTH = 60
_MAX_SHAPES = 4
_MAX_RANKS = 1 << 20
_PLAIN_GROUP = re.compile(r"steps|graphs|(\d{1,9}|[a-z_]{1,12})(:\d{1,9}){1,2}|\d{1,9}")
_POINT_TO_POINT = re.compile(r"(send|recv) (\d{1,7})(?:->|<-)(\d{1,7})")

StreamKind = Literal["collective", "channel"]


@dataclass(frozen=True)
class Call:
    """A kind of call, which a rank may have made many times."""

    operation: str
    shapes: str
    dtype: str
    size: int
    """The number of elements in its input."""
    stack: int


@dataclass(frozen=True)
class Stream:
    """A rank's calls that pair off with those of the same other ranks, in their order."""

    kind: StreamKind
    """A channel has the sends from its first member to its second, and that one's receives."""
    group: str
    members: list[int]
    first: int
    """How many calls came before the oldest that is kept."""
    calls: list[int] = field(default_factory=list)
    """Indices into the record's `calls`."""
    times_us: list[int] = field(default_factory=list)
    num_finished: int = 0
    """How many calls since the start are known to have ended."""

    @property
    def end(self) -> int:
        return self.first + len(self.calls)


@dataclass(frozen=True)
class Rpcs:
    """How far a worker has come with the calls that its engine makes to all of them."""

    workers: list[int]
    num_begun: int
    num_returned: int

    def has_left_behind(self, other: Rpcs) -> bool:
        """Return whether this worker has returned from the RPC that the other is still in."""
        return self.workers == other.workers and self.num_returned >= other.num_begun > other.num_returned


@dataclass(frozen=True)
class RankRecord:
    rank: int
    streams: list[Stream]
    calls: list[Call]
    stacks: list[list[int]]
    """Indices into `frames`, innermost first."""
    frames: list[Frame]
    is_current: bool = True
    """It holds the rank's latest call. Otherwise the rank may have gone on."""
    ending: Literal["finished", "failed"] | None = None
    """How the rank has left its default group, if it has."""
    rpcs: Rpcs | None = None

    def will_not_come_for(self, waiter: RankRecord) -> bool:
        """Return whether this rank is done with the work in which the other still waits for it."""
        return self.ending == "finished" or bool(self.rpcs and waiter.rpcs and self.rpcs.has_left_behind(waiter.rpcs))

    @property
    def last_call_us(self) -> int:
        return max((stream.times_us[-1] for stream in self.streams), default=0)

    def frames_of(self, call: Call) -> list[Frame]:
        return [self.frames[index] for index in self.stacks[call.stack]]


class RecordBuilder:
    """Its input may be any file's content. What doesn't fit raises one of `MALFORMED`."""

    def __init__(self, rank: int, first_rank: int = 0) -> None:
        """`first_rank` is our number for torch's rank 0. Separate worlds number their ranks alike."""
        self._rank = rank
        self._first_rank = first_rank
        self._streams: dict[tuple[str, str, tuple[int, ...]], Stream] = {}
        self._num_finished: dict[tuple[str, str, tuple[int, ...]], int] = {}
        self._calls: dict[tuple[str, str, str, int, int], int] = {}
        self._stacks: dict[tuple[int, ...], int] = {}
        self._frames: dict[tuple[str, str, int], int] = {}
        self._rpcs: Rpcs | None = None

    def add_dump(self, dump: Mapping[str, Any], groups: Mapping[str, Sequence[int]], with_channels: bool) -> None:
        """Add a dump's entries. A group whose ranks are stated nowhere gets none."""
        entries = dump.get("entries", [])
        members = {name: _ranks_in(config.get("ranks", "[]")) for name, config in dump.get("pg_config", {}).items()}
        members |= {name: tuple(ranks) for name, ranks in groups.items()}
        # Sends have no numbers that their peers share, so they can be counted only from the start.
        with_channels &= bool(entries) and entries[0].get("record_id") == 0
        known: dict[object, int] = {}
        keys: dict[str, tuple[str, str, tuple[int, ...]]] = {}
        for entry in entries:
            name, frames = entry["process_group"][0], entry.get("frames", ())
            sizes, dtypes = entry.get("input_sizes", ()), entry.get("input_dtypes", ())
            look = entry["profiling_name"], str(sizes), *dtypes[:1], *map(id, frames)  # a pickle shares equal frames
            if (call := known.get(look)) is None:
                stack = [(frame["name"], frame["filename"], frame["line"]) for frame in frames]
                operation = entry["profiling_name"].rpartition(":")[2].partition(" ")[0]
                call = known[look] = self._call(operation, sizes, dtypes[0] if dtypes else "", self._stack(stack))
            time_ns = entry.get("time_created_ns", 0)
            if not entry.get("is_p2p"):
                if name not in keys:
                    keys[name] = self._key("collective", name, members.get(name, ()))
                number = entry.get("collective_seq_id", entry.get("seq_id"))
                self._add(keys[name], number - 1, call, time_ns)
                if entry.get("retired") or entry.get("state") == "completed":
                    self._num_finished[keys[name]] = int(number)
            elif with_channels and (found := _POINT_TO_POINT.search(entry["profiling_name"])) and members.get(name):
                ends = [members[name][int(number)] for number in found.groups()[1:]]
                key = self._key("channel", name, ends if found[1] == "send" else ends[::-1])
                self._add(key, self._streams[key].end if key in self._streams else 0, call, time_ns)

    def add_own(self, calls: Iterable[Sequence[Any]], stacks: Sequence[Sequence[Sequence[Any]]]) -> None:
        """Add what our hooks have noted."""
        stack_of = functools.cache(lambda number: self._stack(stacks[number]))
        key_of = functools.cache(self._key)
        call_of = functools.cache(lambda name, shape, dtype, stack: self._call(name, [shape], dtype, stack_of(stack)))
        for stream, count, operation, shape, dtype, stack, time_ns in calls:
            self._add(key_of(*stream), count, call_of(operation, shape, dtype, stack), time_ns)

    def add_rpcs(self, workers: Sequence[int], num_begun: int, num_returned: int) -> None:
        if workers:
            self._rpcs = Rpcs(list(_shifted(tuple(workers), self._first_rank)), int(num_begun), int(num_returned))

    def build(self, is_current: bool = True, ending: Literal["finished", "failed"] | None = None) -> RankRecord:
        streams = [
            Stream(own.kind, own.group, own.members, own.first, own.calls, own.times_us, self._num_finished.get(key, 0))
            for key, own in self._streams.items()
        ]
        calls = [Call(*fields) for fields in self._calls]
        frames = [Frame(*fields) for fields in self._frames]
        stacks = list(map(list, self._stacks))
        return RankRecord(self._rank, streams, calls, stacks, frames, is_current, ending, self._rpcs)

    def _key(self, kind: str, group: str, members: Sequence[int]) -> tuple[str, str, tuple[int, ...]]:
        """A job may name a group as it likes, so an unusual name is replaced by its checksum."""
        name = group if _PLAIN_GROUP.fullmatch(group) else str(zlib.crc32(group.encode(errors="replace")) % 10**9)
        return kind, name, _shifted(tuple(members), self._first_rank)

    def _add(self, key: tuple[str, str, tuple[int, ...]], position: int, call: int, time_ns: int) -> None:
        stream = self._streams.get(key)
        gap = position - stream.first - len(stream.calls) if stream else 0
        if gap == -1:  # the parts of a coalesced call share a number
            return
        if stream is None or not 0 <= gap <= _MAX_GAP:  # a group was made anew under its old name
            kind: StreamKind = "channel" if key[0] == "channel" else "collective"
            stream = self._streams[key] = Stream(kind, key[1], _shared_list(key[2]), int(position))
            self._num_finished.pop(key, None)
        elif gap:
            stream.calls.extend([UNKNOWN_CALL] * gap)
            stream.times_us.extend(stream.times_us[-1:] * gap)
        stream.calls.append(call)
        stream.times_us.append(int(time_ns) // 1000)

    def _call(self, operation: str, shapes: Sequence[Sequence[int]], dtype: str, stack: int) -> int:
        shapes = [list(map(int, shape)) for shape in shapes]
        size = min(sum(map(math.prod, shapes)), 1 << 62)
        text = " ".join(map(str, shapes[:_MAX_SHAPES]))[:100]
        fields = _name(operation), text, _name(dtype.removeprefix("torch.")), size, stack
        return self._calls.setdefault(fields, len(self._calls))

    def _stack(self, frames: Sequence[Sequence[Any]]) -> int:
        places = [(name[:200], file[:500], int(line)) for name, file, line in frames[:_MAX_DEPTH]]
        theirs = [place for place in places if "/watchdog/engine_hooks/" not in place[1]]
        stack = tuple(self._frames.setdefault(place, len(self._frames)) for place in theirs)
        return self._stacks.setdefault(stack, len(self._stacks))


MALFORMED = (ArithmeticError, AttributeError, LookupError, MemoryError, RecursionError, TypeError, ValueError)


def _name(text: str) -> str:
    return text if re.fullmatch(r"\w{0,40}", text, re.ASCII) else "other"


def _ranks_in(listed: str | Sequence[int]) -> tuple[int, ...]:
    return _parse_ranks(listed) if isinstance(listed, str) else tuple(listed)


# Each of a large job's ranks lists all the others. These keep one copy.
@functools.lru_cache(1024)
def _parse_ranks(text: str) -> tuple[int, ...]:
    return tuple(json.loads(text))


@functools.lru_cache(1024)
def _shifted(members: tuple[int, ...], first_rank: int) -> tuple[int, ...]:
    if not all(type(rank) is int and ANY_RANK <= rank < _MAX_RANKS for rank in members):
        raise ValueError("a group's ranks are no numbers")
    return tuple(rank if rank == ANY_RANK else rank + first_rank for rank in members)


@functools.lru_cache(1024)
def _shared_list(members: tuple[int, ...]) -> list[int]:
    return list(members)
