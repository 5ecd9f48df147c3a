"""Tiny random models, saved by transformers as real ones are."""

import copy
import json
import re
import shutil

import torch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
VOCAB_SIZE = 259  # the 256 bytes and 3 special tokens; no number of ranks under test divides it
_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
_GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 9,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    },
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 5,
    "linear_num_value_heads": 10,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 7,
}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 23}
_GEMMA4 = {
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "final_logit_softcapping": 3.0,
}
_SMALL_GEMMA4 = _GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 5,
}
_LARGE_GEMMA4 = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.3], "long_factor": [1.5, 4.0, 9.0]}
_PHI4 = {"pad_token_id": 0, "partial_rotary_factor": 0.75, "rope_parameters": _LONGROPE}
_PHIMOE_ROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 30,
    **{"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "short_mscale": 1.1, "long_mscale": 1.4},
}
_MINISTRAL_ROPE = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.4}
_MINISTRAL = {
    "model_type": "ministral3",
    "head_dim": 16,
    "rope_parameters": _ROPE | _MINISTRAL_ROPE | {"original_max_position_embeddings": 16, "factor": 32.0},
}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 48}
_MROPE = {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}}


def _with_vision(text, vision=_VISION, **outer):
    return {"text_config": _SHAPE | text, "vision_config": vision, **outer}


VARIANTS = {
    "llama": ("llama", {}),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-rope-llama3": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 8.0, **_ROPE}},
    ),
    "llama-rope-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
    "mistral-window": ("mistral", {"sliding_window": 7, "num_key_value_heads": 2}),
    "qwen2-upper-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen2-one-kv-head": ("qwen2", {"num_key_value_heads": 1}),
    "qwen3-yarn": ("qwen3", {"head_dim": 20, "rope_parameters": {"rope_type": "yarn", **_ROPE}}),
    "cohere": ("cohere", {"logit_scale": 0.5}),
    "cohere-qk-norm": ("cohere", {"use_qk_norm": True, "tie_word_embeddings": False}),
    "gemma3": ("gemma3_text", _GEMMA | {"final_logit_softcapping": 3.0}),
    "gemma3-with-vision": ("gemma3", _with_vision(_GEMMA)),
    "mixtral": ("mixtral", {"num_local_experts": 3, "sliding_window": 11}),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"mlp_only_layers": [0], "head_dim": 16}),
    "qwen3-moe-renormalised": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "gpt2": ("gpt2", {"n_inner": 101}),
    "phi4-longrope": ("phi3", _PHI4 | {"original_max_position_embeddings": 30}),
    "gpt-oss": ("gpt_oss", {"head_dim": 16, "sliding_window": 7, "num_local_experts": 5, "swiglu_limit": 1.5}),
    "qwen3.5-with-vision": ("qwen3_5", _with_vision(_HYBRID, _QWEN_VISION, tie_word_embeddings=True)),
    "qwen3.5-moe": ("qwen3_5_moe_text", _HYBRID | _SHARED_EXPERT),
    "qwen3-next": ("qwen3_next", _HYBRID | _SHARED_EXPERT | {"mlp_only_layers": [1]}),
    "gemma4-shared-kv": ("gemma4", _with_vision(_SMALL_GEMMA4, _VISION | {"position_embedding_size": 4})),
    "gemma4-moe": ("gemma4_text", _LARGE_GEMMA4 | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}),
    "mistral3-with-vision": ("mistral3", _with_vision(_MINISTRAL, tie_word_embeddings=False)),
    "qwen3-vl": ("qwen3_vl", _with_vision(_MROPE, _QWEN_VISION)),
}
RARE_VARIANTS = {
    "phi3-window": ("phi3", {"pad_token_id": 0, "sliding_window": 7}),
    "qwen3.5": ("qwen3_5_text", _HYBRID),
    "qwen3.5-moe-with-vision": ("qwen3_5_moe", _with_vision(_HYBRID | _SHARED_EXPERT, _QWEN_VISION)),
    "gemma4-unified": ("gemma4_unified", _with_vision(_LARGE_GEMMA4, {"mm_embed_dim": 8, "output_proj_dims": 8})),
    "mistral-small-with-vision": ("mistral3", _with_vision({"model_type": "mistral", "sliding_window": None})),
    "qwen3-vl-moe": ("qwen3_vl_moe", _with_vision(_MROPE | _EXPERTS, _QWEN_VISION)),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        _with_vision({"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}, _QWEN_VISION),
    ),
    "qwen2-vl": (
        "qwen2_vl",
        _with_vision(
            {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}},
            {"depth": 1, "embed_dim": 8, "num_heads": 1, "hidden_size": 48},
        ),
    ),
    **{
        name: (name, _with_vision({"model_type": text, "pad_token_id": 0}, pad_token_id=0))
        for name, text in [
            ("llava", "llama"),
            ("llava_next", "mistral"),
            ("llava_onevision", "qwen2"),
            ("idefics3", "llama"),
            ("smolvlm", "llama"),
            ("internvl", "qwen2"),
        ]
    },
}
_LLAMA4 = {"head_dim": 8, "intermediate_size_mlp": 32, "moe_layers": []}
FOREIGN_VARIANTS = {
    "neox": ("gpt_neox", {}),
    "mamba": ("mamba", {}),
    "llama-rope-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}}),
    "without-a-cache": ("openai-gpt", {}),
    "mamba-hybrid": (
        "bamba",
        {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "attn_layer_indices": [1]},
    ),
    "capped-attention": ("gemma2", {"head_dim": 8, "sliding_window": 7, "attn_logit_softcapping": 1.0}),
    "experts-longrope": ("phimoe", {"num_local_experts": 3, "rope_parameters": _PHIMOE_ROPE}),
    "scaled-with-experts": (
        "granitemoeshared",
        {"intermediate_size": 32, "shared_intermediate_size": 32, "attention_multiplier": 0.1, "logits_scaling": 4.0},
    ),
    "learned-positions": ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 16}),
    "alibi": ("falcon", {"alibi": True}),
    "chunked-attention": ("llama4_text", _LLAMA4 | {"attention_chunk_size": 16}),
    "positions-from-the-cache": ("llama4_text", _LLAMA4 | {"no_rope_layers": [1, 0], "floor_scale": 20}),
    "latent-attention": ("minicpm3", {"num_key_value_heads": 6, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8}),
    "only-with-vision": ("aya_vision", _with_vision({"model_type": "cohere2", "sliding_window": 7})),
}
_ALL = 10**6
_BY_CHANNEL = {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}
FP8_FORMS = {  # the rows and columns that share a scale, the ending of its name, and quantization_config
    "tensor": ((_ALL, _ALL), "_scale", {"quant_method": "fp8", "activation_scheme": "static"}),
    "block": ((16, 32), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [16, 32]}),
    "channel": ((1, _ALL), "_scale", {"quant_method": "compressed-tensors", "config_groups": _BY_CHANNEL}),
}


def save_tiny_model(folder, variant, max_shard_size="1GB", **changes):
    from transformers import AutoConfig

    model_type, settings = copy.deepcopy((VARIANTS | RARE_VARIANTS | FOREIGN_VARIANTS)[variant])
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**_SHAPE, **settings, **changes})
    model = _auto_class(config).from_config(config)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    with torch.no_grad():  # transformers starts biases at 0 and norms at 1, which would hide mistakes
        for name, parameter in [*model.named_parameters(), *scalars]:
            usual = 1.0 if re.search("norm|ln_|scal", name) else -2.0 if "A_log" in name else 0.0  # a slow decay
            parameter.normal_(usual, 0.2)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    save_byte_tokenizer(folder)
    return folder


def save_byte_tokenizer(folder, words=(), special_words=()):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant: "
    tokenizer.add_tokens(list(words))
    tokenizer.add_tokens(list(special_words), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_reciting_model(folder, scripts, special_words):
    """A real Llama whose weights make it follow each word of a script with the next, and the last with its end.

    A word is one token. After any other token, all tokens are about equally likely.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    words = [word for script in scripts for word in script]
    tokenizer = save_byte_tokenizer(folder, [word for word in words if word not in special_words], special_words)
    config = AutoConfig.for_model("llama", **_SHAPE | {"vocab_size": len(tokenizer)})
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_(1.0 if "norm" in name else 0.0)
    for script in scripts:
        token_ids = tokenizer.convert_tokens_to_ids([*script, "</s>"])
        for word, token_id, successor in zip(script, token_ids, token_ids[1:], strict=False):
            model.model.embed_tokens.weight[token_id, words.index(word)] = 1
            model.lm_head.weight[successor, words.index(word)] = 10
    model.save_pretrained(folder)
    return folder


def altered_copy(model, folder, **config_changes):
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    return folder


def with_changed_tensor(model, folder, name, change):
    from safetensors.torch import load_file, save_file

    tensors = load_file(model / "model.safetensors")
    save_file(
        tensors | {name: change(tensors[name])}, altered_copy(model, folder) / "model.safetensors", {"format": "pt"}
    )
    return folder


def fp8_copies(model, folder, form):
    """The model as an FP8 checkpoint, and a plain checkpoint of exactly the values that this stands for."""
    from safetensors.torch import load_file, save_file

    block, ending, config = FP8_FORMS[form]
    narrow, wide = altered_copy(model, folder / form, quantization_config=config), altered_copy(model, folder / "wide")
    for path in model.glob("*.safetensors"):
        plain = load_file(path)
        quantised = dict(plain)
        for name, matrix in plain.items():
            if re.search(r"(_proj|\.w\d)\.weight$", name):
                tiles = [row.split(block[1], 1) for row in matrix.split(block[0])]
                scales = torch.tensor([[tile.abs().max() / 448 for tile in row] for row in tiles])
                spread = scales[torch.arange(len(matrix)) // block[0]][:, torch.arange(matrix.shape[1]) // block[1]]
                quantised[name] = (matrix / spread).to(torch.float8_e4m3fn)
                quantised[name + ending] = scales.squeeze() if scales.numel() == 1 else scales
                quantised[name.replace("weight", "input_scale")] = torch.ones(1)
                plain[name] = quantised[name].float() * spread
        save_file(quantised, narrow / path.name)
        save_file(plain, wide / path.name, {"format": "pt"})
    return narrow, wide


def _auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if "vision_config" in config.sub_configs else AutoModelForCausalLM


def reference_model(model):
    from transformers import AutoConfig

    plainly = {"attn_implementation": "eager", "experts_implementation": "eager"}
    reference = _auto_class(AutoConfig.from_pretrained(model)).from_pretrained(model, dtype=torch.float32, **plainly)
    if reference.config.model_type == "gpt_oss":  # transformers 5.17 ignores the config's limit
        for layer in reference.model.layers:
            layer.mlp.experts.limit = reference.config.swiglu_limit
    return reference


@torch.no_grad()
def reference_greedy(reference, prompt, count):
    """Without `generate`, whose defaults and stopping rules would come between."""
    tokens, cache, fed = [], None, prompt
    for _ in range(count):
        output = reference(torch.tensor([fed]), past_key_values=cache, use_cache=True)
        cache, fed = output.past_key_values, [int(output.logits[0, -1].argmax())]
        tokens += fed
    return tokens


def assert_same_logprobs(actual, expected):
    """Of `LLM`'s results. torch compares only plain floats."""

    def plain(places):
        return [place and {token: float(value) for token, value in place.items()} for place in places]

    torch.testing.assert_close(plain(actual), plain(expected), atol=1e-4, rtol=0)
