"""The serving loop: receive, plan, launch, collect."""

from __future__ import annotations

from typing import NoReturn

from stallwatch.engine.ranks.foreign_runner import ForeignRunner
from stallwatch.engine.ranks.messages import Abort, Allow, Link, Outputs
from stallwatch.engine.ranks.results import PendingResult
from stallwatch.engine.ranks.runner import Runner
from stallwatch.engine.scheduler.plan import StepPlan, Submit
from stallwatch.engine.scheduler.scheduler import Scheduler, Step
from stallwatch.watchdog.heartbeat import Stage

AnyRunner = Runner | ForeignRunner


def lead(
    front: Link, followers: list[Link], scheduler: Scheduler, runner: AnyRunner, overlaps: bool, steps: Stage
) -> NoReturn:
    """Rank 0. With overlap, step N+1 is launched before step N's tokens are read."""
    in_flight: tuple[Step, PendingResult] | None = None
    is_idle, reported = True, scheduler.occupancy
    while True:
        outputs = []
        for message in front.receive_all(wait=is_idle):
            if isinstance(message, Submit):
                scheduler.add(message)
            elif isinstance(message, Allow):
                scheduler.allow(message.request_id, message.mask)
            elif isinstance(message, Abort) and (aborted := scheduler.abort(message.request_id)):
                outputs.append(aborted)

        launched = None
        if step := scheduler.schedule():
            for follower in followers:
                follower.send(step.plan)
            launched = step, _launch(runner, step.plan, steps)

        due, in_flight = (in_flight, launched) if overlaps else (launched, None)
        if due:
            outputs += scheduler.complete(due[0], due[1].wait())
            steps.advance()
        # Only now are aborts confirmed, so a hung step keeps its requests open and the watchdog alert.
        if outputs or scheduler.occupancy != reported:
            reported = scheduler.occupancy
            front.send(Outputs(outputs, reported))
        is_idle = not (launched or due)  # any requests that are left wait for a mask


def follow(leader: Link, runner: AnyRunner, steps: Stage) -> NoReturn:
    """The other ranks. They sample the same tokens as rank 0, so only plans need to travel."""
    in_flight = None
    while True:
        launched = _launch(runner, leader.expect(StepPlan), steps)
        due, in_flight = (in_flight, launched) if launched.arrived else (launched, None)
        if due:
            due.wait()
            steps.advance()


def _launch(runner: AnyRunner, plan: StepPlan, steps: Stage) -> PendingResult:
    # Layers count as progress, because one step of a large model on a CPU can take minutes.
    return runner.launch(plan, on_layer=lambda: steps.advance(0))
