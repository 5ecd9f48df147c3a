"""The report folder: `report.json`, and a bundle for each incident. Private, and bounded in size."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import time
from concurrent.futures import Future, wait
from pathlib import Path

import psutil

from stallwatch.watchdog.bundles.bundle import pack_bundle
from stallwatch.watchdog.errands import Errands
from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.options import OptionError
from stallwatch.watchdog.report import Report

MAX_BUNDLES = 20
MAX_RUNS = 50
ENV_FILE = "verified.env"
_WRITE_WAIT_S = 1.0
_BUNDLE_NAME = re.compile(r"stallwatch-\d{8}-\d{6}-\d+-\d+\.zip")
_RUN_NAME = re.compile(r"\d{8}-\d{6}-(?P<pid>\d+)")


class ReportStore:
    def __init__(self, folder: Path | None) -> None:
        self.folder = _prepare(folder) if folder else new_run_folder()
        self._errands = Errands()
        self._num_bundles = 0

    def new_bundle_name(self) -> str:
        self._num_bundles += 1
        return bundle_name(self._num_bundles)

    def save(self, report: Report) -> Future[None]:
        return self._errands.add(lambda: write_privately(self.folder / "report.json", report.to_json().encode()))

    def save_incident(self, report: Report, evidence: Evidence) -> str | None:
        """Returns what went wrong, if anything. The bundle goes first: who sees the report may open it."""
        writes = [self._errands.add(lambda: self.write_bundle(report, evidence)), self.save(report)]
        if wait(writes, _WRITE_WAIT_S).not_done:
            return "the folder is slow to answer"
        return next((str(error) for write in writes if (error := write.exception())), None)

    def close(self) -> None:
        self._errands.finish(_WRITE_WAIT_S)

    def write_bundle(self, report: Report, evidence: Evidence) -> None:
        assert report.bundle is not None
        write_privately(self.folder / report.bundle, pack_bundle(report, evidence))
        for old in _bundles_in(self.folder)[:-MAX_BUNDLES]:
            old.unlink(missing_ok=True)


def write_privately(path: Path, content: bytes) -> None:
    """Atomically, and readable by its owner alone."""
    fd, temporary = tempfile.mkstemp(prefix=".writing-", dir=path.parent)
    try:
        with os.fdopen(fd, "wb") as file:
            file.write(content)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def bundle_name(number: int) -> str:
    return f"stallwatch-{_run_name()}-{number:03}.zip"


def _run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.getpid()}"


def _bundles_in(folder: Path) -> list[Path]:
    """Oldest first, and only those that stallwatch named."""
    return sorted(path for path in folder.iterdir() if _BUNDLE_NAME.fullmatch(path.name))


def _prepare(folder: Path) -> Path:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OptionError(f"Can't write reports to {folder} ({error.strerror}). Use another --report-dir.") from None
    return folder.absolute()


def new_run_folder() -> Path:
    try:
        runs = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "stallwatch"
        folder = _prepare(runs / _run_name())
    except (OptionError, RuntimeError):  # many containers have no home to write to
        return Path(tempfile.mkdtemp(prefix="stallwatch-reports-"))
    for old in sorted(runs.iterdir())[:-MAX_RUNS]:
        run = _RUN_NAME.fullmatch(old.name)
        if run and not psutil.pid_exists(int(run["pid"])):
            with contextlib.suppress(OSError):
                for file in (*_bundles_in(old), old / "report.json", old / ENV_FILE):
                    file.unlink(missing_ok=True)
                old.rmdir()  # stays if the user has put something there
    return folder
