"""What the hooks add to a step of vLLM: the wrapper around it, and the thread that reports a full batch."""

import os
import queue
import time
import timeit
from types import SimpleNamespace

from stallwatch.watchdog import heartbeat
from stallwatch.watchdog.engine_hooks import reporter, vllm
from stallwatch.watchdog.monitor.channel import Channel

BATCH_SIZE, STEP_S = 256, 0.005


class Core:
    def __init__(self) -> None:
        fields = {"num_prompt_tokens": 1, "num_output_tokens": 1, "sampling_params": None, "arrival_time": time.time()}
        requests = {str(n): SimpleNamespace(request_id=str(n), **fields) for n in range(BATCH_SIZE)}
        self.scheduler = SimpleNamespace(
            requests=requests, running=list(requests.values()), get_num_unfinished_requests=requests.__len__
        )
        self.vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_rank=0, data_parallel_size=1))
        self.input_queue = queue.Queue()

    def step(self) -> tuple[dict, bool]:
        return {}, True


channel, core = Channel(), Core()
os.environ[heartbeat.ADDRESS_VARIABLE] = channel.address
hooked = next(each for each in vllm.HOOKS if each.path[-1] == "step").wrap(Core.step, "serving")
bare_s, hooked_s = (min(timeit.repeat(lambda f=f: f(core), number=10_000)) / 10_000 for f in (Core.step, hooked))

reporter.report_replica(core, vllm._read_replica)
began, own_began = time.process_time(), time.thread_time()
for _ in range(round(10 / STEP_S)):
    hooked(core)
    time.sleep(STEP_S)
thread_share = (time.process_time() - began - (time.thread_time() - own_began)) / 10
beats = channel.receive(0.1) + channel.receive(0.1)
assert beats[-1][1].replica.batch_size == BATCH_SIZE
channel.close()
wrapper_share = (hooked_s - bare_s) / STEP_S
print(f"The wrapper adds {1e6 * (hooked_s - bare_s):.2f} µs, which is {wrapper_share:.3%} of a step of 5 ms.")
print(f"The thread takes {thread_share:.3%} of a core.")
