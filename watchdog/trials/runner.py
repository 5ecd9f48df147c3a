"""Runs a trial once, under the watchdog."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from stallwatch.watchdog.model.report import Fix
from stallwatch.watchdog.monitor.tracker import Tracker
from stallwatch.watchdog.trials.children import Children
from stallwatch.watchdog.trials.events import Events
from stallwatch.watchdog.trials.launching import prepare, start_bodies
from stallwatch.watchdog.trials.trial import OtherNodes, Outcome, Trial, TrialContext
from stallwatch.watchdog.trials.trial_monitor import TrialMonitor


def run_trial(
    trial: Trial, context: TrialContext, fixes: Sequence[Fix] = (), other_nodes: OtherNodes | None = None
) -> Outcome:
    with contextlib.ExitStack() as stack:
        outcome = Outcome(None, f"It didn't start: {context.deadline.reason}.")
        try:
            if context.deadline.left_s:
                children, tracker = (
                    stack.enter_context(Children(context)),
                    Tracker(context.timeouts),
                )
                file = stack.enter_context(prepare(children.folder, context).open("rb"))
                start_bodies(trial, context, fixes, children, tracker)
                events = Events(file, tracker, len(trial.processes))
                outcome = TrialMonitor(trial, context, children, tracker, events).until_over(other_nodes)
        except OSError as error:
            outcome = Outcome(None, f"It couldn't be run: {error}.")
        return (
            other_nodes.joined(outcome) if other_nodes else outcome
        )  # our ranks stay until the others are done with them
