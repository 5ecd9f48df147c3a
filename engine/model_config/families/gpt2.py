"""GPT-2: learned positions, layer norms, biases everywhere and an MLP without a gate."""

from stallwatch.engine.model_config.family import Family, Fields, NotNative, RawConfig, activation, checkpoint_dtype
from stallwatch.engine.model_config.spec import AttentionSpec, MlpNames, Names

_NAMES = Names(
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layer="h.{}",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    output="attn.c_proj",
    mlp_norm="ln_2",
    mlp=MlpNames(("mlp.c_fc",), "mlp.c_proj"),
    transposed=True,
    prefixes={"transformer.": ""},
    unused=r"h\.\d+\.attn\.(masked_)?bias",
)


def _describe(raw: RawConfig) -> Fields:
    if raw.get("scale_attn_by_inverse_layer_idx") or not raw.get("scale_attn_weights", True):
        raise NotNative("GPT-2 with this scaling of attention has no native implementation")
    return {
        "vocab_size": raw["vocab_size"],
        "hidden_size": raw["n_embd"],
        "intermediate_size": raw.get("n_inner") or 4 * raw["n_embd"],
        "mixers": [AttentionSpec(raw["n_head"], raw["n_head"], raw["n_embd"] // raw["n_head"], None)] * raw["n_layer"],
        "max_len": raw.get("n_positions", 1024),
        "names": _NAMES,
        "norm": "layer",
        "norm_eps": raw.get("layer_norm_epsilon", 1e-5),
        "activation": activation(raw.get("activation_function", "gelu_new")),
        "tied_embeddings": raw.get("tie_word_embeddings", True),
        "checkpoint_dtype": checkpoint_dtype(raw),
        **dict.fromkeys(("norm_bias", "qkv_bias", "output_bias", "mlp_bias"), True),
    }


FAMILY = Family({"gpt2": "GPT2LMHeadModel"}, _describe)
