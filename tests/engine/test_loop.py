"""What rank 0 waits for between two steps."""

import multiprocessing
import time

import pytest

from stallwatch.engine.scheduler.plan import EngineRequest, StepResult
from stallwatch.engine.scheduler.scheduler import Scheduler
from stallwatch.engine.worker.loop import _late_masks
from stallwatch.engine.worker.messages import Channel, GrammarMask


@pytest.mark.parametrize(("num_sent", "patience_s"), [(2, 3600), (1, 0.5)])
def test_a_step_waits_for_its_requests_masks_but_not_for_ever(num_sent, patience_s):
    frontend, rank = map(Channel, multiprocessing.Pipe())
    scheduler = Scheduler(100, 4, 64, False)
    for request_id in range(2):
        scheduler.add(EngineRequest(request_id, [1, 2], 9, first_mask=b"\xff"))
    scheduler.complete(step := scheduler.schedule(), StepResult([3, 3]))
    for request_id in range(num_sent):
        frontend.send(GrammarMask(request_id, b"\xff", []))
    for message in _late_masks(rank, scheduler, step, time.monotonic() + patience_s):
        scheduler.allow(message.request_id, message.mask)
    assert len(scheduler.schedule().plan.rows) == num_sent
