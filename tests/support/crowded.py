"""A few requests that are chunked, batched and preempted, with every logprob of every step. As a script, one rank."""

import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from stallwatch.engine.distributed import connect
from stallwatch.engine.kernels.backend import torch_kernels
from stallwatch.engine.scheduler.plan import EngineRequest, Sampling
from support.models import VOCAB_SIZE
from support.ranks import PROMPT, build_runner, scheduler_for

TOKEN_BUDGET = 13


class Crowd(NamedTuple):
    prompts: list
    num_sampled: int
    num_pages: int


CROWD = Crowd([PROMPT[:14], PROMPT[10:38], PROMPT[32:], PROMPT[:8:-1]], 6, 5)
SMALL_CROWD = Crowd([PROMPT[:15], PROMPT[20:22]], 3, 3)


def least_crowd(model):
    """For Triton's interpreter and for several ranks, where each step is slow. LongRoPE needs its switch crossed."""
    return CROWD if "longrope" in (Path(model) / "config.json").read_text() else SMALL_CROWD


def run_crowded(runner, crowd=CROWD, scheduler=None, adapters=None, vocab_size=VOCAB_SIZE):
    """For each request its tokens, and the logprobs [steps, vocabulary] that the last ones were sampled from."""
    scheduler = scheduler or scheduler_for(runner, TOKEN_BUDGET, num_pages=crowd.num_pages)
    outputs = [[] for _ in crowd.prompts]
    for number, prompt in enumerate(crowd.prompts):
        sampling = Sampling(2.0, 1.0, number, num_logprobs=vocab_size)
        scheduler.add(
            EngineRequest(number, prompt, crowd.num_sampled, sampling=sampling, adapter=adapters and adapters[number])
        )
    largest_batch = 0
    while step := scheduler.schedule():
        largest_batch = max(largest_batch, len(step.plan.rows))
        for output in scheduler.complete(step, runner.launch(step.plan).wait()):
            outputs[output.request_id].append(output)
    assert largest_batch > 1 and scheduler.stats.num_preemptions > 0
    assert {len(each) for each in outputs} == {crowd.num_sampled}
    return [
        (prompt + [each.token_id for each in own], torch.stack([_by_token(each.logprobs) for each in own]))
        for prompt, own in zip(crowd.prompts, outputs, strict=True)
    ]


def _by_token(logprobs):
    return torch.tensor(logprobs.top)[torch.tensor(logprobs.top_ids).argsort()]


@torch.no_grad()
def reference_logprobs(reference, token_ids, count):
    """Before each sampled token. With LongRoPE, later tokens change what the earlier ones yield, so each runs alone."""
    if "longrope" in str(reference.config):
        steps = [reference(torch.tensor([token_ids[:end]])).logits[0, -1] for end in range(-count, 0)]
        return torch.stack(steps).log_softmax(-1)
    return reference(torch.tensor([token_ids[:-1]])).logits[0, -count:].log_softmax(-1)


def assert_matches(reference, results, name="", atol=1e-4):
    for token_ids, logprobs in results:
        expected = reference_logprobs(reference, token_ids, len(logprobs))
        torch.testing.assert_close(logprobs, expected, atol=atol, rtol=0, msg=lambda text: f"{name}: {text}")


if __name__ == "__main__":
    rank, size, scratch, *folders = sys.argv[1:]
    torch.set_num_threads(1)
    group = connect(dist.FileStore(f"{scratch}/store", int(size)), int(rank), int(size), torch.device("cpu"))
    results = {
        each: run_crowded(build_runner(Path(each), torch_kernels(), group), least_crowd(each)) for each in folders
    }
    torch.save(results, f"{scratch}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
