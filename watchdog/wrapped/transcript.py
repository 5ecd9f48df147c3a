"""Reads a job's output as it comes: who is which rank, which stage begins, and whether a line means work."""

from __future__ import annotations

import re
from collections import OrderedDict
from dataclasses import dataclass, field

from stallwatch.watchdog.causes import vocabulary
from stallwatch.watchdog.logs import signs
from stallwatch.watchdog.logs.decoding import LineBuffer
from stallwatch.watchdog.logs.prefixes import parse_line
from stallwatch.watchdog.logs.sifting import Sieve, as_texts, sift
from stallwatch.watchdog.logs.story import Entry, Story, shows_tokens

_MAX_LINE_BYTES = 16 * 1024
_MAX_LINES_A_TURN = 200
_MAX_REMEMBERED = 2000
_MAX_PORTS = 8
_WAITING = re.compile(
    r"(?i)\b(wait|retry|retri|still|attempt|timed out|timeout|no available|not ready|heartbeat|alive|stuck|hang)"
    r"|\b(GET|HEAD) /"
)
_GAUGES = re.compile(r"(?i)\bthroughput\b")  # engines print theirs on a timer
_STEP = r"\b(step|epoch|iter\w*|batch|shard|layer)\W{0,12}\d+"
# A number is tried from its start alone, or a long one would take cubic time.
_TIME = re.compile(
    r"(?<![\d:.,-])[\d:.,-]*\d:\d[\d:.,]*"
    r"|(?<!\d)\d[\d.]{0,30} ?(m?s|secs?|seconds?|min\w*)\b"
    r"|(?<![\d.?])[\d.?]+ ?([^\W\d]\w{0,20})?/(s|it)\b"
)
_COUNT = re.compile(rf"(?i)\d ?(/|of) ?\d|\d ?%|{_STEP}")
_DEATHS = tuple(sign for sign in signs.DEATHS + signs.ENGINE_DEATHS if sign not in signs.ANYBODYS_DEATHS)
_OWN_ADDRESS = re.compile(r"(?i)\b(running|listening|serving|server|started)\b.{0,60}?https?://\S{1,100}?:(\d{2,5})\b")


@dataclass
class News:
    marks: list[Entry] = field(default_factory=list)
    """The lines that begin a stage."""
    counts_on: bool = False
    """A count of finished work has changed."""
    chatters: bool = False
    """It says something new, which a thread beside a hung one may do too."""
    serves: bool = False


class Transcript:
    def __init__(self) -> None:
        self.engine: str | None = None
        self.ranks: dict[int, int] = {}
        """By pid."""
        self.ports: set[int] = set()
        self.death: Entry | None = None
        self.is_shutting_down = False
        self._sieves: dict[str, Sieve] = {}
        self._buffers: dict[tuple[str, int], LineBuffer] = {}
        self._said: OrderedDict[int, None] = OrderedDict()

    def logs(self) -> dict[str, list[str]]:
        logs = {source: sieve.lines() for source, sieve in self._sieves.items()}
        for (source, _), buffer in self._buffers.items():
            logs[source] += sift([buffer.unfinished], vocabulary())
        return logs

    def take(self, source: str, stream: int, data: bytes, news: News) -> None:
        if not data:
            return
        sieve = self._sieves.setdefault(source, Sieve(vocabulary()))
        buffer = self._buffers.setdefault((source, stream), LineBuffer(_MAX_LINE_BYTES))
        whole = buffer.add(data)
        telling = sieve.add(whole)
        # A progress bar's newest state has no line end yet.
        last_lines = sift([b"\n".join(whole.rsplit(b"\n", 8)[-8:]) + b"\n" + buffer.unfinished], vocabulary())
        for text in last_lines:
            self._weigh(parse_line(text, source).message[:500], news)
        half = _MAX_LINES_A_TURN // 2
        story = Story({source: as_texts(telling[:half] + telling[half:][-half:])}, vocabulary())
        self.engine = self.engine or story.engine
        for entry in story.entries:
            self._heed(entry, news)

    def _heed(self, entry: Entry, news: News) -> None:
        line = entry.line
        if line.pid and line.rank is not None and len(self.ranks) < _MAX_REMEMBERED:
            self.ranks.setdefault(line.pid, line.rank)
        if entry.stage == "serving":
            news.serves |= shows_tokens(entry) or "throughput" not in entry.message
        elif entry.stage:
            news.marks.append(entry)
        if entry.has(_DEATHS) and not self.is_shutting_down:
            self.death = self.death or entry
        self.is_shutting_down |= entry.has(signs.SHUTDOWN)
        self._note_address(entry.message[:500])

    def _note_address(self, message: str) -> None:
        if (address := _OWN_ADDRESS.search(message)) and len(self.ports) < _MAX_PORTS:
            self.ports.add(int(address[2]))

    def _weigh(self, message: str, news: News) -> None:
        self._note_address(message)
        gist = _TIME.sub("", message)
        if _GAUGES.search(message):
            gist = " ".join(step[0] for step in re.finditer(_STEP, message, re.IGNORECASE))
        if not gist or _WAITING.search(message) or (key := hash(gist)) in self._said:
            return
        self._said[key] = None
        if len(self._said) > _MAX_REMEMBERED:
            self._said.popitem(last=False)
        news.chatters = True
        news.counts_on |= bool(_COUNT.search(gist))
