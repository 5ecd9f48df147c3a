"""The hooks for vLLM."""

from __future__ import annotations

import time
from typing import Any

from ..heartbeat import MAX_DESCRIBED_REQUESTS
from . import reporter
from .patching import Hook
from .wrappers import (
    COUNT_GRAPHS,
    after,
    before,
    counts_weights,
    is_control_call,
    is_stage,
    is_step,
    manages_stage,
    starts_serving,
)

_FEATURES = {"structured_output_request": "grammar", "lora_request": "lora", "mm_features": "multimodal"}


def _set_rank(rank: int, config: Any) -> None:
    parallel = config.parallel_config
    dp = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
    size, tp_size, pp_size = parallel.world_size, parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    is_global = parallel.distributed_executor_backend == "external_launcher"
    if is_global:
        size //= parallel.data_parallel_size
    reporter.set_rank(
        number=rank if is_global else dp * size + rank,
        dp=dp,
        pp=rank % size // (size // pp_size) if pp_size > 1 else None,
        tp=rank % tp_size if tp_size > 1 else None,
    )


def _on_worker_created(self: Any, all_kwargs: Any) -> None:
    arguments = all_kwargs[self.rpc_rank]
    _set_rank(arguments["rank"], arguments["vllm_config"])


def _on_device_init(self: Any) -> None:
    """The first call that a plugin, which is loaded later than our start-up hook, is in time for."""
    _set_rank(self.worker.rank, self.vllm_config)
    reporter.report_steps()


def _on_core_created(core: Any) -> None:
    if getattr(core.step_fn, "__code__", None) is not _STEP_CODE:
        raise TypeError("a subclass has steps of its own, which are not counted")
    reporter.report_replica(core, _read_replica)


def _read_replica(core: Any, with_batch: bool) -> dict[str, Any]:
    scheduler, state = core.scheduler, reporter.state
    # The core of an in-process engine has no queue, and steps only when its caller says so.
    inputs = [kind.name for kind, _ in list(core.input_queue.queue)] if hasattr(core, "input_queue") else None
    num_unread = (inputs or []).count("ADD")
    oldest, running = next(iter(scheduler.requests.values()), None), scheduler.running[:]
    has_work = inputs is not None and scheduler.get_num_unfinished_requests() + num_unread > 0  # 0 while paused
    parallel = core.vllm_config.parallel_config
    return {
        "dp": getattr(parallel, "data_parallel_index", parallel.data_parallel_rank),
        "is_due": has_work or state.is_in_step,
        "is_in_control_call": state.is_in_control_call or _is_paused(scheduler),
        "is_independent": parallel.data_parallel_size == 1,  # as vLLM sets it for each replica of a dense model
        "num_requests": len(scheduler.requests) + num_unread,
        "oldest_request_s": oldest and max(time.time() - oldest.arrival_time, 0),
        "batch_size": len(running),
        "batch": [_describe(each) for each in running[-MAX_DESCRIBED_REQUESTS:] if with_batch],
    }


def _is_paused(scheduler: Any) -> bool:
    return hasattr(scheduler, "pause_state") and scheduler.pause_state.name != "UNPAUSED"


def _describe(request: Any) -> dict[str, Any]:
    features = [name for attribute, name in _FEATURES.items() if getattr(request, attribute, None)]
    params = request.sampling_params
    has_logprobs = params is not None and (params.logprobs, params.prompt_logprobs) != (None, None)
    return {
        "id": str(request.request_id)[:100],
        "num_prompt_tokens": request.num_prompt_tokens,
        "num_output_tokens": request.num_output_tokens,
        "features": features + ["logprobs"] * has_logprobs,
    }


_core_step = is_step(lambda _, result: result[1])  # a scheduler that admits nothing spins through empty steps
_STEP_CODE = _core_step(print, "").__code__
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_CPU_WORKER = "vllm.v1.worker.cpu_worker:CPUWorker"
_WRAPPER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
_CORE = "vllm.v1.engine.core:EngineCore"

HOOKS = [
    Hook(f"{_WRAPPER}.init_worker", "import", is_stage),
    Hook(f"{_WRAPPER}.init_worker", "import", before(_on_worker_created)),
    Hook(f"{_WRAPPER}.init_device", "import", before(_on_device_init)),
    Hook("vllm.distributed.parallel_state:init_distributed_environment", "rendezvous", is_stage),
    Hook("vllm.distributed.parallel_state:initialize_model_parallel", "comm_init", is_stage),
    Hook("vllm.distributed.parallel_state:GroupCoordinator.__init__", "comm_init", is_stage),
    Hook("vllm.model_executor.model_loader.weight_utils:download_weights_from_hf", "download", is_stage),
    Hook(f"{_WORKER}.load_model", "weight_load", is_stage),
    Hook(
        "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights",
        "weight_load",
        counts_weights,
    ),
    Hook(f"{_WORKER}.determine_available_memory", "kv_cache", is_stage),
    Hook(f"{_CPU_WORKER}.determine_available_memory", "kv_cache", is_stage),
    Hook(f"{_WORKER}.initialize_from_config", "kv_cache", is_stage),
    Hook("vllm.compilation.monitor:monitor_torch_compile", "compile", manages_stage),
    Hook("vllm.model_executor.warmup.kernel_warmup:kernel_warmup", "compile", is_stage),
    Hook("vllm.v1.worker.gpu.model_runner:GPUModelRunner.capture_model", "graph_capture", is_stage),
    Hook("vllm.v1.worker.gpu_model_runner:GPUModelRunner.capture_model", "graph_capture", is_stage, is_optional=True),
    COUNT_GRAPHS,
    Hook(f"{_WORKER}.compile_or_warm_up_model", "warmup", is_stage),
    Hook(f"{_CPU_WORKER}.compile_or_warm_up_model", "warmup", is_stage),
    Hook("vllm.entrypoints.llm:LLM.__init__", "warmup", starts_serving),
    Hook(f"{_WRAPPER}.execute_model", "serving", is_step(lambda args, _: args[1].total_num_scheduled_tokens)),
    Hook(f"{_CORE}.__init__", "serving", after(_on_core_created)),
    Hook(f"{_CORE}.step", "serving", _core_step),
    Hook(f"{_CORE}.step_with_batch_queue", "serving", _core_step),
    Hook(f"{_CORE}Proc._invoke_utility_method", "serving", is_control_call),
]
