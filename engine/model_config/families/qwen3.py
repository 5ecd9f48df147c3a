"""Qwen3: normalised queries and keys."""

from stallwatch.engine.model_config.families.qwen2 import DEFAULTS, upper_windows
from stallwatch.engine.model_config.family import Family, Fields, RawConfig, llama_fields


def _describe(raw: RawConfig) -> Fields:
    raw = DEFAULTS | {"head_dim": 128} | raw
    return llama_fields(raw, upper_windows(raw)) | {"qk_norm": "shared"}


FAMILY = Family({"qwen3": "Qwen3ForCausalLM"}, _describe)
