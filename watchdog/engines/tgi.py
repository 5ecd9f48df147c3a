"""Hugging Face's Text Generation Inference."""

from stallwatch.watchdog.engines.profile import EngineProfile

PROFILE = EngineProfile(
    name="tgi",
    default_port=3000,
    in_flight=("tgi_batch_current_size", "tgi_queue_size"),
    work=("tgi_batch_inference_success",),
    key_variable="API_KEY",
    has_stages_throughout=True,
)
