"""Renders a check: a row for each result as it comes, a live line for what runs, and the verdict."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping

from rich.console import RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from stallwatch.cli.display.verdict import fix_text, labelled, plain, print_unpadded, wide_console
from stallwatch.watchdog.model.report import Attempt, Check, Report
from stallwatch.watchdog.output.background_writer import BackgroundWriter
from stallwatch.watchdog.output.sections import attempt_result, headline

_STYLES = {"pass": "green", "warn": "bold yellow", "fail": "bold red", "skip": "dim"}
_MAX_FIXES = 4
_MAX_DETAIL = 600


class Checklist:
    """All writing is done by errands, so a blocked terminal can't block the check."""

    def __init__(self, stderr: bool) -> None:
        self._console = wide_console(stderr)
        self._errands = BackgroundWriter()
        self._doing = "", time.monotonic()
        self._searching: set[str] = set()
        self._live: Live | None = None
        if os.isatty(2 if stderr else 1) and not self._console.is_dumb_terminal:
            self._live = Live(console=self._console, get_renderable=self._line, transient=True, redirect_stdout=False)
            self._errands.add(self._live.start)

    def started(self, what: str) -> None:
        self._doing = what, time.monotonic()

    def checked(self, check: Check) -> None:
        detail = plain(check.detail[:_MAX_DETAIL], "dim" if check.status == "skip" else "")
        self._print(_row(Text(check.status, _STYLES[check.status]), check.name, detail))

    def attempted(self, attempt: Attempt) -> None:
        if attempt.passed is False:
            self._searching.add(attempt.trial)
        if attempt.trial in self._searching:
            self._print(_row(Text("try", "cyan"), attempt.trial, plain(attempt_result(attempt), "cyan")))

    def conclude(self, report: Report, whereabouts: Mapping[str, str]) -> None:
        self._stop_live()
        title = plain(f"stallwatch: {headline(report)}", "bold green" if report.verdict == "ready" else "bold red")
        sections = {"Checks": [plain(report.summary.partition(". ")[0].rstrip("."))]}
        sections["Failed"] = [plain(", ".join(failed))] if (failed := _names(report, "fail")) else []
        sections["Warned"] = [plain(", ".join(warned))] if (warned := _names(report, "warn")) else []
        causes = {finding.cause for finding in report.findings}
        unexplained = [check for check in report.checks if check.status == "fail" and check.cause not in causes]
        sections["Why"] = [plain(check.detail[:_MAX_DETAIL]) for check in unexplained[:1]]  # its row has scrolled away
        blamed = [check.cause for check in report.checks if check.status == "fail"]
        self._say(Text.assemble("\n", title))
        self._print(labelled(sections))
        for finding in (each for each in report.findings if each.cause in blamed):
            cause = Text.assemble((finding.cause, "bold"), f" ({finding.confidence}): ", plain(finding.summary))
            self._print(labelled({"Cause": [cause], "Fix": list(map(fix_text, finding.fixes[:_MAX_FIXES]))}))
        for label, path in whereabouts.items():  # unwrapped, so that a path can be copied
            self._say(Text.assemble((f"  {label:6}", "bold"), "  ", plain(path)))

    def close(self) -> None:
        self._stop_live()
        self._errands.finish(timeout_s=3)

    def _line(self) -> RenderableType:
        what, since = self._doing
        return _row(Text("...", "cyan"), what, Text(f"{time.monotonic() - since:.0f} s", "dim"))

    def _stop_live(self) -> None:
        if self._live:
            self._errands.add(self._live.stop)

    def _print(self, table: RenderableType) -> None:
        self._errands.add(lambda: print_unpadded(self._console, table))

    def _say(self, text: Text) -> None:
        self._errands.add(lambda: self._console.print(text, soft_wrap=True))


def _names(report: Report, status: str) -> list[str]:
    return list(dict.fromkeys(check.title for check in report.checks if check.status == status))


def _row(status: Text, name: str, detail: Text) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(min_width=len("pass"), no_wrap=True)
    table.add_column(min_width=len("start-forkserver"), no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row(status, plain(name), detail)
    return table
