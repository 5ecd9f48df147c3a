"""What a job's log lines say together: how far it got, and which of them still matter."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from stallwatch.watchdog.engines import PROFILES, layout_of, profile_of, role_in_title
from stallwatch.watchdog.logs import markers
from stallwatch.watchdog.logs.markers import MARKERS, STAGE_ORDER
from stallwatch.watchdog.logs.phrases import Vocabulary, spaced, words_of
from stallwatch.watchdog.logs.prefixes import Line, parse_line

_MIN_WRAP_WIDTH = 40
_MAX_WRAPS = 5
_NUMBER = r"(\d{1,12}(?:\.\d{1,20})?)"
_THROUGHPUT = re.compile(
    rf"prompt throughput: ?{_NUMBER}.{{0,40}}?throughput: ?{_NUMBER}.{{0,40}}?Running: ?{_NUMBER}"
    rf"(?:.{{0,60}}?(?:Waiting|Pending): ?{_NUMBER})?(?:.{{0,80}}?cache usage: ?{_NUMBER})?"
)
_EXCEPTION = re.compile(r"\s*(?:\w+\.)*(?:\w*(?:Error|Exception|Exit)|KeyboardInterrupt|BdbQuit)(?::|\s*$)")


@dataclass(frozen=True)
class Entry:
    place: int
    line: Line
    phrases: frozenset[str]
    """Those of the vocabulary that it has."""
    words: bytes
    is_joined: bool = False
    """Made of several lines that seem to be one, wrapped."""

    @property
    def message(self) -> str:
        return self.line.message

    def has(self, phrases: Iterable[str]) -> bool:
        return not self.phrases.isdisjoint(phrases)

    @property
    def stage(self) -> str | None:
        found = [MARKERS.stage_of[phrase] for phrase in self.phrases if phrase in MARKERS.stage_of]
        return min(found, key=STAGE_ORDER.index, default=None)

    @property
    def quote(self) -> str:
        message = " ".join(self.message.split())
        speaker = f"rank {self.line.rank} in " if self.line.rank is not None else ""
        return f'"{message[:240]}{"..." * (len(message) > 240)}" ({speaker}{self.line.source.rpartition("/")[2]})'


@dataclass(frozen=True)
class Throughput:
    entry: Entry
    prompt_rate: float
    generation_rate: float
    num_running: float
    num_waiting: float
    cache_percent: float


class ParsedLog:
    """`current` leaves out history, which a later successful start or later tokens have overtaken."""

    def __init__(self, logs: Mapping[str, Sequence[str]], vocabulary: Vocabulary) -> None:
        self.entries: list[Entry] = []
        for source, texts in logs.items():
            begin = len(self.entries)
            self.entries += _entries([parse_line(text, source) for text in texts], vocabulary, begin)
        self.engine = self._engine()
        self.configuration = "\n".join(entry.message for entry in self.entries if entry.stage in ("import", "spawn"))
        self.layout = layout_of(self.engine, (entry.line.rank_id for entry in self.entries), self.configuration)
        self.entries = [replace(e, line=replace(e.line, rank=self._rank_of(e.line))) for e in self.entries]
        self.this_run: list[Entry] = []
        self.current: list[Entry] = []
        self.ready: Entry | None = None
        self.was_shut_down = False
        for source in logs:
            self._take_in([entry for entry in self.entries if entry.line.source == source])

    def find(self, *phrases: str) -> list[Entry]:
        return [entry for entry in self.current if entry.has(phrases)]

    def ever(self, *phrases: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.has(phrases)]

    @cached_property
    def ranks_by_pid(self) -> dict[int, int]:
        return {e.line.pid: e.line.rank for e in self.this_run if e.line.pid and e.line.rank is not None}

    @cached_property
    def last_marker(self) -> Entry | None:
        return next((entry for entry in reversed(self.this_run) if entry.stage), None)

    @property
    def stage(self) -> str | None:
        if self.ready:
            return "serving"
        return self.last_marker.stage if self.last_marker else None

    @cached_property
    def throughput(self) -> list[Throughput]:
        """People cut these long lines short, so what is missing from their end counts as zero."""
        wrapped = {entry.place - 1 for entry in self.this_run if entry.is_joined and entry.has(markers.THROUGHPUT)}
        lines = (entry for entry in self.this_run if entry.has(markers.THROUGHPUT) and entry.place not in wrapped)
        found = ((entry, _THROUGHPUT.search(entry.message)) for entry in lines)
        return [Throughput(entry, *map(float, numbers.groups("0"))) for entry, numbers in found if numbers]

    def has_passed(self, entry: Entry, stage: str | None) -> bool:
        """Whether the job went on to a later stage after a line that was printed in `stage`."""
        same_source = [each for each in self.this_run if each.stage and each.line.source == entry.line.source]
        before = [each.stage for each in same_source if each.place <= entry.place]
        reached = max(STAGE_ORDER.index(each) for each in (stage, *before[-1:], STAGE_ORDER[0]) if each in STAGE_ORDER)
        return any(each.place > entry.place and STAGE_ORDER.index(each.stage or "") > reached for each in same_source)

    @cached_property
    def failure(self) -> Entry | None:
        """The first sign that a process died or raised, of those that the job didn't get over."""
        for entry in self.current:
            if entry.has(MARKERS.deaths + MARKERS.failures + markers.ANYBODYS_DEATHS):
                return entry
            if entry.has([markers.TRACEBACK]) and entry.line.level != "WARNING":
                error = self.exception_after(entry)
                went_on = any(each.stage and each.place > entry.place for each in self._after(entry))
                if not (went_on or self.ready or (error and error.has(["KeyboardInterrupt"]))):
                    return entry
        return None

    def exception_after(self, entry: Entry) -> Entry | None:
        return next((each for each in self._after(entry) if _EXCEPTION.match(each.message)), None)

    def _after(self, entry: Entry) -> Iterator[Entry]:
        """The same process's later lines."""
        speaker = entry.line.source, entry.line.pid
        return (
            each for each in self.current if each.place > entry.place and (each.line.source, each.line.pid) == speaker
        )

    def _engine(self) -> str | None:
        named = next((name for name, engine in PROFILES.items() if self.ever(*engine.log_names)), None)
        by_prefix = {entry.line.engine for entry in self.entries}
        return named or next((name for name in PROFILES if name in by_prefix), None)

    def _rank_of(self, line: Line) -> int | None:
        """An engine core carries its replica's number, but is a rank only if it says so."""
        is_rank = line.rank_id.number is not None or role_in_title(line.process_name) in (None, "worker")
        return self.layout.number(line.rank_id) if is_rank else None

    def _take_in(self, entries: list[Entry]) -> None:
        ready_signs = MARKERS.ready + (() if profile_of(self.engine).warms_up_after_listening else markers.HTTP_IS_UP)
        began = _last_place(entries, MARKERS.banners)
        readies = [each for each in entries if each.has(ready_signs) or each.stage == "serving"]
        tokens = [each.place for each in entries if shows_tokens(each)]
        # The last count of tokens can follow the crash that ended them, so it proves nothing.
        overtaken = max([_last_place(entries, ready_signs), *tokens[-2:-1]])
        if readies and readies[-1].place >= began:
            self.ready = readies[-1]
            endings = [
                each.place for each in entries if each.has(MARKERS.shutdown) and each.place > max(overtaken, began)
            ]
            if endings:  # errors in an orderly shutdown are its aftermath
                self.was_shut_down = True
                entries = [each for each in entries if each.place < endings[0]]
        self.this_run += [each for each in entries if each.place >= began]
        self.current += [each for each in entries if each.place >= overtaken]


def _last_place(entries: list[Entry], phrases: Iterable[str]) -> int:
    return max((entry.place for entry in entries if entry.has(phrases)), default=-1)


def shows_tokens(entry: Entry) -> bool:
    labels = "|".join(filter(None, (each.token_rate_pattern for each in PROFILES.values())))
    rate = re.search(rf"(?:{labels}): ?{_NUMBER}", entry.message) if entry.stage == "serving" else None
    return rate is not None and not entry.is_joined and float(rate[1]) > 0


def _entries(lines: list[Line], vocabulary: Vocabulary, first_place: int) -> list[Entry]:
    def read(line: Line) -> tuple[frozenset[str], bytes]:
        words = words_of(f"{line.process_name} {line.level or ''} {line.message}")
        return frozenset(vocabulary.found_in(words)), spaced(words)

    singles = [read(line) for line in lines]
    margin = min((len(line.message) - len(line.message.lstrip()) for line in lines), default=0)
    entries: list[Entry] = []
    count = 0
    for index, line in enumerate(lines):
        entries.append(Entry(first_place + len(entries), line, *singles[index]))
        if not count or line.pid:  # only the first part of a wrapped line says who wrote it
            head = line
        count = _count_continuations(lines, index, margin)
        # A wrap may fall between words or within one. A join counts only for a phrase that no later part has.
        for joint in (" ", "") if count else ():
            parts = [each.message for each in lines[index : index + count + 1]]
            joined = replace(head, message=joint.join(parts))
            phrases, words = read(joined)
            phrases -= singles[index][0] | read(replace(line, message=joint.join(parts[1:])))[0]
            if phrases:
                entries.append(Entry(first_place + len(entries), joined, phrases, words, is_joined=True))
                break
    return entries


def _count_continuations(lines: list[Line], index: int, margin: int) -> int:
    count = 0
    while count < _MAX_WRAPS and index + count + 1 < len(lines):
        line, following = lines[index + count], lines[index + count + 1]
        has_header = line.level is not None or (line.time_s is not None and following.time_s is None)
        is_full = has_header or len(line.message.strip()) >= _MIN_WRAP_WIDTH
        if not is_full or following.level is not None or following.message.startswith("  ", margin):
            break
        count += 1
    return count
