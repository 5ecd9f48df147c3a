"""Shows on stderr what the watchdog sees: live on a terminal, as plain lines anywhere else."""

from __future__ import annotations

import os

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from stallwatch.cli.stages import StageLines, live_table, time_spent
from stallwatch.cli.verdict import labelled, plain, verdict_screen
from stallwatch.watchdog.errands import Errands
from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.progress import Progress
from stallwatch.watchdog.report import Report

_WIDTH_IN_A_PIPE = 120


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would exit; a server shouldn't end because its log reader did


class Terminal:
    """All writing is done by errands, so a blocked terminal can't block the watchdog."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._console = _Console(stderr=True, highlight=False, width=None if os.isatty(2) else _WIDTH_IN_A_PIPE)
        self._errands = Errands()
        self._lines = StageLines()
        self._progress: Progress | None = None
        self._live: Live | None = None
        if os.isatty(2) and not self._console.is_dumb_terminal:
            self._live = Live(
                console=self._console, get_renderable=self._live_table, transient=True, redirect_stdout=False
            )
            self._errands.add(self._live.start)

    def starting(self, progress: Progress) -> None:
        self._progress = progress
        if self._live is None:
            for line in self._lines.news(progress):
                self.note(line)

    def ready(self, progress: Progress) -> None:
        self._stop_live()
        self._say(plain(f"stallwatch: Ready in {progress.elapsed_s:.1f} s at {self._url}/v1", "bold green"))
        details = {"Engine": progress.fact("summary") or "", "Start-up": time_spent(progress)}
        table = labelled({label: [plain(text)] for label, text in details.items()})
        self._errands.add(lambda: self._print_unpadded(table))

    def incident(self, report: Report, evidence: Evidence, whereabouts: str) -> None:
        self._errands.add(lambda: self._print_unpadded(verdict_screen(report, evidence)))
        self._say(Text.assemble(("  Bundle", "bold"), "  ", plain(whereabouts)))  # unwrapped, to be copied

    def note(self, text: str) -> None:
        self._say(plain(f"stallwatch: {text}"))

    def error(self, text: str) -> None:
        self._stop_live()
        self._say(Text.assemble(("stallwatch: error: ", "bold red"), plain(text)))

    def job_output(self, fd: int, data: bytes) -> None:
        if self._live and self._live.is_started and os.isatty(fd):
            self._console.print(Text.from_ansi(data.decode(errors="replace").rstrip("\n")), soft_wrap=True)
        else:
            while data:
                data = data[os.write(fd, data) :]

    def close(self) -> None:
        self._stop_live()
        self._errands.finish(timeout_s=2)

    def _live_table(self) -> RenderableType:
        return live_table(self._progress) if self._progress else ""

    def _stop_live(self) -> None:
        if self._live:
            self._errands.add(self._live.stop)

    def _print_unpadded(self, table: RenderableType) -> None:
        """Trailing spaces would follow the text into logs and bug reports."""
        lines = [
            Text.assemble(*((segment.text, segment.style or "") for segment in line))
            for line in self._console.render_lines(table, pad=False)
        ]
        for line in lines:
            line.rstrip()
        self._console.print(Text("\n").join(lines), soft_wrap=True)

    def _say(self, text: Text) -> None:
        self._errands.add(lambda: self._console.print(text, soft_wrap=True))
