"""vLLM."""

import re

from stallwatch.watchdog.engines.frame_patterns import anywhere, innermost
from stallwatch.watchdog.engines.profile import CLOCK, WORKERS, EngineProfile
from stallwatch.watchdog.engines.waits import Wait

STEP_FUNCTIONS = ("execute_model", "sample_tokens", "step", "step_with_batch_queue")
ELASTIC_OPTIONS = ("enable-elastic-ep", "enable-fault-tolerance")
"""With one of these, a server goes on after some of its ranks have left."""
GRPC_MODULE, GRPC_MODULE_PORT = ".grpc_server", 50051
NO_FUSED_ALL_REDUCE = "--compilation-config.pass_config.fuse_allreduce_rms=false"
OWN_COMPILATION_CONFIG = re.compile(r"\s'?(--compilation[-_]config[ =]|-cc[ =.]|--config[ =])")
"""vLLM doesn't merge `NO_FUSED_ALL_REDUCE` with these forms, and would drop the user's settings."""
# The flag alone leaves newer versions three other all-reduce kernels that bypass NCCL.
_NO_OTHER_KERNELS = "VLLM_ALLREDUCE_USE_FLASHINFER=0 VLLM_ALLREDUCE_USE_SYMM_MEM=0 --disable-custom-all-reduce"
_NCCL_ONLY = {
    "0": "--disable-custom-all-reduce",
    "0.10": _NO_OTHER_KERNELS,
    "0.14": f"{_NO_OTHER_KERNELS} {NO_FUSED_ALL_REDUCE}",
}
_NUMBER = r"(\d{1,12}(?:\.\d{1,20})?)"
_STATISTICS = (
    rf"prompt throughput: ?{_NUMBER}.{{0,40}}?throughput: ?{_NUMBER}.{{0,40}}?Running: ?{_NUMBER}"
    rf"(?:.{{0,60}}?(?:Waiting|Pending): ?{_NUMBER})?(?:.{{0,80}}?cache usage: ?{_NUMBER})?"
)

PROFILE = EngineProfile(
    name="vllm",
    display_name="vLLM",
    priority=-1,  # other engines are built on its code, or mention it
    command=r"vllm[ .]",
    child_command="VLLM::",
    log_names=("vllm", "VllmWorker", "VllmWorkerProcess", "EngineCore", "APIServer"),
    package="vllm",
    version_pattern=r"(?:vLLM Version\s*: *|vLLM API server version |LLM engine \(v)(\d[\w.+]*)",
    titles={"worker": "Worker", "engine core": r"EngineCore|EngineCor$", "api server": "(?i:APIServer)"},
    size_patterns={"tp": r"tensor[-_]parallel[-_]size|\s-tp", "pp": r"pipeline[-_]parallel[-_]size|\s-pp"},
    rank_variables={"dp": "VLLM_DP_RANK"},
    log_prefixes=[rf"(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d {CLOCK} \[?[\w./-]+:\d+\] ?"],
    banners=("vLLM API server version", "non-default args"),
    stage_markers={
        "import": ["Resolved architecture"],
        "spawn": [
            "Initializing a V1 LLM engine",
            "Initializing an LLM engine",
            "Initializing a V0 LLM engine",
            "Started engine process with PID",
            "Waiting for creating a placement group",
        ],
        "rendezvous": ["world_size ... distributed_init_method"],
        "comm_init": [
            "Worker ready; awaiting tasks",
            "is using nccl",
            "Found nccl from library",
            "generating GPU P2P access cache",
        ],
        "download": ["Using model weights format"],
        "weight_load": [
            "in world size ... is assigned as",
            "vLLM message queue communication handle",
            "Starting to load model",
            "Loading model from scratch",
            "Time spent downloading weights",
            "Filesystem type for checkpoints",
        ],
        "compile": [
            "Using cache directory ... torch.compile",
            "Dynamo bytecode transform time",
            "Compiling a graph for",
            "Warming up model for the compilation",
            "DeepGEMM warmup",
            "Running FlashInfer autotune",
        ],
        "kv_cache": [
            "Loading weights took",
            "Loading model weights took",
            "Model loading took",
            "torch.compile takes",
            "torch.compile took",
            "Memory profiling takes",
            "Available KV cache memory",
            "KV cache size ... tokens",
            "GPU blocks ... CPU blocks",
        ],
        "graph_capture": [
            "Capturing the model for CUDA graphs",
            "Capturing cudagraphs for decoding",
            "Capturing CUDA graph",
            "Capturing CUDA graphs",
        ],
        "warmup": ["Graph capturing finished", "init engine (profile, create kv cache", "Starting vLLM ... server"],
        "serving": ["generation throughput", "Added request", "Finished request", "Processed prompts"],
    },
    shutdown_markers=("shutdown triggered", "Shutting down FastAPI HTTP server"),
    death_notices=("died unexpectedly", "Worker ... died, exit code"),
    failure_notices=(
        "EngineCore failed to start",
        "WorkerProc failed to start",
        "WorkerProc initialization failed",
        "Engine core initialization failed",
        "Engine process failed to start",
        "WorkerProc hit an exception",
        "AsyncLLM output_handler failed",
        "Engine background task failed",
        "Background loop has errored already",
        "LLMEngine ... terminating server process",
        "MQEngineDeadError",
    ),
    engine_deaths=("EngineCore encountered a fatal error", "EngineDeadError", "AsyncEngineDeadError"),
    harmless_errors=(
        "Error in preprocessing prompt inputs",
        "Error with model",
        "VLLMValidationError",
        "Dumping input data",
    ),
    waiting_lines={
        "No available shared memory broadcast block found": WORKERS,
        "No available block found in": WORKERS,
        "Waiting for ... core engine proc(s) to start": WORKERS,
        "Waiting for ... core engine proc(s) to connect": "engine cores to connect",
        "Waiting for READY message from DP Coordinator": "the data-parallel coordinator",
        "Waiting for init message from front-end": "the API server",
        "Waiting for creating a placement group": "Ray to find the resources",
    },
    opaque_errors=("Worker failed with error", "failed to be inspected"),
    statistics_markers=("prompt throughput ... Running", "prompt throughput ... Running ... KV cache usage"),
    statistics_pattern=_STATISTICS,
    token_rate_pattern="generation throughput",
    wait_frames={
        Wait.COLLECTIVE: [
            innermost("pynccl"),
            innermost("/custom_all_reduce.py"),
            anywhere("/cpu_communicator.py", "all_reduce", "all_gather", "gather"),  # it spins on shared memory
        ],
        Wait.MESSAGE: [innermost("/shm_broadcast.py"), anywhere("/vllm/", "wait_for_engine_startup")],
    },
    stage_frames={
        "spawn": [anywhere("/ray_utils.py", "initialize_ray_cluster")],
        "download": [anywhere("/model_loader/", "download_weights_from_hf")],
        "comm_init": [anywhere("/distributed/", "ncclCommInitRank", "_gather_ipc_meta", "init_model_parallel_group")],
        "compile": [anywhere("/vllm/", "deep_gemm_warmup")],
        "graph_capture": [anywhere("", "capture_model")],
        "weight_load": [anywhere("/model_loader/")],
        "kv_cache": [anywhere("", "determine_available_memory", "determine_num_available_blocks")],
        "warmup": [anywhere("", "compile_or_warm_up_model")],
        "serving": [anywhere("", "execute_model", "run_busy_loop")],
    },
    request_frames=[anywhere("/vllm/", *STEP_FUNCTIONS), anywhere("/engine/", *STEP_FUNCTIONS)],
    answer_frames=[anywhere("/vllm/", "get_response", "collective_rpc")],
    loop_frames=[anywhere("/vllm/", "worker_busy_loop", "run_busy_loop")],
    headless_flags=["--headless"],
    idle_frames=[anywhere("", "_process_input_queue")],
    default_port=8000,
    in_flight=("vllm:num_requests_running", "vllm:num_requests_waiting"),
    # A long prompt in chunks shows only in the cache usage.
    work=(
        "vllm:generation_tokens_total",
        "vllm:prompt_tokens_total",
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
    ),
    replica_label="engine",
    key_variable="VLLM_API_KEY",
    metrics_hint="leave out --disable-log-stats",
    has_stages_throughout=True,
    harmless_settings=("--attention-backend", "--all2all-backend", "VLLM_HOST_IP", "VLLM_WORKER_MULTIPROC_METHOD"),
    usual_suspects={
        "speculation": ["no --speculative-config", "no --speculative-model no --num-speculative-tokens"],
        "prefix caching": ["--no-enable-prefix-caching"],
        "overlap": ["--no-async-scheduling"],
        "graphs": ["--enforce-eager"],
        "chunked prefill": ["--no-enable-chunked-prefill"],
        # Not Ray, which asks the clouds' metadata addresses as it starts.
        "this executor": ["--distributed-executor-backend mp", "--distributed-executor-backend uni"],
        "this start method": ["VLLM_WORKER_MULTIPROC_METHOD=spawn", "VLLM_WORKER_MULTIPROC_METHOD=fork"],
    },
    batch_size_flag="--max-num-seqs",
    suspects_with_ranks={"custom all-reduce": [_NO_OTHER_KERNELS]},
    remedies={
        "eager": "--enforce-eager",
        "spawn": "VLLM_WORKER_MULTIPROC_METHOD=spawn",
        "fork": "VLLM_WORKER_MULTIPROC_METHOD=fork",
        **dict.fromkeys(["no-custom-all-reduce", "no-p2p", "p2p-level"], _NCCL_ONLY),
        "no-ray": "--distributed-executor-backend mp",
        "use-ray": "--distributed-executor-backend ray",
        "loopback-host-ip": "VLLM_HOST_IP=127.0.0.1",
        "longer-step-timeout": "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800",
        "longer-start-timeout": "VLLM_ENGINE_READY_TIMEOUT_S=3600",
        "less-gpu-memory": "--gpu-memory-utilization 0.8",
        "more-gpu-memory": {"0": "--gpu-memory-utilization 0.95", "0.34": ""},  # its default is then all of it
        "smaller-batches": "--max-num-seqs 64",
        "shorter-context": "--max-model-len {value}",
        "no-mmap": "--safetensors-load-strategy eager",
    },
)
