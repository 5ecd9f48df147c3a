"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clamped activation."""

from stallwatch.engine.model_config.family import (
    Family,
    Fields,
    RawConfig,
    expert_names,
    layer_types,
    llama_fields,
    windows_by_type,
)
from stallwatch.engine.model_config.spec import Experts, StackedExperts

_DEFAULTS: RawConfig = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "torch_dtype": "bfloat16",  # the published config.json names none
    "rope_theta": 150000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


def _describe(raw: RawConfig) -> Fields:
    raw = _DEFAULTS | raw
    experts = Experts(
        count=raw.get("num_local_experts", 128),
        per_token=raw.get("num_experts_per_tok", 4),
        intermediate_size=raw["intermediate_size"],
        renormalises=True,
        layers=tuple(range(raw["num_hidden_layers"])),
        router="mlp.router",
        router_bias=True,
        names=expert_names("mlp.experts"),
        stacked=StackedExperts(interleaved=True),
        swiglu=(raw.get("swiglu_alpha", 1.702), raw.get("swiglu_limit", 7.0)),
    )
    mixers = windows_by_type(raw, layer_types(raw, "sliding_attention", 2), raw["sliding_window"])
    return llama_fields(raw, mixers) | {"attention_sinks": True, "mlp_bias": True, "experts": experts}


FAMILY = Family({"gpt_oss": "GptOssForCausalLM"}, _describe)
