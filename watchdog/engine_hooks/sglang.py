"""The hooks for SGLang."""

from __future__ import annotations

import time
from typing import Any

from ..heartbeat import MAX_DESCRIBED_REQUESTS
from . import reporter
from .patching import Hook
from .wrappers import COUNT_GRAPHS, before, counts_weights, is_control_call, is_stage, is_step, starts_serving

_FEATURES = {"grammar": "grammar", "lora_id": "lora", "multimodal_inputs": "multimodal", "return_logprob": "logprobs"}


def _on_scheduler_started(tp_rank: int, pp_rank: int, dp_rank: int | None) -> None:
    reporter.set_rank(dp=dp_rank, pp=pp_rank, tp=tp_rank)


def _on_loop_started(self: Any) -> None:
    reporter.report_replica(self, _read_replica)


def _read_replica(scheduler: Any, with_batch: bool) -> dict[str, Any]:
    state = reporter.state
    current = getattr(scheduler, "cur_batch_for_debug", None) or getattr(scheduler, "cur_batch", None)
    batch = [each for each in (current or scheduler.running_batch).reqs if not each.finished()]
    requests = {*batch, *scheduler.waiting_queue, *(e for e in scheduler.running_batch.reqs if not e.finished())}
    is_paused = scheduler.pause_state.paused if hasattr(scheduler, "pause_state") else scheduler._engine_paused
    queued_at = min(filter(None, (each.time_stats.wait_queue_entry_time for each in requests)), default=None)
    return {
        "dp": state.rank.get("dp"),
        "is_due": state.is_in_step or (bool(requests) and not is_paused),
        "is_in_control_call": bool(state.is_in_control_call or is_paused),
        "num_requests": len(requests),
        "oldest_request_s": queued_at and max(time.perf_counter() - queued_at, 0),
        "batch_size": len(batch),
        "batch": [_describe(each) for each in batch[-MAX_DESCRIBED_REQUESTS:] if with_batch],
    }


def _describe(request: Any) -> dict[str, Any]:
    return {
        "id": str(request.rid)[:100],
        "num_prompt_tokens": len(request.origin_input_ids),
        "num_output_tokens": len(request.output_ids),
        "features": [name for attribute, name in _FEATURES.items() if getattr(request, attribute, None)],
    }


_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"

HOOKS = [
    Hook("sglang.srt.managers.scheduler:run_scheduler_process", "import", before(_on_scheduler_started)),
    Hook("sglang.srt.distributed.parallel_state:init_distributed_environment", "rendezvous", is_stage),
    Hook("sglang.srt.distributed.parallel_state:initialize_model_parallel", "comm_init", is_stage),
    Hook("sglang.srt.distributed.parallel_state:GroupCoordinator.__init__", "comm_init", is_stage),
    Hook("sglang.srt.model_loader.weight_utils:download_weights_from_hf", "download", is_stage),
    Hook(f"{_RUNNER}.load_model", "weight_load", is_stage),
    Hook("sglang.srt.model_loader.loader:DefaultModelLoader._get_all_weights", "weight_load", counts_weights),
    Hook(f"{_RUNNER}.alloc_memory_pool", "kv_cache", is_stage),
    Hook("sglang.srt.layers.deep_gemm_wrapper.compile_utils:_compile_deep_gemm_one_type_all", "compile", is_stage),
    Hook("sglang.srt.model_executor.runner.flashinfer_autotune:run_flashinfer_autotune_forward", "compile", is_stage),
    Hook(f"{_RUNNER}.init_cuda_graphs", "graph_capture", is_stage),
    COUNT_GRAPHS,
    Hook(f"{_SCHEDULER}.run_event_loop", "warmup", is_stage),  # until the server is ready
    Hook("sglang.srt.entrypoints.engine:Engine.__init__", "warmup", starts_serving),
    Hook(f"{_SCHEDULER}.run_event_loop", "serving", before(_on_loop_started)),
    Hook(f"{_SCHEDULER}.run_batch", "serving", is_step(lambda *_: True)),
    Hook(f"{_SCHEDULER}.process_input_requests", "serving", is_control_call),
]
