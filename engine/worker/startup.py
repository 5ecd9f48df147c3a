"""A rank's start-up, from rendezvous to serving, one heartbeat stage at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import NoReturn

import torch

from stallwatch.engine import distributed
from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels.backend import import_triton
from stallwatch.engine.loading.remote_host import files_on_this_host, vision_beside
from stallwatch.engine.model_config.cache_spec import cache_specs
from stallwatch.engine.model_config.parsing import choose_max_len
from stallwatch.engine.model_config.sharding import shard_for, weight_table
from stallwatch.engine.model_config.spec import ModelSpec, TransformersSpec
from stallwatch.engine.models.decoder import Decoder
from stallwatch.engine.models.encoder import Encoder
from stallwatch.engine.scheduler.pages import PagePool
from stallwatch.engine.scheduler.pooling import PoolingScheduler, WholePromptScheduler
from stallwatch.engine.scheduler.scheduler import Scheduler
from stallwatch.engine.worker.adapter_rows import lora_for
from stallwatch.engine.worker.cache import CacheCosts, costs_of
from stallwatch.engine.worker.device_config import DeviceConfig, configure_device, wants_c_kernels
from stallwatch.engine.worker.device_selection import capabilities_of, common_capabilities, expects_gpu, select_device
from stallwatch.engine.worker.image_encoder import ImageEncoder
from stallwatch.engine.worker.load_transformers import load_transformers_encoder, load_with_transformers
from stallwatch.engine.worker.load_weights import open_weights
from stallwatch.engine.worker.loaded_model import LoadedModel
from stallwatch.engine.worker.loop import run_driver, run_follower
from stallwatch.engine.worker.memory import plan_memory, tower_bytes_of, weight_bytes_of
from stallwatch.engine.worker.messages import (
    AllCapabilities,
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
from stallwatch.engine.worker.pooling_runner import EncoderBody, PoolingRunner, read_classifier
from stallwatch.engine.worker.rendezvous import Rendezvous
from stallwatch.engine.worker.speculation import make_speculator, with_draft_model
from stallwatch.engine.worker.standby import Standby
from stallwatch.engine.worker.warm_up import warm_up
from stallwatch.watchdog.heartbeat import add_facts, stage


@torch.inference_mode()
def start_and_serve(
    rank: int, frontend: Channel, peers: list[Channel], standby: Standby | None = None, kept: LoadedModel | None = None
) -> NoReturn:
    """`standby` is for a rank that is to leave one. `kept` is the model of one that was forked from it."""
    try:
        job, device_config, connect = _join(rank, frontend, standby)
        keeps_model = bool(standby or kept) and not device_config.on_gpu
        if not keeps_model:
            connect()
        with _kept(kept, frontend) if kept else _loaded(job, device_config, rank, frontend) as model:
            if rank == 0 and not kept and job.config.enable_speculative_decoding and job.speculation.draft_model:
                model = with_draft_model(model, job.speculation.draft_model, device_config)
            if standby and keeps_model:
                standby.leave(functools.partial(start_and_serve, rank, kept=model))
            frontend.send(Loaded(model.vocab_size, model.max_len))
            known_size = frontend.expect(Proceed).cache_size
        if keeps_model:  # only now, because a fork would copy gloo without its threads
            connect()
        speculates = job.config.enable_speculative_decoding and isinstance(model.runner, ModelRunner)
        size = warm_up(model, device_config, frontend, known_size, speculates)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise SetupError(
            f"Rank {rank} ran out of memory while starting ({str(error).split('. If ')[0]}). "
            "Lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs."
        ) from None
    with stage("serving", unit="steps") as steps:
        caches_prefixes = job.config.enable_prefix_caching and model.can_cache_prefixes(size)
        pooler, token_budget = job.spec.pooler, device_config.token_budget
        caches_prefixes &= pooler is None or pooler.reuses_prefixes
        description = (model.description or device_config.description) + ", with a draft model" * bool(model.draft)
        frontend.send(Ready(description, caches_prefixes, device_config.max_num_seqs, token_budget))
        if rank > 0:
            run_follower(peers[0], model.runner, steps)
        window = model.cache_costs.window
        if pooler and not pooler.is_causal:
            whole = WholePromptScheduler(size.num_pages, size.max_num_seqs, token_budget, model.max_len)
            run_driver(frontend, peers, whole, model.runner, device_config.overlaps, steps)
        encoder = speculator = None
        on_progress = functools.partial(steps.advance, 0)
        if model.vision:
            encoder = ImageEncoder(model.vision, job.config, device_config, on_progress)
        if speculates:
            speculator = make_speculator(job.speculation, model.draft, device_config, caches_prefixes, on_progress)
        scheduler = (PoolingScheduler if pooler else Scheduler)(
            size.num_pages,
            size.max_num_seqs,
            token_budget,
            caches_prefixes,
            PagePool(size.num_window_pages, window) if window else None,
            model.rope_switch_len,
            job.config.max_loras,
            encoder.support if encoder else None,
            speculator,
            size.num_cached_states,
        )
        run_driver(frontend, peers, scheduler, model.runner, device_config.overlaps, steps, encoder)


def _join(rank: int, frontend: Channel, standby: Standby | None) -> tuple[Join, DeviceConfig, Callable[[], None]]:
    """The function that it returns connects the ranks."""
    with stage("rendezvous"):
        placement = frontend.expect(RankPlacement)
        rendezvous = Rendezvous(placement.store_address)
        frontend.send(rendezvous.open() if rank == 0 else Hello())
        job = frontend.expect(Join)
        if standby and expects_gpu(job.config):
            import_triton()
            standby.leave(functools.partial(start_and_serve, rank))
        size = job.config.tensor_parallel_size
        local_config = replace(job.config, tensor_parallel_size=placement.num_local)
        device, num_sharing = select_device(local_config, placement.local_rank)
        add_facts(device=str(device), torch=str(torch.__version__))
        if device.type == "cuda":  # NVML's indices needn't be CUDA's
            add_facts(gpu_uuid=f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        frontend.send(capabilities_of(device, wants_c_kernels(job.config, job.spec)))
        common = common_capabilities(frontend.expect(AllCapabilities).by_rank)
        device_config = configure_device(local_config, job.spec, device, num_sharing, common)
        if size == 1:
            return job, device_config, lambda: None
        shares_gpu = device_config.on_gpu and job.config.share_gpus
        distributed.apply_default_settings(rank, job.host.ras_port, shares_gpu, spans_hosts=placement.num_local < size)
        store = rendezvous.join(job.host, size)
        has_kernels = device_config.on_gpu or (wants_c_kernels(job.config, job.spec) and not common.c_obstacle)
        tries_custom = has_kernels and placement.num_local == size and not job.config.disable_custom_all_reduce

    def connect() -> None:
        with stage("comm_init"):
            add_facts(backend="nccl" if device_config.on_gpu else "gloo")
            distributed.connect(store, rank, size, device_config.device, tries_custom)

    return job, device_config, connect


@contextmanager
def _kept(model: LoadedModel, frontend: Channel) -> Iterator[LoadedModel]:
    with stage("weight_load"):
        frontend.expect(Load)
        yield model


def _loaded(
    job: Join, device_config: DeviceConfig, rank: int, frontend: Channel
) -> AbstractContextManager[LoadedModel]:
    """The stage `weight_load` lasts until the block ends."""
    if isinstance(job.spec, TransformersSpec) and job.spec.pooler:
        return load_transformers_encoder(job.config, job.spec, job.spec.pooler, device_config, frontend)
    if isinstance(job.spec, TransformersSpec):
        return load_with_transformers(job.config, job.spec, device_config, frontend)
    group = distributed.Group(rank, job.config.tensor_parallel_size)
    return _load(job.config, job.spec, device_config, group, frontend)


@contextmanager
def _load(
    config: EngineConfig, spec: ModelSpec, device_config: DeviceConfig, group: distributed.Group, frontend: Channel
) -> Iterator[LoadedModel]:
    max_len = choose_max_len(config.max_model_len, spec.max_len)
    shard = shard_for(spec, group.rank, group.size)
    table = weight_table(spec, shard)
    lora, lora_bytes = lora_for(table, config, device_config)
    memory = plan_memory(config, device_config, weight_bytes_of(table, device_config) + lora_bytes)
    with stage("download"):  # the API server downloads, once for all ranks that share its files
        files = frontend.expect(Load).files
        if files and config.uses_ray:
            files = files_on_this_host(files, config, spec)
    memory = replace(memory, weight_bytes=weight_bytes_of(table, device_config, files) + lora_bytes)
    vision = vision_beside(files, spec.vision)
    if vision and files and device_config.on_gpu and group.rank == 0:
        memory = replace(memory, tower_bytes=tower_bytes_of(vision, device_config))
    with stage("weight_load", total=sum(map(len, table.values())), unit="tensors") as loading:
        weights = open_weights(config, spec, table, files, device_config, loading.advance, lora)
        classifier = read_classifier(spec.pooler, weights) if spec.pooler else []
        if spec.encoder and spec.pooler:
            body = EncoderBody(Encoder(spec, shard, group, weights), device_config.kernels, device_config.device)
            del weights
            pooling = PoolingRunner(body, spec.pooler, classifier, device_config.max_num_seqs)
            yield LoadedModel(pooling, memory, max_len, spec.vocab_size, CacheCosts(page_bytes=0))
            return
        decoder = Decoder(spec, shard, group, weights)
        del weights  # unmaps the files
        kv_dtype = device_config.cache_dtype(config)
        runner = ModelRunner(decoder, device_config.kernels, device_config.max_num_seqs, max_len, kv_dtype)
        all_specs = (cache_specs(spec, shard_for(spec, rank, group.size)) for rank in range(group.size))
        all_costs = (costs_of(specs, max_len, device_config.dtype, kv_dtype) for specs in all_specs)
        costs = replace(functools.reduce(CacheCosts.at_least, all_costs), caches_states=config.enable_prefix_caching)
        served = PoolingRunner(runner, spec.pooler, classifier, device_config.max_num_seqs) if spec.pooler else runner
        yield LoadedModel(served, memory, max_len, spec.vocab_size, costs, spec.rope_switch_len, vision)
