"""Loads a model that runs through transformers. The stage `weight_load` lasts until each block ends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.model_config.spec import PoolerSpec, TransformersSpec
from stallwatch.engine.models.transformers_backend import TransformersModel
from stallwatch.engine.models.transformers_encoder import TransformersEncoder
from stallwatch.engine.process_setup import importing
from stallwatch.engine.scheduler.plan import PAGE_SIZE
from stallwatch.engine.worker.cache import CacheCosts
from stallwatch.engine.worker.device_config import DeviceConfig
from stallwatch.engine.worker.loaded_model import LoadedModel
from stallwatch.engine.worker.memory import plan_memory
from stallwatch.engine.worker.messages import (
    Channel,
    Load,
)
from stallwatch.engine.worker.pooling_runner import PoolingRunner, TransformersBody
from stallwatch.engine.worker.transformers_runner import TransformersRunner
from stallwatch.watchdog.heartbeat import stage


@contextmanager
def load_with_transformers(
    config: EngineConfig, spec: TransformersSpec, device_config: DeviceConfig, frontend: Channel
) -> Iterator[LoadedModel]:
    with importing():
        backend = TransformersModel(spec, config)
    itemsize = device_config.dtype.itemsize
    memory = plan_memory(config, device_config, backend.num_parameters * itemsize)
    with stage("download"):
        frontend.expect(Load)
    with stage("weight_load", unit="modules") as loading:
        loaded = backend.load(device_config.dtype, device_config.device, loading.advance)
        runner = TransformersRunner(
            loaded,
            device_config.kernels.sample,
            device_config.max_num_seqs,
            lambda: loading.advance(0),
            backend.rope_switch_len,
        )
        costs = CacheCosts(page_bytes=backend.cached_values_per_token * PAGE_SIZE * itemsize)
        yield LoadedModel(runner, memory, backend.max_len, runner.vocab_size, costs, backend.rope_switch_len)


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
