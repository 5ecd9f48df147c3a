"""The serving loop: receive, plan, launch, collect."""

from __future__ import annotations

import time
from collections.abc import Iterator
from itertools import chain
from typing import NoReturn

from msgspec.structs import replace

from stallwatch.engine.scheduler.plan import StepPlan
from stallwatch.engine.scheduler.scheduler import Scheduler
from stallwatch.engine.scheduler.step import Step
from stallwatch.engine.worker.image_encoder import ImageEncoder
from stallwatch.engine.worker.messages import Abort, Channel, ForgetAdapter, GrammarMask, Message, Outputs, Requests
from stallwatch.engine.worker.model_runner import ModelRunner
from stallwatch.engine.worker.pooling_runner import PoolingRunner
from stallwatch.engine.worker.results import PendingResult
from stallwatch.engine.worker.transformers_runner import TransformersRunner
from stallwatch.watchdog.engine_hooks.recorder import note_step
from stallwatch.watchdog.heartbeat import MAX_DESCRIBED_REQUESTS, Stage, describe_periodically

AnyRunner = ModelRunner | TransformersRunner | PoolingRunner
_NEXT_PLAN_S = 0.05  # far more than rank 0 takes to schedule, so steps still overlap
_WAIT_FOR_MASKS = 0.25
"""Of a step's time. A request that misses a step would need one of its own, which reads all the weights again."""


def run_driver(
    frontend: Channel,
    followers: list[Channel],
    scheduler: Scheduler,
    runner: AnyRunner,
    overlaps: bool,
    steps: Stage,
    encoder: ImageEncoder | None = None,
) -> NoReturn:
    """Rank 0. With overlap, step N+1 is launched before step N's tokens are read, unless step N has drafts."""
    describe_periodically(
        lambda: {"replica": scheduler.describe(MAX_DESCRIBED_REQUESTS), "open_work": scheduler.stuck_requests()}
    )
    in_flight: tuple[Step, PendingResult] | None = None
    is_idle, reported = True, scheduler.stats
    step, masks_due_at = None, 0.0
    while True:
        outputs = []
        if encoder and encoder.is_busy:
            if (failure := encoder.collect(wait=is_idle)) and (refused := scheduler.abort(failure[0])):
                outputs.append(replace(refused, error=failure[1]))
            is_idle = False
        if is_idle:
            _use_idle_time(runner, frontend)
        for message in chain(frontend.receive_all(wait=is_idle), _late_masks(frontend, scheduler, step, masks_due_at)):
            if isinstance(message, Requests):
                for request in message.unpacked():
                    scheduler.add(request)
            elif isinstance(message, GrammarMask):
                scheduler.allow(message.request_id, message.mask, message.draft_masks)
            elif isinstance(message, ForgetAdapter):
                scheduler.adapters.forget(message.adapter_id)
            elif isinstance(message, Abort) and (aborted := scheduler.abort(message.request_id)):
                outputs.append(aborted)

        launched, began_at = None, time.monotonic()
        if step := scheduler.schedule():
            for follower in followers:
                follower.send(step.plan)
            launched = step, _launch(runner, step.plan, steps)

        due, in_flight = [in_flight], launched
        if not overlaps or (step and step.plan.drafts):
            due, in_flight = [*due, launched], None
        for due_step, pending in filter(None, due):
            outputs += scheduler.complete(due_step, pending.wait())
            steps.advance()
        # Only now are aborts confirmed, so a hung step keeps its requests open and the watchdog alert.
        if outputs or scheduler.stats != reported:
            reported = scheduler.stats
            frontend.send(Outputs(outputs, reported))
        is_idle = not (launched or any(due))  # any requests that are left wait for a mask or an image
        ended_at = time.monotonic()
        masks_due_at = 0 if in_flight else ended_at + _WAIT_FOR_MASKS * (ended_at - began_at)


def _late_masks(frontend: Channel, scheduler: Scheduler, step: Step | None, due_at: float) -> Iterator[Message]:
    """Yield what comes until the step's requests all have their next masks, or the time is up."""
    while step and (left_s := due_at - time.monotonic()) > 0 and scheduler.awaits_masks(step):
        if frontend.connection.poll(left_s):
            yield frontend.receive()


def run_follower(leader: Channel, runner: AnyRunner, steps: Stage) -> NoReturn:
    """The other ranks. They sample the same tokens as rank 0, so only plans need to travel."""
    in_flight = None
    while True:
        if in_flight is None:
            _use_idle_time(runner, leader)
        # The last step is awaited too: if it hangs, this rank must be seen waiting for its GPU, as its peers are.
        has_next = in_flight is None or leader.connection.poll(_NEXT_PLAN_S)
        launched = _launch(runner, leader.expect(StepPlan), steps) if has_next else None
        due, in_flight = (launched, None) if launched and not launched.arrived else (in_flight, launched)
        if due:
            due.wait()
            steps.advance()


def _use_idle_time(runner: AnyRunner, next_work: Channel) -> None:
    if isinstance(runner, ModelRunner):
        runner.cache.prefault(next_work.connection.poll)


def _launch(runner: AnyRunner, plan: StepPlan, steps: Stage) -> PendingResult:
    note_step(sum(plan.counts))
    # Layers count as progress, because one step of a large model on a CPU can take minutes.
    return runner.launch(plan, on_layer=lambda: steps.advance(0))
