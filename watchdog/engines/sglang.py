"""SGLang."""

from stallwatch.watchdog.engines.frame_patterns import anywhere
from stallwatch.watchdog.engines.profile import CLOCK, WORKERS, EngineProfile
from stallwatch.watchdog.engines.waits import Wait

ELASTIC_OPTIONS = ("elastic-ep-backend",)
"""With one of these, a server goes on after some of its ranks have left."""
_NCCL_ONLY = {
    "0": "--disable-custom-all-reduce",
    "0.5.10": "--disable-custom-all-reduce --enforce-disable-flashinfer-allreduce-fusion",
}

PROFILE = EngineProfile(
    name="sglang",
    display_name="SGLang",
    command=r"sglang[ .]",
    child_command="sglang::",
    log_names=("sglang", "Scheduler hit an exception", "Init torch distributed begin", "Load weight begin"),
    package="sglang",
    version_pattern=r"(?m)^sglang: (\d[\w.+]*)",
    titles={"worker": "sglang::scheduler"},
    size_patterns={
        "tp": r"\btp[-_]size|--tp|--tensor-parallel-size",
        "pp": r"\bpp[-_]size|--pipeline-parallel-size",
    },
    tp_may_span_dp=True,
    log_prefixes=[rf"\[\d{{4}}-\d\d-\d\d {CLOCK}(?= )(?P<name>(?: (?!PID)[A-Z_]+\d+)*)(?: PID(?P<pid>\d{{1,9}}))?\] ?"],
    banners=["server_args= ... model_path"],
    stage_markers={
        "comm_init": ["Init torch distributed begin", "Init parallel begin"],
        "weight_load": [
            "Init torch distributed ends",
            "Init parallel ends",
            "Load weight begin",
            "Found local HF snapshot",
            "Multi-thread loading shards",
        ],
        "compile": ["Entering DeepGEMM JIT"],
        "kv_cache": ["Load weight end", "KV Cache is allocated", "Memory pool end"],
        "graph_capture": ["Capture ... cuda graph begin", "Capturing batches"],
        "warmup": ["Capture ... cuda graph end", "max_total_num_tokens ... max_prefill_tokens"],
        "serving": ["gen throughput"],
    },
    ready_markers=["The server is fired up and ready"],
    warms_up_after_listening=True,
    shutdown_markers=["SIGTERM received"],
    death_notices=("scheduler is dead", "scheduler died during initialization", "Child process unexpectedly failed"),
    failure_notices=(
        "Scheduler hit an exception",
        "TpModelWorkerClient hit an exception",
        "Received sigquit from a child process",
        "Initialization failed. warmup error",
    ),
    harmless_errors=("Aborted by AbortReq", "Request is disconnected from the client side", "Ignore import error"),
    waiting_lines={"Health check failed. Server couldn't get a response from detokenizer": WORKERS},
    token_rate_pattern=r"gen throughput \(token/s\)",
    wait_frames={Wait.REQUESTS: [anywhere("/sglang/", "recv_requests")]},  # idle ranks poll through a broadcast
    stage_frames={
        "compile": [anywhere("/sglang/", "_compile_deep_gemm_one_type_all")],
        "graph_capture": [anywhere("", "init_cuda_graphs")],
        "kv_cache": [anywhere("", "init_memory_pool")],
        "warmup": [anywhere("/sglang/", "_execute_server_warmup", "_wait_weights_ready")],
        "serving": [anywhere("", "event_loop_normal", "event_loop_overlap")],
    },
    request_frames=[anywhere("/sglang/", "run_batch", "handle_batch_token_id_out")],
    default_port=30000,
    in_flight=("sglang:num_running_reqs", "sglang:num_queue_reqs"),
    # Its token totals rise only when a request ends.
    work=("sglang:realtime_tokens_total", "sglang:generation_tokens_total", "sglang:num_used_tokens"),
    replica_label="dp_rank",
    health_runs_a_step=True,
    metrics_hint="add --enable-metrics",
    gauges_lag=True,
    has_stages_throughout=True,
    harmless_settings=("--model-path", "--dist-init-addr", "--disaggregation-mode", "--moe-a2a-backend"),
    usual_suspects={
        "speculation": ["no --speculative-algorithm"],
        "prefix caching": ["--disable-radix-cache"],
        "overlap": ["--disable-overlap-schedule"],
        "graphs": ["--disable-cuda-graph"],
        "chunked prefill": ["--chunked-prefill-size -1"],
    },
    batch_size_flag="--max-running-requests",
    suspects_with_ranks={"custom all-reduce": [_NCCL_ONLY["0"]]},
    remedies={
        "eager": {"0": "--disable-cuda-graph", "0.5.14": "--disable-decode-cuda-graph --disable-prefill-cuda-graph"},
        **dict.fromkeys(["no-custom-all-reduce", "no-p2p", "p2p-level"], _NCCL_ONLY),
        "loopback-host-ip": "SGLANG_HOST_IP=127.0.0.1",
        "longer-step-timeout": "--watchdog-timeout 1800",
        "less-gpu-memory": "--mem-fraction-static 0.7",
        "more-gpu-memory": "--mem-fraction-static 0.92",
        "smaller-batches": {"0": "--cuda-graph-max-bs 32", "0.5.14": "--cuda-graph-max-bs-decode 32"},
        "shorter-context": "--context-length {value}",
        "no-mmap": "--weight-loader-disable-mmap",
    },
)
