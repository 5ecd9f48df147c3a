"""`--on-report`: the operator's own command, which can neither block the watchdog nor pile up."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import time
from functools import partial
from pathlib import Path

from stallwatch.probes import children
from stallwatch.watchdog.output.observer import Observer

_LIMIT_S = 60
_LAST_WAIT_S = 10
_NAMES_THE_PATH = re.compile(r"\$\{?(1|@|STALLWATCH_(REPORT|BUNDLE)\b)")


class Alerts:
    def __init__(self, command: str | None, observer: Observer) -> None:
        self._command = (command or "").strip()
        self._observer = observer
        self._running: dict[subprocess.Popen[bytes], float] = {}

    def send(self, report: Path, bundle: Path) -> None:
        if not self._command:
            return
        script = self._command if _NAMES_THE_PATH.search(self._command) else f'{self._command} "$1"'
        try:
            child = children.start(
                ["/bin/sh", "-c", script, "sh", str(report)],
                env={**os.environ, "STALLWATCH_REPORT": str(report), "STALLWATCH_BUNDLE": str(bundle)},
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout is the job's
                start_new_session=True,
            )
        except OSError as error:
            self._observer.note(f"--on-report could not be run ({error.strerror}).")
        else:
            self._running[child] = time.monotonic() + _LIMIT_S

    def check(self) -> None:
        for child, deadline in list(self._running.items()):
            if child.poll() is None and time.monotonic() < deadline:
                continue
            del self._running[child]
            if child.returncode is None:
                children.kill_all(partial(children.family_of, child))
                self._observer.note(f"--on-report took more than {_LIMIT_S} s, and was ended.")
            elif child.returncode:
                self._observer.note(f"--on-report ended with status {children.shell_status(child.returncode)}.")

    def finish(self) -> None:
        """Waits a little. One that takes longer is left to run."""
        deadline = time.monotonic() + _LAST_WAIT_S
        for child in self._running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(max(deadline - time.monotonic(), 0))
        self.check()
