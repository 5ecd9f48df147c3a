"""The log lines that tell where a job is. Those that tell a cause stand with that cause."""

from __future__ import annotations

_BANNERS = ("vLLM API server version", "non-default args", "server_args= ... model_path", "Args { model_id")
# The stage that a process is in once it has printed the line.
STAGES: dict[str, tuple[str, ...]] = {
    "import": (*_BANNERS, "Resolved architecture", "TensorRT-LLM version"),
    "spawn": (
        "Initializing a V1 LLM engine",
        "Initializing an LLM engine",
        "Initializing a V0 LLM engine",
        "Initializing the Aphrodite Engine",
        "Initializing Aphrodite Engine",
        "Started engine process with PID",
        "Started a local Ray instance",
        "Connected to Ray cluster",
        "Waiting for creating a placement group",
        "text_generation_launcher ... Starting shard",
    ),
    "rendezvous": ("world_size ... distributed_init_method",),
    "comm_init": (
        "Worker ready; awaiting tasks",
        "Init torch distributed begin",
        "Init parallel begin",
        "is using nccl",
        "Found nccl from library",
        "NCCL INFO Bootstrap",
        "commId ... Init START",
        "commId ... Init COMPLETE",
        "NCCL INFO Channel ... via",
        "generating GPU P2P access cache",
    ),
    "download": (
        "Using model weights format",
        "Starting download process",
        "Download file ... safetensors",
        "Downloading (incomplete total",
        "Reconstructing (incomplete total",
        "Downloading shards",
        "Fetching ... files ... it/s",
        "Concurrency control for download",
    ),
    "weight_load": (
        "in world size ... is assigned as",
        "vLLM message queue communication handle",
        "Init torch distributed ends",
        "Init parallel ends",
        "Starting to load model",
        "Loading model from scratch",
        "Load weight begin",
        "Time spent downloading weights",
        "Successfully downloaded weights",
        "Found local HF snapshot",
        "Filesystem type for checkpoints",
        "Loading ... checkpoint shards",
        "Multi-thread loading shards",
    ),
    "compile": (
        "Using cache directory ... torch.compile",
        "Dynamo bytecode transform time",
        "Compiling a graph for",
        "Warming up model for the compilation",
        "Entering DeepGEMM JIT",
        "DeepGEMM warmup",
        "Running FlashInfer autotune",
    ),
    "kv_cache": (
        "Loading weights took",
        "Loading model weights took",
        "Model loading took",
        "Model loaded. Memory usage",
        "Load weight end",
        "torch.compile takes",
        "torch.compile took",
        "Memory profiling takes",
        "Available KV cache memory",
        "KV cache size ... tokens",
        "GPU blocks ... CPU blocks",
        "KV Cache is allocated",
        "Memory pool end",
    ),
    "graph_capture": (
        "Capturing the model for CUDA graphs",
        "Capturing cudagraphs for decoding",
        "Capturing CUDA graph",
        "Capturing CUDA graphs",
        "Capture ... cuda graph begin",
        "Capturing batches",
    ),
    "warmup": (
        "Graph capturing finished",
        "Capture ... cuda graph end",
        "init engine (profile, create kv cache",
        "max_total_num_tokens ... max_prefill_tokens",
        "Warming up model",
        "Starting vLLM ... server",
    ),
    "serving": (
        "generation throughput",
        "gen throughput",
        "Added request",
        "Finished request",
        "Processed prompts",
        "POST ... completions HTTP ... 200",
        "POST /generate HTTP ... 200",
    ),
}
NEW_RUN = (*_BANNERS, "stallwatch: Watching")
READY = (
    "The server is fired up and ready",
    "text_generation_router ... Connected",
    "Invalid hostname, defaulting to",
    "stallwatch: Ready in",
)
HTTP_IS_UP = ("Application startup complete", "Uvicorn running on")
"""Ready too, except in SGLang, which warms up afterwards."""
SHUTDOWN = ("INFO: Shutting down", "shutdown triggered", "Shutting down FastAPI HTTP server", "SIGTERM received")

TRACEBACK = "Traceback (most recent call last)"
ANYBODYS_DEATHS = ("Fatal Python error", "Segmentation fault")
"""They may be of a sample or a test that a healthy job runs."""
DEATHS = (
    "died unexpectedly",
    "Worker ... died, exit code",
    "scheduler is dead",
    "scheduler died during initialization",
    "exitcode ... local_rank",
    "process ... terminated with signal",
    "process was signaled to shutdown",
    "A worker died or was killed",
    *ANYBODYS_DEATHS,
)
ENGINE_DEATHS = ("EngineCore encountered a fatal error", "EngineDeadError", "AsyncEngineDeadError")
"""After these, vLLM shuts down and exits with status 0."""
FAILURES = (
    *ENGINE_DEATHS,
    "EngineCore failed to start",
    "WorkerProc failed to start",
    "WorkerProc initialization failed",
    "Engine core initialization failed",
    "Engine process failed to start",
    "Scheduler hit an exception",
    "Received sigquit from a child process",
    "Initialization failed. warmup error",
    "ChildFailedError",
    "ShardCannotStart",
    "Test NCCL failure",
    "terminate called after throwing",
)
EXCEPTIONS = (
    *(
        f"{kind}Error"
        for kind in ("Assertion", "Attribute", "Import", "Key", "OS", "Runtime", "Timeout", "Type", "Value")
    ),
    "KeyboardInterrupt",
)

ENGINES = {
    "aphrodite": ("aphrodite", "AphroditeWorkerProcess", "RayWorkerAphrodite"),
    "sglang": ("sglang", "Scheduler hit an exception", "Init torch distributed begin", "Load weight begin"),
    "tgi": ("text_generation_launcher", "text_generation_router", "text-generation-server"),
    "tensorrt-llm": ("TensorRT-LLM", "TRT-LLM"),
    "stallwatch": ("stallwatch: Watching", "stallwatch: Ready in"),
    "vllm": ("vllm", "VllmWorker", "VllmWorkerProcess", "EngineCore", "APIServer"),
}
"""In order of precedence: the others are built on vLLM's code, or mention it."""

THROUGHPUT = ("prompt throughput ... Running", "prompt throughput ... Running ... KV cache usage")
HOST_FACTS = (
    "Python platform",
    "PyTorch version",
    "Nvidia driver version",
    "vLLM Version",
    "NCCL version",
    "GPU0 X",
)
COUNTS = ("last enqueued ... last completed", "launched up to operation", "operation counts", "has not launched any")
ALL = (
    *(phrase for group in (*STAGES.values(), *ENGINES.values()) for phrase in group),
    *(*NEW_RUN, *READY, *HTTP_IS_UP, *SHUTDOWN, TRACEBACK, *DEATHS, *FAILURES, *EXCEPTIONS),
    *(*THROUGHPUT, *HOST_FACTS, *COUNTS),
)
