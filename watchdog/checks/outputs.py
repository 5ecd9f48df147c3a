"""The files that a check leaves."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from stallwatch.watchdog.model.evidence import Evidence
from stallwatch.watchdog.model.options import OptionError
from stallwatch.watchdog.model.report import Report
from stallwatch.watchdog.output.env_file import render_env_file
from stallwatch.watchdog.output.junit import render_junit
from stallwatch.watchdog.output.markdown import render_summary
from stallwatch.watchdog.output.store import ENV_FILE, ReportStore, write_privately


class Outputs:
    def __init__(self, folder: Path | None, junit: Path | None) -> None:
        """A place that can't be written is refused now, not after the trials."""
        if junit:
            _prepare_for(junit)
        self._junit = junit
        self._store = ReportStore(folder)
        self.whereabouts: dict[str, str] = {}
        """By label: each file's path, or why it wasn't written."""
        self.is_complete = True

    def write(self, report: Report, evidence: Evidence) -> Report:
        """Returns the report with its bundle's name."""
        folder = self._store.folder
        if report.verdict != "ready":
            named = replace(report, bundle=self._store.new_bundle_name())
            if self._write("Bundle", folder / str(named.bundle), lambda _: self._store.write_bundle(named, evidence)):
                report = named
            self._write("Env", folder / ENV_FILE, lambda path: write_privately(path, render_env_file(report).encode()))
        else:  # an earlier run's settings must not pass for this one's
            self._write("", folder / ENV_FILE, lambda path: path.unlink(missing_ok=True))
        self._write("Report", folder / "report.json", lambda path: write_privately(path, report.to_json().encode()))
        if self._junit:
            self.is_complete = self._write("JUnit", self._junit, lambda path: path.write_bytes(render_junit(report)))
        if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
            self._write("", Path(summary), lambda path: _append(path, render_summary(report)))
        return report

    def _write(self, label: str, path: Path, write: Callable[[Path], object]) -> bool:
        try:
            write(path)
        except OSError as error:
            self.whereabouts[label or "Lacks"] = f"{path} was not written ({error.strerror})"
            return False
        self.whereabouts |= {label: str(path)} if label else {}
        return True


def _prepare_for(junit: Path) -> None:
    try:
        junit.parent.mkdir(parents=True, exist_ok=True)
        is_writable = not junit.is_dir() and os.access(junit if junit.exists() else junit.parent, os.W_OK)
    except OSError:
        is_writable = False
    if not is_writable:
        raise OptionError(f"Can't write {junit}. Give --junit a file in a folder that this user may write to.")


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8", errors="replace") as file:
        file.write(text)
