"""Qwen3-Next: the forerunner of Qwen3.5-MoE, which stores the delta net's matrices interleaved."""

from stallwatch.engine.model_config.families.qwen3_5 import hybrid_fields
from stallwatch.engine.model_config.families.qwen3_moe import experts_of
from stallwatch.engine.model_config.family import Family, Fields, RawConfig

_DEFAULTS = {
    "num_key_value_heads": 2,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def _describe(raw: RawConfig) -> Fields:
    raw = _DEFAULTS | raw
    return hybrid_fields(raw, interleaved=True) | {"experts": experts_of(raw, raw["shared_expert_intermediate_size"])}


FAMILY = Family({"qwen3_next": "Qwen3NextForCausalLM"}, _describe)
