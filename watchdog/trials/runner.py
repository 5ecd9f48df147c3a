"""Runs a trial once, under the watchdog."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from stallwatch.watchdog.options import Patience
from stallwatch.watchdog.report import Fix
from stallwatch.watchdog.tracking.tracker import Tracker
from stallwatch.watchdog.trials.children import Children
from stallwatch.watchdog.trials.events import Events
from stallwatch.watchdog.trials.following import Follower
from stallwatch.watchdog.trials.launching import prepare, start_bodies
from stallwatch.watchdog.trials.trial import Bench, Company, Outcome, Trial


def run_trial(trial: Trial, bench: Bench, fixes: Sequence[Fix] = (), company: Company | None = None) -> Outcome:
    with contextlib.ExitStack() as stack:
        outcome = Outcome(None, f"It didn't start: {bench.deadline.reason}.")
        try:
            if bench.deadline.left_s:
                children, tracker = stack.enter_context(Children(bench)), Tracker(Patience(bench.stall_after_s))
                file = stack.enter_context(prepare(children.folder, bench).open("rb"))
                start_bodies(trial, bench, fixes, children, tracker)
                events = Events(file, tracker, len(trial.processes))
                outcome = Follower(trial, bench, children, tracker, events).until_over(company)
        except OSError as error:
            outcome = Outcome(None, f"It couldn't be run: {error}.")
        return company.joined(outcome) if company else outcome  # our ranks stay until the others are done with them
