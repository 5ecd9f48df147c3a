"""How far the CPU's bfloat16 shortcuts move a real model's log-probabilities from transformers' in float32."""

import argparse
import math
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from stallwatch.engine import LLM, SamplingParams

TOPICS = ("execmodel", "import", "exceptions", "objects")  # of Python's reference manual
TOKENS_EACH = 384


def ours(model: str, prompts: list[list[int]], dtype: str, quantization: str | None = None) -> torch.Tensor:
    with LLM(model, device="cpu", dtype=dtype, quantization=quantization, start_method="spawn") as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=1))
    places = (zip(prompt, result.prompt_logprobs, strict=True) for prompt, result in zip(prompts, results, strict=True))
    return torch.tensor([place[token] for each in places for token, place in each if place])


@torch.no_grad()
def reference(model: str, prompts: list[list[int]], dtype: str) -> torch.Tensor:
    tokens = torch.tensor(prompts)
    logits = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))(tokens).logits
    return logits[:, :-1].float().log_softmax(-1).gather(2, tokens[:, 1:, None]).flatten()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = [tokenizer(" ".join(topics[topic].split())).input_ids[:TOKENS_EACH] for topic in TOPICS]
    rows = {f"transformers, {dtype}": reference(model, prompts, dtype) for dtype in ("float32", "bfloat16")}
    rows |= {f"stallwatch, `--dtype {dtype}`": ours(model, prompts, dtype) for dtype in ("float32", "auto")}
    for dtype in "float32", "auto":
        rows[f"The same in int4, `--dtype {dtype}`"] = ours(model, prompts, dtype, "int4")
    print("| | Perplexity | Mean error | Largest error |\n|---|---|---|---|")
    for name, logprobs in rows.items():
        errors = (logprobs - rows["transformers, float32"]).abs()
        print(f"| {name} | {math.exp(-logprobs.mean()):.3f} | {errors.mean():.2g} | {errors.max():.2g} |")


if __name__ == "__main__":
    main()
