"""stallwatch's own engine, as seen from outside."""

from stallwatch.watchdog.engines import vllm
from stallwatch.watchdog.engines.profile import EngineProfile, Wait, anywhere, innermost

PROFILE = EngineProfile(
    name="stallwatch",
    display_name="stallwatch",
    command=r"stallwatch(\.cli)? serve",
    child_command=r".* -m stallwatch\.engine\b",
    log_names=("stallwatch: Watching", "stallwatch: Ready in"),
    titles={"worker": r"stallwatch-r\d", "helper": "^ray::RayRankActor"},
    banners=["stallwatch: Watching"],
    ready_markers=["stallwatch: Ready in"],
    wait_frames={
        Wait.COLLECTIVE: [innermost("/engine/distributed.py", "connect")],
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
    remedies={
        "spawn": "--start-method spawn",
        "fork": "--start-method fork",
        **{
            remedy: vllm.PROFILE.remedies[remedy]
            for remedy in ("eager", "less-gpu-memory", "more-gpu-memory", "smaller-batches", "shorter-context")
        },
    },
)
