"""Mistral: a window in every layer."""

from stallwatch.engine.model_config.family import Family, Fields, RawConfig, llama_fields, same_window

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}


def _describe(raw: RawConfig) -> Fields:
    raw = _DEFAULTS | raw
    return llama_fields(raw, same_window(raw, raw.get("sliding_window", 4096)))


FAMILY = Family({"mistral": "MistralForCausalLM"}, _describe)
