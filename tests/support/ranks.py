"""One rank's model and runner, built in this process. As a script, one rank of a logits comparison."""

import multiprocessing
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.distributed import Group, connect
from stallwatch.engine.kernels.backend import torch_kernels
from stallwatch.engine.kernels.cpu.attention import CpuAttention
from stallwatch.engine.kernels.cpu.linear import PackedLinear
from stallwatch.engine.kernels.linear import plain_linear
from stallwatch.engine.loading.checkpoint import locate_tensors, read_json
from stallwatch.engine.loading.reader import WeightReader
from stallwatch.engine.loading.speculative_config import find_speculation
from stallwatch.engine.model_config.parsing import choose_spec, parse_spec
from stallwatch.engine.model_config.sharding import shard_for, weight_table
from stallwatch.engine.models.decoder import Decoder
from stallwatch.engine.models.lora import Lora
from stallwatch.engine.models.weights import Weights
from stallwatch.engine.scheduler.pages import PagePool
from stallwatch.engine.scheduler.plan import EngineRequest
from stallwatch.engine.scheduler.scheduler import Scheduler
from stallwatch.engine.worker import messages, startup
from stallwatch.engine.worker.device_config import configure_device
from stallwatch.engine.worker.device_selection import capabilities_of, select_device
from stallwatch.engine.worker.model_runner import ModelRunner
from stallwatch.engine.worker.speculation import make_speculator, with_draft_model
from stallwatch.engine.worker.warm_up import warm_up

PROMPT = [(7 * place * place + 3) % 259 for place in range(45)]
MAX_LEN = 128
MAX_LORAS, MAX_LORA_RANK = 2, 10


def build_runner(
    folder,
    kernels,
    group=None,
    device="cpu",
    dtype=torch.float32,
    rounding=None,
    multiplies_fp8=False,
    kv_dtype=None,
    has_lora=False,
    max_len=MAX_LEN,
):
    group = group or Group()
    spec = choose_spec(read_json(folder / "config.json"), folder, EngineConfig(str(folder)))
    shard = shard_for(spec, group.rank, group.size)
    files = locate_tensors(folder, spec)
    reader = WeightReader(
        weight_table(spec, shard), files, dtype, torch.device(device), lambda: None, rounding, multiplies_fp8
    )
    is_c = kernels.attention is CpuAttention
    lora = None
    if has_lora:
        config = EngineConfig("", max_loras=MAX_LORAS, max_lora_rank=MAX_LORA_RANK)
        lora = Lora(
            weight_table(spec, shard), config, lambda sizes: kernels.low_rank(sizes, dtype, torch.device(device))
        )
    weights = Weights(reader, partial(PackedLinear, dtype=torch.float32) if is_c else plain_linear, kernels, lora=lora)
    runner = ModelRunner(Decoder(spec, shard, group, weights), kernels, 8, max_len, kv_dtype)
    runner.cache.allocate(messages.CacheSize(64, 64, 8))
    if is_c:
        runner.use_cpu_graphs()
    return runner


def load_as_a_rank(folder, **options):
    """The runner of a single rank after its whole start-up."""
    return start_rank(folder, **options)[0].runner


def start_rank(folder, **options):
    """Return its model and its speculator. The API server's messages are sent beforehand."""
    config, spec = EngineConfig(str(folder), **options), parse_spec(read_json(folder / "config.json"))
    rank, api_server = map(messages.Channel, multiprocessing.Pipe())
    device, num_sharing = select_device(config, 0)
    size = messages.CacheSize(64, 64, config.max_num_seqs or 8)
    for message in (messages.Load(locate_tensors(folder, spec, config.has_fp8_cache)), size):
        api_server.send(message)
    device_config = configure_device(config, spec, device, num_sharing, capabilities_of(device))
    with startup._load(config, spec, device_config, Group(), rank) as model:
        speculation = find_speculation(config, spec, folder)
        if speculation.draft_model:
            model = with_draft_model(model, speculation.draft_model, device_config)
        warm_up(model, device_config, rank, speculates=bool(config.speculative_config))
    speculator = make_speculator(speculation, model.draft, device_config, True, lambda: None)
    speculator._clock = lambda: 0  # so that its choices don't depend on the host's speed
    return model, speculator


def scheduler_for(
    runner, token_budget=32, max_num_seqs=8, num_pages=64, cache_prefixes=False, image_support=None, speculator=None
):
    window = switch_len = None
    if isinstance(runner, ModelRunner):
        window, switch_len = runner.cache.costs.window, runner.model.spec.rope_switch_len
    window_pool = window and PagePool(min(num_pages, runner.cache.size.num_window_pages), window)
    return Scheduler(
        num_pages,
        max_num_seqs,
        token_budget,
        cache_prefixes,
        window_pool,
        switch_len,
        MAX_LORAS,
        image_support,
        speculator,
        runner.cache.size.num_cached_states if isinstance(runner, ModelRunner) else 0,
    )


def run_requests(runner, requests, token_budget=32, max_num_seqs=8, **options):
    outputs = outputs_of(runner, requests, token_budget=token_budget, max_num_seqs=max_num_seqs, **options)
    return [[output.token_id for output in each] for each in outputs]


def outputs_of(runner, requests, **options):
    scheduler, outputs = scheduler_for(runner, **options), {request.request_id: [] for request in requests}
    for request in requests:
        scheduler.add(request)
    while step := scheduler.schedule():
        for output in scheduler.complete(step, runner.launch(step.plan).wait()):
            outputs[output.request_id].append(output)
    return list(outputs.values())


def logits_along_prompt(folder, kernels=None, **options):
    """The logits after PROMPT[:20] and after each later token: one chunked prefill, then decodes."""
    seen = []

    def force_next(logits, _state, _rows, positions):
        seen.append(logits.float())
        return torch.tensor([*PROMPT, 0], device=logits.device)[positions + 1]

    runner = build_runner(folder, replace(kernels or torch_kernels(), sample=force_next), **options)
    run_requests(runner, [EngineRequest(0, PROMPT[:20], len(PROMPT) - 19)], token_budget=13)
    assert runner._cpu_graphs is None or runner._cpu_graphs.serves(1), "the decodes were not replayed"
    return torch.cat(seen)


if __name__ == "__main__":
    rank, size, scratch, *folders = sys.argv[1:]
    torch.set_num_threads(1)
    group = connect(dist.FileStore(f"{scratch}/store", int(size)), int(rank), int(size), torch.device("cpu"))
    torch.save({each: logits_along_prompt(Path(each), group=group) for each in folders}, f"{scratch}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
