"""Finds the language model inside a multimodal checkpoint. Its other towers are left unread."""

from __future__ import annotations

from stallwatch.engine.model_config.family import RawConfig

_QWEN2_VL = {"model_type": "qwen2", "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8}
_LANGUAGE_MODELS: dict[str, RawConfig] = {
    "gemma3": {"model_type": "gemma3_text"},
    "gemma4": {"model_type": "gemma4_text"},
    "gemma4_unified": {"model_type": "gemma4_unified_text"},
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3_vl": {"model_type": "qwen3", "rope_theta": 5e5},
    "qwen3_vl_moe": {"model_type": "qwen3_moe", "rope_theta": 5e5, "norm_topk_prob": True},
    "qwen3_5": {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"},
    **{name: {} for name in ("mistral3", "llava", "llava_next", "llava_onevision", "idefics3", "smolvlm", "internvl")},
}
"""The types that give text to their language model unchanged, with its family if that is fixed, and defaults."""
_LLAMA_SIZES = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_OMITTED_SIZES = {"llama": _LLAMA_SIZES, "mistral": _LLAMA_SIZES | {"intermediate_size": 14336}}
"""transformers 4 left what equalled its defaults out of a `text_config`."""


def language_model_of(outer: RawConfig) -> RawConfig:
    """As a config.json of its own. Any other model's config comes back as it is."""
    known = _LANGUAGE_MODELS.get(str(outer.get("model_type")))
    named = outer.get("architectures") or []
    if known is None or not all(name.endswith(("ForConditionalGeneration", "ForCausalLM")) for name in named):
        return outer
    text = outer.get("text_config") or outer
    model_type = known.get("model_type") or text.get("model_type", "llama")
    inherited = {
        key: outer[key] for key in ("dtype", "torch_dtype", "tie_word_embeddings") if outer.get(key) is not None
    }
    own = {"model_type": model_type, "architectures": None}
    return _OMITTED_SIZES.get(model_type, {}) | known | text | inherited | own


def disagrees_on_tying(outer: RawConfig) -> bool:
    """Which of the two configs counts has changed with transformers' versions, so only the weights can tell."""
    said = {each.get("tie_word_embeddings") for each in (outer, outer.get("text_config") or {})}
    return {True, False} <= said
