"""What stallwatch knows about each engine, one profile per file."""

from stallwatch.watchdog.engines import aphrodite, own, sglang, tensorrt_llm, tgi, torchrun, vllm

PROFILES = {each.PROFILE.name: each.PROFILE for each in (own, aphrodite, sglang, tgi, tensorrt_llm, vllm, torchrun)}
