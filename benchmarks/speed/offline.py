"""The jobs that hold the device without a server. Each runs in a process of its own, and prints JSON."""

import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
LLAMA_3_1B = LLAMA_3_8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
QWEN3_5_9B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 248320,
}
TOY = LLAMA_3_8B | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 4096}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
SHAPES = {"8b": LLAMA_3_8B, "1b": LLAMA_3_1B, "toy": TOY}
TOY_LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 16}


def write_model(folder: Path, device: str, shape: str) -> None:
    """Random weights in real files, and a tokenizer of made-up words, so that loading and text cost what they do."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    config = transformers.LlamaConfig(**SHAPES[shape])
    with torch.device("cpu" if shape == "toy" else device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = ("".join(chr(97 + n // 26**place % 26) for place in range(4)) for n in range(config.vocab_size))
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "aaaa"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def _rates(generate: Callable[[list[list[int]], int], None], prompt_len: int, output_len: int, *clients: int) -> list:
    """For each number of clients: overall, and while decoding, from the difference to a run that ends at one token."""

    def seconds(count: int, num_tokens: int) -> float:
        prompts = [random.choices(range(10, 4000), k=prompt_len) for _ in range(count)]
        began = time.perf_counter()
        generate(prompts, num_tokens)
        return time.perf_counter() - began

    seconds(1, 8)
    times = [(count, seconds(count, 1), seconds(count, output_len)) for count in clients]
    return [(count * output_len / whole, count * (output_len - 1) / (whole - first)) for count, first, whole in times]


def stallwatch(folder: Path, device: str, *sizes: str) -> list:
    from stallwatch.engine import LLM, SamplingParams

    def generate(prompts: list[list[int]], num_tokens: int) -> None:
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True))

    is_toy = json.loads((folder / "config.json").read_text())["hidden_size"] == TOY["hidden_size"]
    with LLM(str(folder), device=device, enable_speculative_decoding=False, **TOY_LIMITS if is_toy else {}) as llm:
        return _rates(generate, *map(int, sizes))


def transformers(folder: Path, device: str, *sizes: str) -> list:
    import torch
    from transformers import AutoModelForCausalLM

    def generate(prompts: list[list[int]], num_tokens: int) -> None:
        ids, lengths = (
            torch.tensor(prompts, device=device),
            {"min_new_tokens": num_tokens, "max_new_tokens": num_tokens},
        )
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths).tolist()

    torch.backends.cuda.enable_cudnn_sdp(False)  # or it would pay for a plan at each new length, which flatters us
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    return _rates(generate, *map(int, sizes))


if __name__ == "__main__":
    job = {each.__name__: each for each in (write_model, stallwatch, transformers)}[sys.argv[1]]
    print(json.dumps(job(Path(sys.argv[2]), *sys.argv[3:])))
