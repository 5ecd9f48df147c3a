"""A rank's way from rendezvous to serving, one heartbeat stage at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NoReturn

import torch

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.loading.guest import files_on_this_host
from stallwatch.engine.loading.reader import WeightReader
from stallwatch.engine.models.anatomy import ForeignSpec, ModelSpec
from stallwatch.engine.models.decoder import Decoder
from stallwatch.engine.models.foreign import ForeignModel
from stallwatch.engine.models.sharding import even_part, shard_for, weight_table
from stallwatch.engine.models.spec import choose_max_len
from stallwatch.engine.models.weights import Weights
from stallwatch.engine.presence import importing
from stallwatch.engine.ranks import group as collectives
from stallwatch.engine.ranks.foreign_runner import ForeignRunner
from stallwatch.engine.ranks.graphs import CudaCapture, graph_sizes
from stallwatch.engine.ranks.loop import AnyRunner, follow, lead
from stallwatch.engine.ranks.memory import MemoryPlan, plan_memory, weight_bytes_of
from stallwatch.engine.ranks.messages import Allocate, Fits, Hello, Join, Link, Load, Loaded, Proceed, Ready, Seat
from stallwatch.engine.ranks.placement import Placement, place
from stallwatch.engine.ranks.runner import Runner
from stallwatch.engine.scheduler.plan import PAGE_SIZE, StepPlan
from stallwatch.engine.scheduler.scheduler import Scheduler
from stallwatch.watchdog.heartbeat import Stage, add_facts, stage


@dataclass(frozen=True)
class _Model:
    runner: AnyRunner
    memory: MemoryPlan
    max_len: int
    page_bytes: int
    """All ranks get the same number of pages, so the one with the most KV heads decides what fits."""


@torch.inference_mode()
def start_and_serve(rank: int, front: Link, peers: list[Link]) -> NoReturn:
    try:
        job, placement, group = _join(rank, front)
        if isinstance(job.spec, ModelSpec):
            model = _load(job.config, job.spec, placement, group, front)
        else:
            model = _load_foreign(job.config, job.spec, placement, front)
        num_pages = _warm_up(model, placement, front)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise SetupError(
            f"Rank {rank} ran out of memory while starting ({str(error).split('. If ')[0]}). "
            "Lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs."
        ) from None
    with stage("serving", unit="steps") as steps:
        front.send(Ready(placement.description))
        if rank > 0:
            follow(peers[0], model.runner, steps)
        caches_prefixes = job.config.enable_prefix_caching and isinstance(job.spec, ModelSpec)
        scheduler = Scheduler(num_pages, placement.max_num_seqs, placement.token_budget, caches_prefixes)
        lead(front, peers, scheduler, model.runner, placement.overlaps, steps)


def _join(rank: int, front: Link) -> tuple[Join, Placement, collectives.Group]:
    with stage("rendezvous"):
        seat = front.expect(Seat)
        meeting = collectives.Meeting(seat.store_address)
        front.send(meeting.open() if rank == 0 else Hello())
        job = front.expect(Join)
        size = job.config.tensor_parallel_size
        placement = place(replace(job.config, tensor_parallel_size=seat.num_local), job.spec, seat.local_rank)
        add_facts(device=str(placement.device), torch=str(torch.__version__))
        if placement.on_gpu:  # NVML's indices needn't be CUDA's
            add_facts(gpu_uuid=f"GPU-{torch.cuda.get_device_properties(placement.device).uuid}")
        if size == 1:
            return job, placement, collectives.Group()
        shares_gpu = placement.on_gpu and job.config.share_gpus
        collectives.apply_default_settings(rank, job.host.ras_port, shares_gpu, spans_hosts=seat.num_local < size)
        store = meeting.join(job.host, size)
    with stage("comm_init"):
        add_facts(backend="nccl" if placement.on_gpu else "gloo")
        return job, placement, collectives.connect(store, rank, size, placement.device)


def _load(config: EngineConfig, spec: ModelSpec, placement: Placement, group: collectives.Group, front: Link) -> _Model:
    max_len = choose_max_len(config.max_model_len, spec.max_len)
    shard = shard_for(spec, group.rank, group.size)
    table = weight_table(spec, shard)
    memory = plan_memory(config, placement, weight_bytes_of(table, placement))
    with stage("download"):  # the front downloads, once for all ranks that share its files
        files = front.expect(Load).files
        if files and config.uses_ray:
            files = files_on_this_host(files, config, spec)
    with stage("weight_load", total=sum(map(len, table.values())), unit="tensors") as loading:
        rounds_to_fp8 = bool(config.quantization and not spec.fp8) or (bool(spec.fp8) and files is None)
        reader = WeightReader(table, files, placement.dtype, placement.device, loading.advance, rounds_to_fp8)
        weights = Weights(reader, placement.make_linear, placement.kernels.fused, placement.multiplies_fp8)
        decoder = Decoder(spec, shard, group, weights, max_len)
        del reader, weights  # unmaps the files
        runner = Runner(decoder, placement.kernels, placement.max_num_seqs, max_len)
        front.send(Loaded(spec.vocab_size, max_len))
        front.expect(Proceed)
    most_heads = math.ceil(spec.num_kv_heads / group.size)
    return _Model(runner, memory, max_len, runner.page_bytes // len(shard.kv_heads) * most_heads)


def _load_foreign(config: EngineConfig, spec: ForeignSpec, placement: Placement, front: Link) -> _Model:
    with importing():
        foreign = ForeignModel(spec, config)
    itemsize = placement.dtype.itemsize
    memory = plan_memory(config, placement, foreign.num_parameters * itemsize)
    with stage("download"):
        front.expect(Load)
    with stage("weight_load", unit="modules") as loading:
        loaded = foreign.load(placement.dtype, placement.device, loading.advance)
        runner = ForeignRunner(loaded, placement.kernels.sample, placement.max_num_seqs, lambda: loading.advance(0))
        front.send(Loaded(runner.vocab_size, foreign.max_len))
        front.expect(Proceed)
    return _Model(runner, memory, foreign.max_len, foreign.cached_values_a_token * PAGE_SIZE * itemsize)


def _warm_up(model: _Model, placement: Placement, front: Link) -> int:
    """Returns the size of the cache in pages, which is the same on all ranks."""
    runner, max_len = model.runner, model.max_len
    decode_and_chunk = [1, min(2, max_len)]  # between them they use every kernel
    if placement.on_gpu:
        with stage("compile", unit="layers") as compiling:
            _rehearse(runner, decode_and_chunk, compiling)
    with stage("kv_cache") as profiling:
        if placement.on_gpu:
            _rehearse(runner, largest_step(placement.token_budget, placement.max_num_seqs, max_len), profiling)
        front.send(Fits(model.memory.count_pages(model.page_bytes, max_len)))
        num_pages = front.expect(Allocate).num_pages
        if isinstance(runner, Runner):
            runner.allocate_cache(num_pages)
    if placement.records_graphs and isinstance(runner, Runner):
        sizes = graph_sizes(placement.max_num_seqs)
        with stage("graph_capture", total=len(sizes), unit="graphs") as capturing:
            runner.capture_graphs(sizes, CudaCapture(), capturing.advance)
    with stage("warmup", unit="layers") as warming:
        _rehearse(runner, decode_and_chunk, warming)
        _rehearse(runner, [1], warming)
    return num_pages


def _rehearse(runner: AnyRunner, counts: list[int], progress: Stage) -> None:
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
