"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position."""

from stallwatch.engine.model_config.family import Family, Fields, RawConfig, attention_of, llama_fields

_DEFAULTS = {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _describe(raw: RawConfig) -> Fields:
    raw = _DEFAULTS | {"rope_parameters": _ROPE} | raw
    attention = attention_of(raw, raw.get("sliding_window"), rope_keys=["llama_4_scaling_beta"])
    return llama_fields(raw, [attention] * raw["num_hidden_layers"])


FAMILY = Family({"ministral3": "Ministral3ForCausalLM"}, _describe)
