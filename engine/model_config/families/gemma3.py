"""Gemma 3: norms around each block, and local layers with a rope of their own."""

from stallwatch.engine.model_config.family import (
    Family,
    Fields,
    NotNative,
    RawConfig,
    attention_of,
    layer_types,
    llama_fields,
)
from stallwatch.engine.model_config.spec import Names

_DEFAULTS: RawConfig = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}
NAMES = Names(
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
)


def _describe(raw: RawConfig) -> Fields:
    raw = _DEFAULTS | {key: value for key, value in raw.items() if value is not None}
    if raw.get("use_bidirectional_attention") or raw.get("attn_logit_softcapping"):
        raise NotNative("Gemma 3 with bidirectional or capped attention has no native implementation")
    ropes, scale = raw.get("rope_parameters") or {}, (raw["head_dim"] / raw["query_pre_attn_scalar"]) ** 0.5
    local = {"rope_scaling": {"rope_theta": raw["rope_local_base_freq"]} | ropes.get("sliding_attention", {})}
    by_type = {
        "sliding_attention": attention_of(raw | local, raw["sliding_window"], query_scale=scale),
        "full_attention": attention_of(raw | {"rope_parameters": ropes.get("full_attention")}, query_scale=scale),
    }
    mixers = [by_type[kind] for kind in layer_types(raw, "sliding_attention", raw["sliding_window_pattern"])]
    return llama_fields(raw | {"hidden_act": raw["hidden_activation"]}, mixers) | {
        "names": NAMES,
        "norm": "rms_plus_one",
        "qk_norm": "shared",
        "embedding_scale": raw["hidden_size"] ** 0.5,
        "logit_cap": raw.get("final_logit_softcapping"),
        "overflows_float16": True,
    }


FAMILY = Family({"gemma3_text": "Gemma3ForCausalLM"}, _describe)
