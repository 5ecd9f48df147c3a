"""Qwen2 and 2.5: biased queries, keys and values, and an optional window in the upper layers."""

from stallwatch.engine.model_config.family import Family, Fields, RawConfig, llama_fields, windows_by_type
from stallwatch.engine.model_config.spec import MixerSpec

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32}


def window_of(raw: RawConfig) -> int | None:
    return raw.get("sliding_window", 4096) if raw.get("use_sliding_window") else None


def upper_windows(raw: RawConfig) -> list[MixerSpec]:
    first = raw.get("max_window_layers", 28)
    kinds = ["sliding_attention" if layer >= first else "full_attention" for layer in range(raw["num_hidden_layers"])]
    return windows_by_type(raw, raw.get("layer_types") or kinds, window_of(raw))


def _describe(raw: RawConfig) -> Fields:
    raw = DEFAULTS | raw
    return llama_fields(raw, upper_windows(raw)) | {"qkv_bias": True, "output_bias": False}


FAMILY = Family({"qwen2": "Qwen2ForCausalLM"}, _describe)
