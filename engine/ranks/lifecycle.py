"""A rank's way from rendezvous to serving, one heartbeat stage at a time."""

from __future__ import annotations

import math
from typing import NoReturn

import torch

from stallwatch.engine.errors import SetupError
from stallwatch.engine.loading.reader import WeightReader
from stallwatch.engine.models.decoder import Decoder, Weights
from stallwatch.engine.models.sharding import even_part, shard_for, weight_table
from stallwatch.engine.ranks import group as collectives
from stallwatch.engine.ranks.graphs import CudaCapture, graph_sizes
from stallwatch.engine.ranks.loop import follow, lead
from stallwatch.engine.ranks.memory import MemoryPlan, plan_memory
from stallwatch.engine.ranks.messages import Allocate, Fits, Hello, Join, Link, Load, Loaded, Proceed, Ready
from stallwatch.engine.ranks.placement import Placement, place
from stallwatch.engine.ranks.runner import Runner
from stallwatch.engine.scheduler.plan import StepPlan
from stallwatch.engine.scheduler.scheduler import Scheduler
from stallwatch.watchdog.heartbeat import Stage, add_facts, stage


@torch.inference_mode()
def start_and_serve(rank: int, front: Link, peers: list[Link]) -> NoReturn:
    try:
        job, placement, group = _join(rank, front)
        runner, memory = _load(job, placement, group, front)
        num_pages = _warm_up(job, placement, runner, memory, front)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise SetupError(
            f"Rank {rank} ran out of memory while starting ({str(error).split('. If ')[0]}). "
            "Lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs."
        ) from None
    with stage("serving", unit="steps") as steps:
        front.send(Ready(placement.description))
        if rank > 0:
            follow(peers[0], runner, steps)
        scheduler = Scheduler(
            num_pages, placement.max_num_seqs, placement.token_budget, job.config.enable_prefix_caching
        )
        lead(front, peers, scheduler, runner, placement.overlaps, steps)


def _join(rank: int, front: Link) -> tuple[Join, Placement, collectives.Group]:
    with stage("rendezvous"):
        front.send(Hello(*collectives.open_meeting_point()) if rank == 0 else Hello())
        job = front.expect(Join)
        size = job.config.tensor_parallel_size
        placement = place(job.config, job.spec, rank)
        add_facts(device=str(placement.device), torch=str(torch.__version__))
        if placement.on_gpu:  # NVML's indices needn't be CUDA's
            add_facts(gpu_uuid=f"GPU-{torch.cuda.get_device_properties(placement.device).uuid}")
        if size == 1:
            return job, placement, collectives.Group()
        collectives.apply_default_settings(rank, job.host.ras_port, placement.on_gpu and job.config.share_gpus)
    with stage("comm_init"):
        add_facts(backend="nccl" if placement.on_gpu else "gloo")
        return job, placement, collectives.connect(job.host.store_path, rank, size, placement.device)


def _load(job: Join, placement: Placement, group: collectives.Group, front: Link) -> tuple[Runner, MemoryPlan]:
    shard = shard_for(job.spec, group.rank, group.size)
    table = weight_table(job.spec, shard)
    memory = plan_memory(job.config, placement, table)
    with stage("download"):  # the front downloads, once for all ranks
        files = front.expect(Load).files
    with stage("weight_load", total=sum(map(len, table.values())), unit="tensors") as loading:
        reader = WeightReader(table, files, placement.dtype, placement.device, loading.advance)
        model = Decoder(job.spec, shard, group, Weights(reader, placement.make_linear), job.max_len)
        del reader  # unmaps the files
        runner = Runner(model, placement.kernels, placement.max_num_seqs, job.max_len)
        front.send(Loaded())
        front.expect(Proceed)
    return runner, memory


def _warm_up(job: Join, placement: Placement, runner: Runner, memory: MemoryPlan, front: Link) -> int:
    """Returns the size of the cache in pages, which is the same on all ranks."""
    decode_and_chunk = [1, min(2, job.max_len)]  # between them they use every kernel
    if placement.on_gpu:
        with stage("compile", unit="layers") as compiling:
            _rehearse(runner, decode_and_chunk, compiling)
    with stage("kv_cache") as profiling:
        if placement.on_gpu:
            _rehearse(runner, largest_step(placement.token_budget, placement.max_num_seqs, job.max_len), profiling)
        front.send(Fits(memory.count_pages(_largest_page_bytes(job, runner), job.max_len)))
        num_pages = front.expect(Allocate).num_pages
        runner.allocate_cache(num_pages)
    if placement.on_gpu and not job.config.enforce_eager:
        sizes = graph_sizes(placement.max_num_seqs)
        with stage("graph_capture", total=len(sizes), unit="graphs") as capturing:
            runner.capture_graphs(sizes, CudaCapture(), capturing.advance)
    with stage("warmup", unit="layers") as warming:
        _rehearse(runner, decode_and_chunk, warming)
        _rehearse(runner, [1], warming)
    return num_pages


def _largest_page_bytes(job: Join, runner: Runner) -> int:
    """All ranks get the same number of pages, so the one with the most KV heads decides what fits."""
    most_heads = math.ceil(job.spec.num_kv_heads / job.config.tensor_parallel_size)
    return runner.page_bytes // len(runner.model.shard.kv_heads) * most_heads


def _rehearse(runner: Runner, counts: list[int], progress: Stage) -> None:
    """A real step on the scratch page."""
    plan = StepPlan(
        rows=[runner.padding_row] * len(counts),
        starts=[0] * len(counts),
        counts=counts,
        token_ids=[0] * sum(counts),
        sampled=list(range(len(counts))),
    )
    runner.launch(plan, progress.advance).wait()


def largest_step(token_budget: int, max_num_seqs: int, max_len: int) -> list[int]:
    """Token counts that use the whole budget and sample as many rows as can be, fewest first."""
    num_sequences = min(max_num_seqs, token_budget)
    return sorted(min(len(even_part(token_budget, i, num_sequences)), max_len) for i in range(num_sequences))
