"""Runs a trial once, under the watchdog."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from stallwatch.probes import trials as bodies
from stallwatch.probes.counters import read_counters
from stallwatch.probes.deadline import Probing
from stallwatch.probes.sockets import tcp_sockets
from stallwatch.watchdog.bundles.redact import redact_for
from stallwatch.watchdog.causes import remedy
from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.judging.diagnosis import diagnose
from stallwatch.watchdog.looking.gather import gather_progress, look_deeper
from stallwatch.watchdog.options import Patience
from stallwatch.watchdog.progress import TROUBLES, Progress, label_of
from stallwatch.watchdog.report import Fix
from stallwatch.watchdog.tracking.tracker import Tracker
from stallwatch.watchdog.trials.children import Children
from stallwatch.watchdog.trials.events import Events
from stallwatch.watchdog.trials.trial import Bench, Company, Outcome, Trial

_TURN_S = 0.05
_LOOK_EVERY_S = 0.5
_GATHER_S = 8
_DEEPER_S = 3
_LOOK_AGAIN_S = 3
_BUSY_PATIENCE_S = 60  # no step computes for this long, so by then a busy process is spinning
_MORE_THAN_KEEPALIVES_BYTES = 16 * 1024
_PACKAGE = "stallwatch_trial"
# The current folder mustn't shadow any import.
_LAUNCH = "import sys; sys.path[:] = [{folder!r}, *filter(None, sys.path)]; import {package}.telling as t; t.main()"
# NCCL's own warnings name the cause, and its RAS port may be a running job's.
_QUIET_NEIGHBOUR = {"NCCL_RAS_ENABLE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def run_trial(trial: Trial, bench: Bench, fixes: Sequence[Fix] = (), company: Company | None = None) -> Outcome:
    with contextlib.ExitStack() as stack:
        outcome = Outcome(None, f"It didn't start: {bench.deadline.reason}.")
        try:
            if bench.deadline.left_s:
                children, tracker = stack.enter_context(Children(bench)), Tracker(Patience(bench.stall_after_s))
                file = stack.enter_context(prepare(children.folder, bench).open("rb"))
                _start(trial, bench, fixes, children, tracker)
                events = Events(file, tracker, len(trial.processes))
                outcome = _Watch(trial, bench, children, tracker, events).until_over(company)
        except OSError as error:
            outcome = Outcome(None, f"It couldn't be run: {error}.")
        return company.joined(outcome) if company else outcome  # our ranks stay until the others are done with them


def orders_of(fixes: Sequence[Fix]) -> dict[str, object]:
    """What the engines' flags come to in a trial."""
    methods = {remedy.SPAWN: "spawn", remedy.SPAWN_IN_CODE: "spawn", remedy.FORK: "fork"}
    method = next((name for each, name in methods.items() if any(map(each.is_behind, fixes))), None)
    orders = {"start_method": method, "is_eager": any(map(remedy.EAGER.is_behind, fixes))}
    return {name: value for name, value in orders.items() if value}


def prepare(folder: Path, bench: Bench) -> Path:
    """Returns the file for events. The bodies are copied, since the job's user may not get at our installation."""
    shutil.copytree(Path(bodies.__file__).parent, folder / _PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / _PACKAGE).chmod(0o700)
    (folder / "events").touch()
    for path in [*folder.rglob("*"), folder] if bench.owner else []:
        os.chown(path, *(bench.owner or (-1, -1))[:2])
    return folder / "events"


def body_command(body: str, orders: Mapping[str, object], children: Children, bench: Bench) -> list[str]:
    common = {"body": body, "folder": str(children.folder), "watchdog_pid": os.getpid()}
    launch = _LAUNCH.format(folder=str(children.folder), package=_PACKAGE)
    return [bench.python, "-c", launch, json.dumps({**orders, **common})]


def _start(trial: Trial, bench: Bench, fixes: Sequence[Fix], children: Children, tracker: Tracker) -> None:
    environment = {"NCCL_DEBUG": "WARN", **bench.environment_with(fixes), **_QUIET_NEIGHBOUR}
    for place, orders in enumerate(trial.processes):
        rank, role = orders.get("rank"), "rank" if "rank" in orders else "process"
        command = body_command(trial.body, {**orders, **orders_of(fixes)}, children, bench)
        own = trial.environments[place] if trial.environments else {}
        tracker.expect(children.start(label_of(role, rank), command, {**environment, **own}).pid, role, rank, 0)


def _is_importing(progress: Progress) -> bool:
    return any(member.stage in ("spawn", "import") for member in progress.members)


class _Watch:
    def __init__(self, trial: Trial, bench: Bench, children: Children, tracker: Tracker, events: Events) -> None:
        self._trial, self._bench, self._children, self._tracker, self._events = trial, bench, children, tracker, events
        self._began = time.monotonic()
        self._looked_at = self._diagnosed_at = -math.inf
        self._received_bytes = 0

    def until_over(self, company: Company | None) -> Outcome:
        while True:
            progress = self._turn()
            if self._events.unable:
                return replace(self._outcome(None, self._events.unable), is_unable=True)
            if self._events.results.keys() >= set(self._trial.steps):
                return self._outcome(True, "")
            if not self._bench.deadline.left_s:
                where = f"It was in {progress.stage}, {progress.quiet_s:.0f} s after its last progress, when"
                return self._outcome(None, f"{where} {self._bench.deadline.reason}.", self._evidence(progress))
            if company and progress.condition != "dead":
                if company.have_others_failed():
                    return self._outcome(False, "Another host failed.", self._evidence(progress))
                if company.are_others_starting(has_imported=not _is_importing(progress)):
                    self._tracker.note_movement(progress.elapsed_s)
                    progress = self._tracker.progress(progress.elapsed_s)
            is_due = progress.condition == "dead" or progress.elapsed_s - self._diagnosed_at >= _LOOK_AGAIN_S
            if progress.condition in TROUBLES and is_due and (failure := self._failure(progress)):
                return failure
            time.sleep(_TURN_S)

    def _turn(self) -> Progress:
        now = time.monotonic() - self._began
        self._events.take_in(now)
        for child in self._children.started:
            if (code := child.poll()) is not None:
                self._tracker.note_exit(child.pid, code, now)
        if now - self._looked_at >= _LOOK_EVERY_S:
            self._looked_at, pids = now, self._tracker.live_pids()
            for pid in pids:
                self._tracker.observe(pid, read_counters(pid), now)
            sockets = Probing(_LOOK_EVERY_S).start("", lambda: tcp_sockets(pids))() or {}
            received = sum(each.bytes_received or 0 for own in sockets.values() for each in own)
            if abs(received - self._received_bytes) >= _MORE_THAN_KEEPALIVES_BYTES:
                self._received_bytes = received
                self._tracker.note_movement(now)
        return self._tracker.progress(now)

    def _failure(self, progress: Progress) -> Outcome | None:
        """None if it turns out to be only slow."""
        if any(member.exit_code is not None for member in progress.members):
            progress = replace(progress, failure=None)  # the others' errors follow from the death
        if progress.condition == "silent" and self._is_someone_starting():
            return None
        evidence = self._evidence(progress)
        report, since = diagnose(evidence), self._turn()
        self._diagnosed_at = since.elapsed_s
        has_spun = since.quiet_s >= max(_BUSY_PATIENCE_S, 3 * self._bench.stall_after_s) and not _is_importing(since)
        is_stuck = since.condition in TROUBLES and (report.verdict == "stalled" or has_spun)
        if not (is_stuck or progress.condition == "dead"):
            return None
        if progress.condition == "silent" and self._bench.deadline.left_s > _DEEPER_S:
            evidence = redact_for(look_deeper(evidence, _DEEPER_S), self._bench.environment)
        return self._outcome(False, "", evidence)

    def _is_someone_starting(self) -> bool:
        """A worker that hasn't spoken yet is unknown to the tracker."""
        strangers = {each.pid for each in self._children.family()} - set(self._tracker.live_pids())
        return any(counters and counters.state == "R" for counters in map(read_counters, strangers))

    def _evidence(self, progress: Progress) -> Evidence:
        found = gather_progress(progress, min(max(self._bench.deadline.left_s, 1.5), _GATHER_S))
        found = replace(found, engine=self._bench.engine, logs=self._children.logs())
        return redact_for(found, self._bench.environment)

    def _outcome(self, passed: bool | None, summary: str, evidence: Evidence | None = None) -> Outcome:
        report, results = diagnose(evidence) if evidence else None, self._events.results
        if report and not summary:
            summary = evidence.failure.message.partition("\n")[0] if evidence and evidence.failure else report.summary
        if self._events.doing and not passed:
            summary += f" It was {self._events.doing}."
        return Outcome(passed, summary, time.monotonic() - self._began, results, len(results), evidence, report)
