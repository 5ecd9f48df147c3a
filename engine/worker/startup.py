"""A rank's start-up, from rendezvous to serving, one heartbeat stage at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NoReturn

import torch

from stallwatch.engine import distributed
from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.loading.reader import WeightReader
from stallwatch.engine.loading.remote_host import files_on_this_host
from stallwatch.engine.model_config.parsing import choose_max_len
from stallwatch.engine.model_config.quantization import rounding_for
from stallwatch.engine.model_config.sharding import shard_for, weight_table
from stallwatch.engine.model_config.spec import ModelSpec, TransformersSpec
from stallwatch.engine.models.decoder import Decoder
from stallwatch.engine.models.transformers_backend import TransformersModel
from stallwatch.engine.models.weights import Weights
from stallwatch.engine.process_setup import importing
from stallwatch.engine.scheduler.plan import PAGE_SIZE
from stallwatch.engine.scheduler.scheduler import Scheduler
from stallwatch.engine.worker.cuda_graphs import CudaCapture, graph_sizes
from stallwatch.engine.worker.device_config import DeviceConfig, configure_device
from stallwatch.engine.worker.device_selection import capabilities_of, common_capabilities, select_device
from stallwatch.engine.worker.dummy_steps import DummySteps, largest_step
from stallwatch.engine.worker.loop import AnyRunner, run_driver, run_follower
from stallwatch.engine.worker.memory import MemoryPlan, plan_memory, weight_bytes_of
from stallwatch.engine.worker.messages import (
    AllCapabilities,
    AllocateCache,
    CacheCapacity,
    Channel,
    Hello,
    Join,
    Load,
    Loaded,
    Proceed,
    RankPlacement,
    Ready,
)
from stallwatch.engine.worker.model_runner import ModelRunner
from stallwatch.engine.worker.rendezvous import Rendezvous
from stallwatch.engine.worker.transformers_runner import TransformersRunner
from stallwatch.watchdog.heartbeat import add_facts, stage


@dataclass(frozen=True)
class _Model:
    runner: AnyRunner
    memory: MemoryPlan
    max_len: int
    vocab_size: int
    page_bytes: int
    """All ranks get the same number of pages, so the one with the most KV heads decides what fits."""


@torch.inference_mode()
def start_and_serve(rank: int, frontend: Channel, peers: list[Channel]) -> NoReturn:
    try:
        job, device_config, group = _join(rank, frontend)
        if isinstance(job.spec, ModelSpec):
            model = _load(job.config, job.spec, device_config, group, frontend)
        else:
            model = _load_with_transformers(job.config, job.spec, device_config, frontend)
        num_pages = _warm_up(model, device_config, frontend)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise SetupError(
            f"Rank {rank} ran out of memory while starting ({str(error).split('. If ')[0]}). "
            "Lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs."
        ) from None
    with stage("serving", unit="steps") as steps:
        frontend.send(Ready(device_config.description))
        if rank > 0:
            run_follower(peers[0], model.runner, steps)
        caches_prefixes = job.config.enable_prefix_caching and isinstance(job.spec, ModelSpec)
        scheduler = Scheduler(num_pages, device_config.max_num_seqs, device_config.token_budget, caches_prefixes)
        run_driver(frontend, peers, scheduler, model.runner, device_config.overlaps, steps)


def _join(rank: int, frontend: Channel) -> tuple[Join, DeviceConfig, distributed.Group]:
    with stage("rendezvous"):
        placement = frontend.expect(RankPlacement)
        rendezvous = Rendezvous(placement.store_address)
        frontend.send(rendezvous.open() if rank == 0 else Hello())
        job = frontend.expect(Join)
        size = job.config.tensor_parallel_size
        local_config = replace(job.config, tensor_parallel_size=placement.num_local)
        device, num_sharing = select_device(local_config, placement.local_rank)
        add_facts(device=str(device), torch=str(torch.__version__))
        if device.type == "cuda":  # NVML's indices needn't be CUDA's
            add_facts(gpu_uuid=f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        frontend.send(capabilities_of(device))
        common = common_capabilities(frontend.expect(AllCapabilities).by_rank)
        device_config = configure_device(local_config, job.spec, device, num_sharing, common)
        if size == 1:
            return job, device_config, distributed.Group()
        shares_gpu = device_config.on_gpu and job.config.share_gpus
        distributed.apply_default_settings(rank, job.host.ras_port, shares_gpu, spans_hosts=placement.num_local < size)
        store = rendezvous.join(job.host, size)
    with stage("comm_init"):
        add_facts(backend="nccl" if device_config.on_gpu else "gloo")
        return job, device_config, distributed.connect(store, rank, size, device_config.device)


def _load(
    config: EngineConfig, spec: ModelSpec, device_config: DeviceConfig, group: distributed.Group, frontend: Channel
) -> _Model:
    max_len = choose_max_len(config.max_model_len, spec.max_len)
    shard = shard_for(spec, group.rank, group.size)
    table = weight_table(spec, shard)
    memory = plan_memory(config, device_config, weight_bytes_of(table, device_config))
    with stage("download"):  # the API server downloads, once for all ranks that share its files
        files = frontend.expect(Load).files
        if files and config.uses_ray:
            files = files_on_this_host(files, config, spec)
    with stage("weight_load", total=sum(map(len, table.values())), unit="tensors") as loading:
        rounding = rounding_for(config.quantization, spec.quantization, has_weights=files is not None)
        reader = WeightReader(
            table,
            files,
            device_config.dtype,
            device_config.device,
            loading.advance,
            rounding,
            device_config.multiplies_fp8,
        )
        weights = Weights(reader, device_config.make_linear, device_config.kernels)
        decoder = Decoder(spec, shard, group, weights, max_len)
        del reader, weights  # unmaps the files
        runner = ModelRunner(decoder, device_config.kernels, device_config.max_num_seqs, max_len)
        frontend.send(Loaded(spec.vocab_size, max_len))
        frontend.expect(Proceed)
    most_heads = math.ceil(spec.num_kv_heads / group.size)
    return _Model(runner, memory, max_len, spec.vocab_size, runner.page_bytes // len(shard.kv_heads) * most_heads)


def _load_with_transformers(
    config: EngineConfig, spec: TransformersSpec, device_config: DeviceConfig, frontend: Channel
) -> _Model:
    with importing():
        backend = TransformersModel(spec, config)
    itemsize = device_config.dtype.itemsize
    memory = plan_memory(config, device_config, backend.num_parameters * itemsize)
    with stage("download"):
        frontend.expect(Load)
    with stage("weight_load", unit="modules") as loading:
        loaded = backend.load(device_config.dtype, device_config.device, loading.advance)
        runner = TransformersRunner(
            loaded, device_config.kernels.sample, device_config.max_num_seqs, lambda: loading.advance(0)
        )
        frontend.send(Loaded(runner.vocab_size, backend.max_len))
        frontend.expect(Proceed)
    page_bytes = backend.cached_values_per_token * PAGE_SIZE * itemsize
    return _Model(runner, memory, backend.max_len, runner.vocab_size, page_bytes)


def _warm_up(model: _Model, device_config: DeviceConfig, frontend: Channel) -> int:
    """Returns the size of the cache in pages, which is the same on all ranks."""
    runner, max_len = model.runner, model.max_len
    steps = DummySteps(runner, device_config.max_num_seqs, model.vocab_size)
    decode_and_chunk = [1, min(2, max_len)]  # between them they use every kernel
    if device_config.on_gpu:
        with stage("compile", unit="layers") as compiling:
            steps.run(decode_and_chunk, compiling)
            steps.run_with_every_option(decode_and_chunk[-device_config.max_num_seqs :], compiling, top_k=1)
    with stage("kv_cache") as profiling:
        if device_config.on_gpu:
            counts = largest_step(device_config.token_budget, device_config.max_num_seqs, max_len)
            steps.run_with_every_option(counts, profiling, top_k=model.vocab_size - 1)
        frontend.send(CacheCapacity(model.memory.count_pages(model.page_bytes, max_len)))
        num_pages = frontend.expect(AllocateCache).num_pages
        if isinstance(runner, ModelRunner):
            runner.allocate_cache(num_pages)
    if device_config.records_graphs and isinstance(runner, ModelRunner):
        sizes = graph_sizes(device_config.max_num_seqs)
        with stage("graph_capture", total=len(sizes), unit="graphs") as capturing:
            runner.capture_graphs(sizes, CudaCapture(), capturing.advance)
    with stage("warmup", unit="layers") as warming:
        steps.run(decode_and_chunk, warming)
        steps.run([1], warming)
    return num_pages
