"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from stallwatch.engine.model_config.families.qwen2 import DEFAULTS, window_of
from stallwatch.engine.model_config.family import Family, Fields, RawConfig, expert_names, llama_fields, same_window
from stallwatch.engine.model_config.spec import Experts, SharedExpert


def experts_of(raw: RawConfig, shared_size: int | None = None) -> Experts:
    step, dense = raw.get("decoder_sparse_step", 1), raw.get("mlp_only_layers") or ()
    return Experts(
        count=raw.get("num_local_experts") or raw.get("num_experts", 128),
        per_token=raw.get("num_experts_per_tok", 8),
        intermediate_size=raw.get("moe_intermediate_size", 768),
        renormalises=raw.get("norm_topk_prob", False),
        layers=tuple(layer for layer in range(step - 1, raw["num_hidden_layers"], step) if layer not in dense),
        router="mlp.gate",
        names=expert_names("mlp.experts"),
        shared=SharedExpert(shared_size) if shared_size else None,
    )


def _describe(raw: RawConfig) -> Fields:
    raw = DEFAULTS | {"num_key_value_heads": 4} | raw
    return llama_fields(raw, same_window(raw, window_of(raw))) | {"qk_norm": "shared", "experts": experts_of(raw)}


FAMILY = Family({"qwen3_moe": "Qwen3MoeForCausalLM"}, _describe)
