"""The hooks for vLLM."""

from __future__ import annotations

import inspect
import time
from collections.abc import Iterator
from typing import Any

from ..heartbeat import MAX_DESCRIBED_REQUESTS, MAX_ID_CHARACTERS
from . import collectives, front, recorder, reporter, requests
from .census import Seen, address
from .patching import Hook
from .replica import Batch, Load, Replica, Request
from .reporter import OPEN_WORK, RECORD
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

_FEATURES = ("grammar", "lora", "multimodal", "logprobs")
_STATES = {
    "RUNNING": "running",
    "WAITING": "never_admitted",
    "PREEMPTED": "blocks",
    "WAITING_FOR_REMOTE_KVS": "remote_kv",
    "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR": "grammar",
    "WAITING_FOR_FSM": "grammar",
}
"""In any other, a request waits for its client's next input, or has finished and only keeps its blocks."""


def _replica_number(parallel: Any) -> int:
    return int(getattr(parallel, "data_parallel_index", parallel.data_parallel_rank))


def _set_rank(rank: int, config: Any) -> None:
    parallel = config.parallel_config
    dp = _replica_number(parallel)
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
    reporter.state.is_eager = bool(getattr(getattr(arguments["vllm_config"], "model_config", None), "enforce_eager", 0))


def _on_group_created(self: Any) -> None:
    """Without custom operators the compiler would trace our hooks, and its cache would depend on them."""
    if getattr(self, "use_custom_op_call", False) or reporter.state.is_eager:
        collectives.follow_communicators(type(self))
    if getattr(self, "unique_name", "") == "tp:0":
        reporter.state.tp_ranks = tuple(self.ranks)


def _on_batch(scheduler_output: Any) -> None:
    if num_tokens := scheduler_output.total_num_scheduled_tokens:
        recorder.note_step(int(num_tokens), reporter.state.tp_ranks)


def _on_rpc() -> None:
    recorder.note_rpc(reporter.state.tp_ranks)


def _on_core_created(self: Any) -> None:
    if not _is_counted(inspect.unwrap(self.step_fn, stop=_is_counted)):  # Ray wraps every method of an actor
        raise TypeError("a subclass has steps of its own, which are not counted")
    parallel = self.vllm_config.parallel_config
    is_independent = parallel.data_parallel_size == 1  # as vLLM sets it for each replica of a dense model
    replica = Replica(_replica_number(parallel), _FEATURES, is_independent)
    replica.is_self_driven = hasattr(self, "input_queue")  # the core of an in-process engine has none
    reporter.report_replica(replica, self)


def _is_counted(step: Any) -> bool:
    return getattr(step, "__code__", None) is _STEP_CODE


def _on_request_received() -> None:
    """Runs in the core's input thread, which goes on while the scheduler's thread is held up."""
    if replica := reporter.state.replica:
        replica.num_received += 1


def _on_input_read(self: Any, request_type: Any) -> None:
    _record_load(self.scheduler)
    if (replica := reporter.state.replica) and request_type.name == "ADD":
        replica.num_read = min(replica.num_read + 1, replica.num_received)


def _on_loop_turned(self: Any) -> None:
    _record_load(self.scheduler)
    if replica := reporter.state.replica:
        num_received = replica.num_received
        if self.input_queue.empty():  # so a request that was dropped on its way isn't owed for ever
            replica.num_read = num_received


def _on_scheduled(self: Any) -> None:
    _record_load(self)
    if replica := reporter.state.replica:
        newest = self.running[-MAX_DESCRIBED_REQUESTS:]
        replica.batch = Batch(len(self.running), tuple(map(_copy_of, newest)))


def _record_load(self: Any) -> None:
    """`self` is the scheduler."""
    if replica := reporter.state.replica:
        is_paused = hasattr(self, "pause_state") and self.pause_state.name != "UNPAUSED"
        requests, num_requests = iter(self.requests.values()), len(self.requests)
        if is_paused:  # a pause doesn't hold up those that rest
            requests = (request for request in requests if request.status.name in _STATES)
            num_requests = sum(self.get_request_counts())
        oldest = next(requests, None)
        if replica.load.halt and not is_paused:
            replica.was_put_to_sleep = False
        halt = ("asleep" if replica.was_put_to_sleep else "paused") if is_paused else None
        has_work = self.get_num_unfinished_requests() > 0  # which leaves out those that a pause holds
        if oldest is None:
            replica.load = Load(0, has_work, halt)
        else:
            arrival = time.monotonic() - (time.time() - float(oldest.arrival_time))
            replica.load = Load(num_requests, has_work, halt, arrival, str(oldest.request_id))


def _on_sleep() -> None:
    if replica := reporter.state.replica:
        replica.was_put_to_sleep = True


def _take_census(self: Any) -> None:
    replica = reporter.state.replica
    if replica and replica.census.is_due:
        replica.census.take(_requests_of(self), reporter.state.num_steps)


def _requests_of(scheduler: Any) -> Iterator[Seen]:
    num_free_tokens = scheduler.kv_cache_manager.block_pool.get_num_free_blocks() * scheduler.block_size
    for request_id, request in scheduler.requests.items():
        status, peer = request.status.name, None
        state = _STATES.get(status, "resting")
        if state == "never_admitted" and request.num_tokens - request.num_computed_tokens > num_free_tokens:
            state = "blocks"
        elif state == "remote_kv" and (params := request.kv_transfer_params):
            peer = address(params.get("remote_host"), params.get("remote_port"))
        mark = status, request.num_computed_tokens, request.num_tokens
        yield Seen(request_id, state, mark, request.priority, peer)


def _on_collective_rpc(method: Any) -> None:
    """The workers' method says more than `collective_rpc` does."""
    call = reporter.state.control_call
    if call and isinstance(method, str) and method.isidentifier():
        reporter.state.control_call = call._replace(name=method[:MAX_ID_CHARACTERS])


def _on_front_created(self: Any) -> None:
    front.register(self.output_processor, _locate, int(self.vllm_config.parallel_config.data_parallel_size))


def _on_request_sent(self: Any, request: Any) -> None:
    front.follow(self, request.request_id)
    if token_ids := getattr(request, "prompt_token_ids", None):
        requests.noter()(num_prompt_tokens=len(token_ids))


def _locate(output_processor: Any, request_id: str) -> front.Whereabouts:
    return "sent" if request_id in output_processor.request_states else "done"


def _copy_of(request: Any) -> Request:
    params = request.sampling_params
    flags = (
        bool(request.structured_output_request),
        bool(request.lora_request),
        bool(request.mm_features),
        params is not None and (params.logprobs is not None or params.prompt_logprobs is not None),
    )
    return str(request.request_id), int(request.num_prompt_tokens), int(request.num_output_tokens), flags


_core_step = is_step(lambda _, result: result[1])  # a scheduler that admits nothing spins through empty steps
_STEP_CODE = _core_step(print, "").__code__
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_CPU_WORKER = "vllm.v1.worker.cpu_worker:CPUWorker"
_WRAPPER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
_RPC = "vllm.v1.executor.multiproc_executor:WorkerProc._execute_worker_rpc"
_CORE = "vllm.v1.engine.core:EngineCore"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"

HOOKS = [
    Hook(f"{_WRAPPER}.init_worker", "import", is_stage),
    Hook(f"{_WRAPPER}.init_worker", "import", before(_on_worker_created)),
    Hook(f"{_WRAPPER}.init_device", "import", before(reporter.report_steps)),
    Hook("vllm.distributed.parallel_state:init_distributed_environment", "rendezvous", is_stage),
    Hook("vllm.distributed.parallel_state:initialize_model_parallel", "comm_init", is_stage),
    Hook("vllm.distributed.parallel_state:GroupCoordinator.__init__", "comm_init", is_stage),
    Hook("vllm.distributed.parallel_state:GroupCoordinator.__init__", RECORD, after(_on_group_created)),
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
    Hook(f"{_WRAPPER}.execute_model", RECORD, before(_on_batch)),
    Hook(_RPC, RECORD, before(_on_rpc), is_optional=True),
    Hook(_RPC, RECORD, after(recorder.note_rpc_returned), is_optional=True),
    Hook(f"{_CORE}.__init__", "serving", after(_on_core_created)),
    Hook(f"{_CORE}.step", "serving", _core_step),
    Hook(f"{_CORE}.step_with_batch_queue", "serving", _core_step),
    Hook(f"{_CORE}.preprocess_add_request", "serving", after(_on_request_received)),
    Hook(f"{_CORE}Proc._handle_client_request", "serving", after(_on_input_read)),
    Hook(f"{_CORE}Proc._process_input_queue", "serving", before(_on_loop_turned)),
    Hook(f"{_SCHEDULER}.schedule", "serving", after(_on_scheduled)),
    # A core that has had a fault calls these, and then waits outside its loop.
    Hook(f"{_SCHEDULER}.finish_requests", "serving", after(_record_load)),
    Hook(f"{_SCHEDULER}.set_pause_state", "serving", after(_record_load), is_optional=True),
    Hook(f"{_CORE}Proc._invoke_utility_method", "serving", is_control_call(lambda name: name)),
    Hook(f"{_CORE}.collective_rpc", OPEN_WORK, before(_on_collective_rpc)),
    Hook(f"{_CORE}.sleep", OPEN_WORK, before(_on_sleep)),
    Hook(f"{_SCHEDULER}.schedule", OPEN_WORK, after(_take_census)),
    Hook("vllm.v1.engine.async_llm:AsyncLLM.__init__", OPEN_WORK, after(_on_front_created)),
    Hook("vllm.v1.engine.output_processor:OutputProcessor.add_request", OPEN_WORK, after(_on_request_sent)),
]
