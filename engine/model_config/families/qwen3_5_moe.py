"""Qwen3.5-MoE: Qwen3.5 with experts in every layer, one of which all tokens share."""

from stallwatch.engine.model_config.families.qwen3_5 import hybrid_fields
from stallwatch.engine.model_config.families.qwen3_moe import experts_of
from stallwatch.engine.model_config.family import Family, Fields, RawConfig

_DEFAULTS = {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def _describe(raw: RawConfig) -> Fields:
    raw = _DEFAULTS | raw | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    shared_size = raw["shared_expert_intermediate_size"]
    return hybrid_fields(raw | {"intermediate_size": shared_size}) | {"experts": experts_of(raw, shared_size)}


FAMILY = Family({"qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"}, _describe)
