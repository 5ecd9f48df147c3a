"""Mixtral: Mistral with experts in every layer."""

from stallwatch.engine.model_config.family import Family, Fields, RawConfig, llama_fields, same_window
from stallwatch.engine.model_config.spec import Experts, MlpNames

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_EXPERT = "block_sparse_moe.experts.{}."


def _describe(raw: RawConfig) -> Fields:
    raw = _DEFAULTS | raw
    experts = Experts(
        count=raw.get("num_local_experts", 8),
        per_token=raw.get("num_experts_per_tok", 2),
        intermediate_size=raw["intermediate_size"],
        renormalises=True,
        layers=tuple(range(raw["num_hidden_layers"])),
        router="block_sparse_moe.gate",
        names=MlpNames((_EXPERT + "w1", _EXPERT + "w3"), _EXPERT + "w2"),
    )
    return llama_fields(raw, same_window(raw, raw.get("sliding_window"))) | {"experts": experts}


FAMILY = Family({"mixtral": "MixtralForCausalLM"}, _describe)
