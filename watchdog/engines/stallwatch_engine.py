"""stallwatch's own engine, as seen from outside."""

from stallwatch.watchdog.engines import vllm
from stallwatch.watchdog.engines.frame_patterns import anywhere, innermost
from stallwatch.watchdog.engines.profile import EngineProfile
from stallwatch.watchdog.engines.waits import Wait

PROFILE = EngineProfile(
    name="stallwatch",
    display_name="stallwatch",
    command=r"stallwatch(\.cli)? serve",
    child_command=r".* -m stallwatch\.engine\b",
    log_names=("stallwatch: Watching", "stallwatch: Ready in"),
    titles={"worker": r"stallwatch-r\d", "helper": r"^ray::RayRankActor|stallwatch-s\d"},
    banners=["stallwatch: Watching"],
    ready_markers=["stallwatch: Ready in"],
    wait_frames={
        Wait.COLLECTIVE: [
            innermost("/engine/distributed.py", "connect", "_sums_rightly"),
            innermost("/engine/kernels/custom_all_reduce/shared_memory.py", "all_reduce", "all_gather"),
        ],
        Wait.RENDEZVOUS: [innermost("/engine/worker/rendezvous.py", "join")],
        Wait.MESSAGE: [anywhere("/engine/executor/ray_cluster.py", "reserved")],
        Wait.PARKED: [innermost("/engine/frontend/engine.py", "_send_outbox")],
    },
    stage_frames={
        "graph_capture": [anywhere("", "capture_graphs")],
        "weight_load": [anywhere("/engine/loading/reader.py")],
        "serving": [anywhere("/engine/worker/loop.py")],
    },
    request_frames=[anywhere("/engine/", "step")],
    default_port=8000,
    in_flight=vllm.PROFILE.in_flight,
    work=vllm.PROFILE.work,
    key_variable="VLLM_API_KEY",
    has_stages_throughout=True,
    harmless_settings=(
        *("--served-model-name", "--tokenizer", "--revision", "--load-format", "--quantization", "--kv-cache-dtype"),
        *("--distributed-executor-backend", "--start-method", "--tool-call-parser", "--reasoning-parser"),
    ),
    usual_suspects={
        "speculation": ["no --speculative-config", "--no-enable-speculative-decoding"],
        "prefix caching": ["--no-enable-prefix-caching"],
        "overlap": ["--no-async-scheduling"],
        "graphs": ["--enforce-eager"],
        "this start method": ["no --start-method", "--start-method fork"],
        "this executor": ["no --distributed-executor-backend", "RAY_ADDRESS=local --distributed-executor-backend ray"],
    },
    batch_size_flag=vllm.PROFILE.batch_size_flag,
    suspects_with_ranks={"custom all-reduce": ["--disable-custom-all-reduce"]},
    remedies={
        "spawn": "--start-method spawn",
        "fork": "--start-method fork",
        **{
            remedy: vllm.PROFILE.setting_for(remedy, "0.9") or ""
            for remedy in ("eager", "less-gpu-memory", "more-gpu-memory", "smaller-batches", "shorter-context")
        },
    },
)
