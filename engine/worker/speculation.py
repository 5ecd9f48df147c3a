"""Sets up speculative decoding. Only rank 0 drafts: to the other ranks, a draft is part of a step's plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from stallwatch.engine.distributed import Group
from stallwatch.engine.loading.speculative_config import lacks_weights, locate_draft_weights, on_this_host
from stallwatch.engine.model_config.sharding import WeightTable, shard_for, weight_table
from stallwatch.engine.model_config.speculation import DraftModel, Speculation
from stallwatch.engine.models.decoder import Decoder
from stallwatch.engine.models.mtp import MultiTokenPredictor
from stallwatch.engine.scheduler.prompt_lookup import PromptLookup
from stallwatch.engine.scheduler.speculator import Drafter, Speculator
from stallwatch.engine.worker.device_config import DeviceConfig
from stallwatch.engine.worker.draft_runner import DraftRunner
from stallwatch.engine.worker.load_weights import open_weights
from stallwatch.engine.worker.loaded_model import LoadedDraft, LoadedModel
from stallwatch.engine.worker.memory import weight_bytes_of
from stallwatch.engine.worker.model_drafter import ModelDrafter, MtpDrafter
from stallwatch.engine.worker.model_runner import ModelRunner
from stallwatch.watchdog.heartbeat import stage

_MOST_ON_THE_CPU = 32
_LEAST_ON_A_GPU, _MOST_ON_A_GPU = 16, 64


def most_verified_tokens(device_config: DeviceConfig) -> int:
    """The tokens of the largest step with drafts. On a GPU, the graphs for decodes serve these steps too."""
    if not device_config.on_gpu:
        return _MOST_ON_THE_CPU
    return max(_LEAST_ON_A_GPU, min(device_config.max_num_seqs, _MOST_ON_A_GPU))


def with_draft_model(model: LoadedModel, draft: DraftModel, device_config: DeviceConfig) -> LoadedModel:
    """Load it whole, and count its weights and its pages with the served model's."""
    served, draft = model.runner, on_this_host(draft)
    if not isinstance(served, ModelRunner) or lacks_weights(draft):
        return model
    spec, files = draft.spec, locate_draft_weights(draft)
    shard = shard_for(spec, 0, 1)
    table = weight_table(spec, shard)
    all_bytes = new_bytes = weight_bytes_of(table, device_config, files)
    vocabulary_of = None
    if spec.is_mtp_layer and isinstance(served.model, Decoder) and served.model.shard.num_ranks == 1:
        vocabulary_of = served.model
        shared: WeightTable = {name: table.pop(name) for name in ("embedding", "head") if name in table}
        new_bytes -= weight_bytes_of(shared, device_config, files)
    memory = replace(model.memory, weight_bytes=model.memory.weight_bytes + new_bytes)
    most_verified = most_verified_tokens(device_config)
    with stage("weight_load", total=sum(map(len, table.values())), unit="tensors") as loading:
        weights = open_weights(draft.config, spec, table, files, device_config, loading.advance)
        if spec.is_mtp_layer:
            max_tokens = max(device_config.token_budget, most_verified)
            decoder: Decoder = MultiTokenPredictor(spec, weights, max_tokens, vocabulary_of)
        else:
            decoder = Decoder(spec, shard, Group(), weights)
    max_num_seqs, max_len = min(device_config.max_num_seqs, most_verified // 2), min(model.max_len, spec.max_len)
    runner = ModelRunner(decoder, device_config.kernels, max_num_seqs, max_len, served.cache.kv_dtype)
    served.returns_hidden_states = runner.returns_hidden_states = spec.is_mtp_layer
    page_bytes = model.cache_costs.page_bytes + runner.cache.costs.page_bytes + runner.cache.costs.window_page_bytes
    return replace(
        model,
        memory=memory,
        cache_costs=replace(model.cache_costs, page_bytes=page_bytes),
        draft=LoadedDraft(runner, pass_cost=all_bytes / model.memory.weight_bytes),
    )


def make_speculator(
    speculation: Speculation,
    draft: LoadedDraft | None,
    device_config: DeviceConfig,
    cache_prefixes: bool,
    on_progress: Callable[[], None],
) -> Speculator:
    most_verified = most_verified_tokens(device_config)
    drafter: Drafter = PromptLookup(speculation.min_match_len)
    if draft:
        runner = DraftRunner(draft.runner, device_config.token_budget, cache_prefixes, on_progress)
        if isinstance(model := draft.runner.model, MultiTokenPredictor):
            drafter = MtpDrafter(runner, draft.pass_cost, most_verified, model.previous_hidden)
        else:
            drafter = ModelDrafter(runner, draft.pass_cost, most_verified)
    return Speculator(drafter, speculation.max_draft_len, most_verified, device_config.kernels.is_batch_invariant)
