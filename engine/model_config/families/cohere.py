"""Command-R: attention and MLP side by side under one layer norm, and scaled logits."""

from stallwatch.engine.model_config.family import Family, Fields, RawConfig, llama_fields
from stallwatch.engine.model_config.spec import Names

_DEFAULTS = {"max_position_embeddings": 8192, "rope_theta": 500000.0, "tie_word_embeddings": True}


def _describe(raw: RawConfig) -> Fields:
    return llama_fields(_DEFAULTS | raw) | {
        "names": Names(mlp_norm=None),
        "norm": "layer",
        "norm_eps": raw.get("layer_norm_eps", 1e-5),
        "qk_norm": "per_head" if raw.get("use_qk_norm") else "none",
        "rotates_neighbours": True,
        "logit_scale": raw.get("logit_scale", 0.0625),
    }


FAMILY = Family({"cohere": "CohereForCausalLM"}, _describe)
