"""The scheduler's cost for a step of 256 running requests, with more and more waiting behind them."""

import statistics
import time

from stallwatch.engine.scheduler.plan import EngineRequest, StepResult
from stallwatch.engine.scheduler.scheduler import Scheduler

RUNNING = 256


def step_us(num_waiting: int) -> float:
    scheduler = Scheduler(num_pages=30_000, max_num_seqs=RUNNING, token_budget=8192, cache_prefixes=True)
    for number in range(RUNNING + num_waiting):
        scheduler.add(EngineRequest(number, [number] * 512, 128 + number % 64))
    times = []
    for _ in range(120):
        began = time.thread_time()
        step = scheduler.schedule()
        scheduler.complete(step, StepResult([1] * len(step.sampled_request_ids), {}, []))
        times.append(time.thread_time() - began)
    return 1e6 * statistics.median(times[20:])
