"""Gemma 4: wider heads in the full layers, and by size shared caches, an embedding for each layer, or experts."""

from msgspec.structs import replace

from stallwatch.engine.model_config.families.gemma3 import NAMES
from stallwatch.engine.model_config.family import (
    Family,
    Fields,
    NotNative,
    RawConfig,
    attention_of,
    expert_names,
    layer_types,
    llama_fields,
)
from stallwatch.engine.model_config.spec import UNUSED, AttentionSpec, Experts, StackedExperts

_DEFAULTS: RawConfig = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_UNIFIED = {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}


def _describe(raw: RawConfig) -> Fields:
    raw = _DEFAULTS | (_UNIFIED if raw.get("model_type") == "gemma4_unified_text" else {}) | raw
    if raw.get("use_bidirectional_attention") == "all" or raw["hidden_activation"] != "gelu_pytorch_tanh":
        raise NotNative("Gemma 4 with bidirectional attention or another activation has no native implementation")
    kinds = [*layer_types(raw, "sliding_attention", 6)[:-1], "full_attention"]
    sharing = range(len(kinds) - raw["num_kv_shared_layers"], len(kinds))
    mixers = [_attention(raw, layer, kind) for layer, kind in enumerate(kinds)]
    for layer in sharing:  # each reads the cache of the last layer of its kind that has one
        source = max(earlier for earlier in range(sharing.start) if kinds[earlier] == kinds[layer])
        mixers[layer] = replace(mixers[layer], kv_source=source)
    unused = [rf"model\.layers\.{layer}\.self_attn\.[kv]_.*" for layer in sharing]
    return llama_fields(raw | {"hidden_act": raw["hidden_activation"]}, mixers) | {
        "names": replace(NAMES, unused="|".join([UNUSED, *unused])),
        "qk_norm": "shared",
        "normalises_values": True,
        "embedding_scale": raw["hidden_size"] ** 0.5,
        "per_layer_input_size": raw["hidden_size_per_layer_input"] or 0,
        "scales_layers": True,
        "double_wide_layers": tuple(sharing) if raw.get("use_double_wide_mlp") else (),
        "logit_cap": raw.get("final_logit_softcapping"),
        "experts": _experts(raw) if raw.get("enable_moe_block") else None,
    }


def _attention(raw: RawConfig, layer: int, kind: str) -> AttentionSpec:
    is_full = kind == "full_attention"
    values_from_keys = is_full and bool(raw.get("attention_k_eq_v"))
    if "per_layer_config" in raw:  # as transformers now saves the two settings below
        raw = raw | {int(key): own for key, own in (raw["per_layer_config"] or {}).items()}.get(layer, {})
    elif is_full:
        num_kv_heads = (values_from_keys and raw.get("num_global_key_value_heads")) or raw["num_key_value_heads"]
        raw = raw | {"head_dim": raw["global_head_dim"], "num_key_value_heads": num_kv_heads}
    return attention_of(
        raw | {"rope_scaling": raw["rope_parameters"][kind]},
        None if is_full else raw["sliding_window"],
        query_scale=raw["head_dim"] ** 0.5,
        values_from_keys=values_from_keys,
    )


def _experts(raw: RawConfig) -> Experts:
    return Experts(
        count=raw["num_experts"],
        per_token=raw["top_k_experts"],
        intermediate_size=raw["moe_intermediate_size"],
        renormalises=True,
        layers=tuple(range(raw["num_hidden_layers"])),
        router="router.proj",
        names=expert_names("experts"),
        stacked=StackedExperts("experts.gate_up_proj", "experts.down_proj"),
        scales="router.per_expert_scale",
        beside_mlp=True,
    )


FAMILY = Family({"gemma4_text": "Gemma4ForCausalLM", "gemma4_unified_text": "Gemma4UnifiedForCausalLM"}, _describe)
