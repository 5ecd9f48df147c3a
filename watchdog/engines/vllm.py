"""vLLM."""

from stallwatch.watchdog.engines.profile import EngineProfile, Wait, anywhere, innermost

STEP_FUNCTIONS = ("execute_model", "sample_tokens", "get_response", "step", "step_with_batch_queue")

PROFILE = EngineProfile(
    name="vllm",
    wait_frames={
        Wait.COLLECTIVE: [innermost("pynccl"), innermost("/custom_all_reduce.py")],
        Wait.MESSAGE: [innermost("/shm_broadcast.py"), anywhere("/vllm/", "wait_for_engine_startup")],
    },
    stage_frames={
        "download": [anywhere("/model_loader/", "download_weights_from_hf")],
        "comm_init": [anywhere("/distributed/", "ncclCommInitRank", "_gather_ipc_meta", "init_model_parallel_group")],
        "graph_capture": [anywhere("", "capture_model")],
        "weight_load": [anywhere("/model_loader/")],
        "kv_cache": [anywhere("", "determine_available_memory", "determine_num_available_blocks")],
        "warmup": [anywhere("", "compile_or_warm_up_model")],
        "serving": [anywhere("", "execute_model", "run_busy_loop")],
    },
    request_frames=[anywhere("/vllm/", *STEP_FUNCTIONS), anywhere("/engine/", *STEP_FUNCTIONS)],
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
    key_variable="VLLM_API_KEY",
    metrics_hint="leave out --disable-log-stats",
    has_stages_throughout=True,
)
