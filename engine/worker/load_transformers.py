"""Loads a model that runs through transformers. The stage `weight_load` lasts until each block ends."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from stallwatch.engine.config import DTYPE_NAMES, EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels import four_bit, fp8
from stallwatch.engine.kernels.products import Matrix
from stallwatch.engine.model_config.quantization import Rounding, rounding_for
from stallwatch.engine.model_config.spec import PoolerSpec, TransformersSpec
from stallwatch.engine.models.transformers_backend import TransformersModel
from stallwatch.engine.models.transformers_batch import NotBatchable
from stallwatch.engine.models.transformers_decoder import TransformersDecoder
from stallwatch.engine.models.transformers_encoder import TransformersEncoder
from stallwatch.engine.models.transformers_layers import Layers, fuse_norms
from stallwatch.engine.models.transformers_probe import probe
from stallwatch.engine.process_setup import importing
from stallwatch.engine.scheduler.plan import PAGE_SIZE
from stallwatch.engine.worker.cache import CacheCosts
from stallwatch.engine.worker.device_config import DeviceConfig
from stallwatch.engine.worker.device_selection import capabilities_of
from stallwatch.engine.worker.loaded_model import LoadedModel
from stallwatch.engine.worker.memory import MemoryPlan, plan_memory
from stallwatch.engine.worker.messages import Channel, Load
from stallwatch.engine.worker.model_runner import ModelRunner
from stallwatch.engine.worker.pooling_runner import PoolingRunner, TransformersBody
from stallwatch.engine.worker.transformers_runner import TransformersRunner
from stallwatch.watchdog.heartbeat import stage


@contextmanager
def load_with_transformers(
    config: EngineConfig, spec: TransformersSpec, device_config: DeviceConfig, frontend: Channel
) -> Iterator[LoadedModel]:
    with importing():
        backend = TransformersModel(spec, config)
    stored_dtype = device_config.packed_dtype or device_config.dtype
    memory = plan_memory(config, device_config, backend.num_parameters * stored_dtype.itemsize)
    with stage("download"):
        frontend.expect(Load)
    with stage("weight_load", unit="modules") as loading:
        try:
            model, obstacle = _batched(backend, memory, stored_dtype, loading.advance), ""
        except NotBatchable as error:  # its traceback holds the weights, so they are loaded again only after it
            model, obstacle = None, str(error)
        yield model or _one_at_a_time(backend, spec, memory, obstacle, loading.advance)


def _batched(
    backend: TransformersModel, memory: MemoryPlan, stored_dtype: torch.dtype, on_progress: Callable[[], None]
) -> LoadedModel:
    """Return the model with our attention and our layers, or raise NotBatchable."""
    config, device_config = memory.config, memory.device_config
    dtype, device, kernels = device_config.dtype, device_config.device, device_config.kernels
    model = backend.load(stored_dtype, device, on_progress)
    layers = Layers(model, dtype, on_progress)
    probed = probe(model, backend.max_len, backend.rope_switch_len)
    make_head = device_config.make_head or device_config.make_linear
    round_ = functools.partial(_rounded, rounding_for(config.quantization, None, True), device_config)
    layers.pack(kernels.products, device_config.make_linear, make_head, round_)
    fuse_norms(model, kernels.fused)
    _release_memory(device_config)
    decoder = TransformersDecoder(probed, backend.rope_switch_len, dtype, device)
    kv_dtype = device_config.cache_dtype(config)
    runner = ModelRunner(decoder, kernels, device_config.max_num_seqs, backend.max_len, kv_dtype)
    return LoadedModel(
        runner,
        memory,
        backend.max_len,
        probed.vocab_size,
        runner.cache.costs,
        backend.rope_switch_len,
        description=f"{device_config.description}, through transformers",
    )


def _rounded(rounding: Rounding | None, device_config: DeviceConfig, weight: Tensor) -> Matrix:
    if rounding == "int4":
        groups = torch.arange(weight.shape[1]) // four_bit.MIN_GROUP
        return four_bit.select_columns(*four_bit.round_to_4_bits(weight), groups, 0)
    if rounding == "fp8":
        matrix = fp8.Fp8Matrix(*fp8.quantise(weight))
        suits_cublas = len(weight) % 16 == weight.shape[1] % 16 == 0
        return matrix if device_config.multiplies_fp8 and suits_cublas else matrix.dequantised().to(device_config.dtype)
    return weight


def _one_at_a_time(
    backend: TransformersModel,
    spec: TransformersSpec,
    memory: MemoryPlan,
    obstacle: str,
    on_progress: Callable[[], None],
) -> LoadedModel:
    """Return the model as transformers has it, with a cache of its own for each sequence."""
    config, device_config = memory.config, memory.device_config
    for flag, is_given in ("--quantization", config.quantization), ("--kv-cache-dtype", config.has_fp8_cache):
        if is_given:
            raise SetupError(
                f"This model runs on transformers' own layers, because {obstacle}. Those take no {flag}. Leave it out."
            )
    _release_memory(device_config)
    dtype = device_config.dtype if device_config.on_gpu else _dtype_for_torch(config, spec, device_config.device)
    memory = replace(memory, weight_bytes=backend.num_parameters * dtype.itemsize)
    runner = TransformersRunner(
        backend.load(dtype, device_config.device, on_progress),
        device_config.kernels,
        device_config.max_num_seqs,
        on_progress,
        backend.rope_switch_len,
    )
    costs = CacheCosts(page_bytes=backend.cached_values_per_token * PAGE_SIZE * dtype.itemsize)
    hardware = f"{device_config.description.partition(',')[0]}, {str(dtype).removeprefix('torch.')}"
    description = f"{hardware}, through transformers, one sequence at a time (slow: {obstacle})"
    return LoadedModel(
        runner, memory, backend.max_len, runner.vocab_size, costs, backend.rope_switch_len, description=description
    )


def _dtype_for_torch(config: EngineConfig, spec: TransformersSpec, cpu: torch.device) -> torch.dtype:
    """Unlike our kernels, torch's operators compute in the type that the weights have."""
    name = DTYPE_NAMES[config.dtype]
    if name == "auto":
        name = "bfloat16" if spec.checkpoint_dtype == "bfloat16" and capabilities_of(cpu).has_bfloat16 else "float32"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _release_memory(device_config: DeviceConfig) -> None:
    """The KV cache is sized by the peak of a GPU's memory, which weights that are gone must not count towards."""
    gc.collect()
    if device_config.on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


@contextmanager
def load_transformers_encoder(
    config: EngineConfig, spec: TransformersSpec, pooler: PoolerSpec, device_config: DeviceConfig, frontend: Channel
) -> Iterator[LoadedModel]:
    with importing():
        model = TransformersEncoder(spec, config)
    memory = plan_memory(config, device_config, model.num_parameters * device_config.dtype.itemsize)
    with stage("download"):
        frontend.expect(Load)
    with stage("weight_load", unit="modules") as loading:
        model.load(device_config.dtype, device_config.device, loading.advance)
        runner = PoolingRunner(TransformersBody(model, device_config.device), pooler, [], device_config.max_num_seqs)
        yield LoadedModel(runner, memory, model.max_len, model.vocab_size, CacheCosts(page_bytes=0))
