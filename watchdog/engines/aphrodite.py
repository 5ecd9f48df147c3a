"""Aphrodite, a fork of vLLM under other names."""

from dataclasses import replace

from stallwatch.watchdog.engines import vllm
from stallwatch.watchdog.engines.profile import anywhere

PROFILE = replace(
    vllm.PROFILE,
    name="aphrodite",
    request_frames=[anywhere("/aphrodite/", *vllm.STEP_FUNCTIONS)],
    default_port=2242,
    in_flight=tuple(name.replace("vllm", "aphrodite") for name in vllm.PROFILE.in_flight),
    work=tuple(name.replace("vllm", "aphrodite") for name in vllm.PROFILE.work),
    key_variable="APHRODITE_API_KEY",
)
