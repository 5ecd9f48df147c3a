"""The last part of a rank's start-up: compiling kernels, sizing the cache and capturing graphs."""

from __future__ import annotations

from stallwatch.engine.worker.cuda_graphs import CudaCapture, decode_shapes
from stallwatch.engine.worker.device_config import DeviceConfig
from stallwatch.engine.worker.dummy_steps import DummySteps, largest_step, smaller_steps
from stallwatch.engine.worker.loaded_model import LoadedModel
from stallwatch.engine.worker.messages import CacheSize, Channel
from stallwatch.engine.worker.model_runner import ModelRunner
from stallwatch.engine.worker.speculation import most_verified_tokens
from stallwatch.watchdog.heartbeat import Stage, stage


def warm_up(
    model: LoadedModel,
    device_config: DeviceConfig,
    frontend: Channel,
    known_size: CacheSize | None = None,
    speculates: bool = False,
) -> CacheSize:
    """Returns the size of the cache, which is the same on all ranks."""
    runner, max_len = model.runner, model.max_len
    draft = model.draft.runner if model.draft else None
    steps = DummySteps(runner, device_config.max_num_seqs, model.vocab_size)
    decode_and_chunk = [1, min(2, max_len)]  # between them they use every kernel
    largest = largest_step(device_config.token_budget, device_config.max_num_seqs, max_len)
    if device_config.on_gpu:
        with stage("compile", unit="layers") as compiling:
            steps.run_checked(decode_and_chunk, compiling)
            if model.paged_runner:
                for num_tokens in smaller_steps(sum(largest)):
                    steps.run(largest_step(num_tokens, device_config.max_num_seqs, max_len), compiling)
            steps.run_with_every_option(decode_and_chunk[-device_config.max_num_seqs :], compiling)
            if draft:
                _compile_draft_model(draft, device_config.token_budget, compiling)
    with stage("kv_cache") as profiling:
        if device_config.on_gpu and known_size is None:
            steps.run_with_every_option(largest, profiling)
        frontend.send(known_size or model.memory.size_cache(model.cache_costs, max_len))
        size = frontend.expect(CacheSize)
        if model.paged_runner:
            model.paged_runner.cache.allocate(size)
        if draft:
            draft.cache.allocate(CacheSize(size.num_pages, size.num_pages, draft.padding_row))
    if device_config.records_graphs and isinstance(runner, ModelRunner):
        _record_graphs(runner, draft, device_config, speculates)
    with stage("warmup", unit="layers") as warming:
        # The graphs may have taken the memory that it needs. And it loads kernels, if it wasn't run for the cache.
        if device_config.on_gpu and (device_config.records_graphs or known_size):
            steps.run_with_every_option(largest, warming)
        steps.run_checked(decode_and_chunk, warming)
        steps.run([1], warming)
    return size


def _compile_draft_model(draft: ModelRunner, token_budget: int, progress: Stage) -> None:
    steps = DummySteps(draft, draft.padding_row, draft.model.spec.vocab_size)
    longest = min(token_budget, draft.max_len)
    for num_tokens in (1, min(2, longest), *smaller_steps(longest), longest):
        steps.run([num_tokens], progress)


def _record_graphs(
    runner: ModelRunner, draft: ModelRunner | None, device_config: DeviceConfig, speculates: bool
) -> None:
    if not device_config.on_gpu:
        for each in filter(None, (runner, draft)):
            each.use_cpu_graphs()
        return
    most_verified = most_verified_tokens(device_config) if speculates else 0
    shapes = runner.graph_shapes(device_config.token_budget, most_verified)
    draft_shapes = decode_shapes(most_verified) if draft else []
    with stage("graph_capture", total=len(shapes) + len(draft_shapes), unit="graphs") as capturing:
        runner.capture_graphs(shapes, CudaCapture(), capturing.advance)
        if draft:
            draft.capture_graphs(draft_shapes, CudaCapture(), capturing.advance)
