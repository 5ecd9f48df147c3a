"""Qwen3.5 and the later ones of its shape: three layers of gated delta net to each of gated attention."""

from stallwatch.engine.model_config.family import (
    Family,
    Fields,
    NotNative,
    RawConfig,
    attention_of,
    layer_types,
    llama_fields,
)
from stallwatch.engine.model_config.spec import UNUSED, DeltaNetSpec, Names

_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
_NAMES = Names(unused=UNUSED + r"|mtp\..*")  # the MTP layer has a spec of its own


def hybrid_fields(raw: RawConfig, interleaved: bool = False) -> Fields:
    raw = _DEFAULTS | raw
    if others := {raw.get("hidden_act"), raw.get("output_gate_type")} - {"silu", "swish", None}:
        raise NotNative(f"a delta net with the activation {others.pop()} has no native implementation")
    delta_net = DeltaNetSpec(
        num_key_heads=raw.get("linear_num_key_heads", 16),
        num_value_heads=raw.get("linear_num_value_heads", 32),
        key_dim=raw.get("linear_key_head_dim", 128),
        value_dim=raw.get("linear_value_head_dim", 128),
        conv_width=raw.get("linear_conv_kernel_dim", 4),
        interleaved=interleaved,
    )
    attention = attention_of(raw, rope_keys=["partial_rotary_factor"])
    kinds = layer_types(raw, "linear_attention", raw.get("full_attention_interval", 4))
    mixers = [attention if kind == "full_attention" else delta_net for kind in kinds]
    own = {"names": _NAMES, "norm": "rms_plus_one", "qk_norm": "shared", "attention_gate": True}
    return llama_fields(raw, mixers) | own | {"may_have_mtp_layer": True}


FAMILY = Family({"qwen3_5_text": "Qwen3_5ForCausalLM"}, hybrid_fields)
