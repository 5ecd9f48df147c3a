"""TensorRT-LLM."""

from stallwatch.watchdog.engines.profile import EngineProfile, anywhere

PROFILE = EngineProfile(
    name="tensorrt-llm",
    request_frames=[anywhere("/tensorrt_llm/", "_forward_step")],
    default_port=8000,
    has_stages_throughout=True,
)
