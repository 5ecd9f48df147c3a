"""Kubernetes shows this file in `kubectl describe pod` once the container has ended."""

from __future__ import annotations

import contextlib
from pathlib import Path

from stallwatch.watchdog.render.sections import headline
from stallwatch.watchdog.report import Report

_KUBERNETES_PATH = Path("/dev/termination-log")
_MAX_BYTES = 4096  # Kubernetes would keep the end, and the verdict stands at the beginning


class TerminationLog:
    """Written with each verdict, since a container that is killed has no last moment."""

    def __init__(self, path: Path | None) -> None:
        self._path = path or (_KUBERNETES_PATH if _KUBERNETES_PATH.is_file() else None)
        self._is_written = False

    def write(self, report: Report, bundle: Path) -> None:
        lines = [f"stallwatch: {headline(report)}", report.summary[:1000]]
        for finding in report.findings[:1]:
            lines.append(f"Cause: {finding.cause} ({finding.confidence})")
            lines += [f"Fix: {fix.summary} {fix.spelling}".rstrip() for fix in finding.fixes[:3]]
        lines += [f"Bundle: {bundle}", *([f"Next: {report.next_step}"] if report.next_step else [])]
        self._is_written = True
        self._put("\n".join(lines) + "\n")

    def clear(self) -> None:
        if self._is_written:
            self._is_written = False
            self._put("")

    def _put(self, text: str) -> None:
        if self._path:
            with contextlib.suppress(OSError):  # in place, since the file is a mount
                self._path.write_text(text.encode(errors="replace")[:_MAX_BYTES].decode(errors="ignore"), "utf-8")
