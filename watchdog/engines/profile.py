"""How to ask each engine whether it is ready and working.

Its log lines are in `logs/signs.py`, its process titles in `looking/roles.py`, and its stacks in `waits.py`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class EngineProfile:
    default_port: int | None = None
    """None for what may be no server at all."""
    in_flight: tuple[str, ...] = ()
    """Metrics that count open requests."""
    work: tuple[str, ...] = ()
    """Metrics that change while steps run."""
    key_variable: str | None = None
    metrics_hint: str = ""
    has_stages_throughout: bool = False
    """It is in one of our stages from launch to readiness, so a stage lasts until the next is seen."""
    gauges_lag: bool = False
    """`in_flight` can stay up for half a minute after the last request."""


def _like_vllm(name: str, port: int) -> EngineProfile:
    in_flight = ("num_requests_running", "num_requests_waiting")
    # A long prompt in chunks shows only in the cache's use.
    work = ("generation_tokens_total", "prompt_tokens_total", "kv_cache_usage_perc", "gpu_cache_usage_perc")
    return EngineProfile(
        port,
        tuple(f"{name}:{each}" for each in in_flight),
        tuple(f"{name}:{each}" for each in work),
        f"{name.upper()}_API_KEY",
        "leave out --disable-log-stats",
        has_stages_throughout=True,
    )


_VLLM = _like_vllm("vllm", 8000)
PROFILES = {
    "vllm": _VLLM,
    "aphrodite": _like_vllm("aphrodite", 2242),
    "sglang": EngineProfile(
        30000,
        ("sglang:num_running_reqs", "sglang:num_queue_reqs"),
        # Its token totals rise only when a request ends.
        ("sglang:realtime_tokens_total", "sglang:generation_tokens_total", "sglang:num_used_tokens"),
        metrics_hint="add --enable-metrics",
        gauges_lag=True,
        has_stages_throughout=True,
    ),
    "tgi": EngineProfile(
        3000,
        ("tgi_batch_current_size", "tgi_queue_size"),
        ("tgi_batch_inference_success",),
        "API_KEY",
        has_stages_throughout=True,
    ),
    "tensorrt-llm": EngineProfile(8000, has_stages_throughout=True),
    "stallwatch": replace(_VLLM, metrics_hint=""),
}
GENERIC = EngineProfile()
"""Also torchrun's, whose ranks are known by their environment."""
