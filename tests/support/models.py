"""Tiny random models, saved by transformers as real ones are."""

import json
import shutil

import torch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
}


def save_tiny_model(folder, variant, max_shard_size="1GB", **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, settings = VARIANTS[variant]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**_SHAPE, **settings, **changes}))
    with torch.no_grad():  # transformers starts biases at 0 and norms at 1, which would hide mistakes
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    _save_byte_tokenizer(folder)
    return folder


def _save_byte_tokenizer(folder, words=(), special_words=()):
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
    tokenizer = _save_byte_tokenizer(folder, [word for word in words if word not in special_words], special_words)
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


def reference_model(model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def reference_greedy(reference, prompt, count):
    """Without `generate`, whose defaults and stopping rules would come between."""
    tokens, cache, fed = [], None, prompt
    for _ in range(count):
        output = reference(torch.tensor([fed]), past_key_values=cache, use_cache=True)
        cache, fed = output.past_key_values, [int(output.logits[0, -1].argmax())]
        tokens += fed
    return tokens
