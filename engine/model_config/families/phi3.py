"""Phi-3 and Phi-4: stacked matrices, a rope that may turn only part of a head, and LongRoPE."""

from stallwatch.engine.model_config.family import Family, Fields, RawConfig, attention_of, llama_fields
from stallwatch.engine.model_config.spec import MlpNames, Names

_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_NAMES = Names(qkv=("self_attn.qkv_proj",), mlp=MlpNames(("mlp.gate_up_proj",), stacked=True))


def _describe(raw: RawConfig) -> Fields:
    raw = _DEFAULTS | raw
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) in ("longrope", "su", "yarn"):  # the last two are its early names
        original_len = raw["original_max_position_embeddings"]
        raw["rope_scaling"] = rope | {"rope_type": "longrope", "original_max_position_embeddings": original_len}
    attention = attention_of(raw, raw.get("sliding_window"), rope_keys=["partial_rotary_factor"])
    return llama_fields(raw, [attention] * raw["num_hidden_layers"]) | {"names": _NAMES}


FAMILY = Family({"phi3": "Phi3ForCausalLM"}, _describe)
