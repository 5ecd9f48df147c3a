"""SGLang."""

from stallwatch.watchdog.engines.profile import EngineProfile, Wait, anywhere

PROFILE = EngineProfile(
    name="sglang",
    wait_frames={Wait.REQUESTS: [anywhere("/sglang/", "recv_requests")]},  # idle ranks poll through a broadcast
    stage_frames={
        "graph_capture": [anywhere("", "init_cuda_graphs")],
        "kv_cache": [anywhere("", "init_memory_pool")],
        "serving": [anywhere("", "event_loop_normal", "event_loop_overlap")],
    },
    request_frames=[anywhere("/sglang/", "run_batch")],
    default_port=30000,
    in_flight=("sglang:num_running_reqs", "sglang:num_queue_reqs"),
    # Its token totals rise only when a request ends.
    work=("sglang:realtime_tokens_total", "sglang:generation_tokens_total", "sglang:num_used_tokens"),
    metrics_hint="add --enable-metrics",
    gauges_lag=True,
    has_stages_throughout=True,
)
