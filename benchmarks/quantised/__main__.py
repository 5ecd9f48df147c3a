"""Compares 4-bit checkpoints with the 16-bit model, on the CPU: `python benchmarks/quantised FOLDER`.

FOLDER holds what `make.py` wrote. The error is the largest difference between our log-probabilities and those of
transformers on the tool's own dequantised weights, over the text's tokens and the 5 likeliest at each place.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from stallwatch.engine import LLM, SamplingParams

TOPICS = ("execmodel", "import", "exceptions", "objects")  # of Python's reference manual
TOKENS_EACH = 384
Logprobs = list[dict[int, float]]


def run(model: str, prompts: list[list[int]], **options: Any) -> tuple[list[Logprobs], float]:
    """Also the ranks' resident memory in MiB, before any request."""
    with LLM(model, device="cpu", max_model_len=512, start_method="spawn", **options) as llm:
        memory = max(child.memory_info().rss for child in psutil.Process().children(recursive=True)) / 2**20
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=5))
    return [[place for place in result.prompt_logprobs or () if place] for result in results], memory


def perplexity(prompts: list[list[int]], logprobs: list[Logprobs]) -> float:
    pairs = zip(prompts, logprobs, strict=True)
    own = [place[token] for prompt, places in pairs for token, place in zip(prompt[1:], places, strict=True)]
    return math.exp(-sum(own) / len(own))


@torch.no_grad()
def reference_logprobs(model: str, prompt: list[int]) -> torch.Tensor:
    logits: torch.Tensor = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(
        torch.tensor([prompt])
    ).logits
    return logits[0, :-1].log_softmax(-1)


def largest_error(logprobs: Logprobs, expected: torch.Tensor) -> float:
    pairs = zip(logprobs, expected, strict=True)
    return max(abs(value - float(row[token])) for place, row in pairs for token, value in place.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", metavar="ROW", help="16-bit, int4, or a format")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompts = [tokenizer(" ".join(topics[topic].split())).input_ids[:TOKENS_EACH] for topic in TOPICS]
    cases: dict[str, tuple[str, str | None, str | None]] = {"16-bit": (options.model, options.model, None)}
    for plain in sorted(options.folder.glob("*-dequantised")):
        cases[plain.name.removesuffix("-dequantised")] = str(plain).removesuffix("-dequantised"), str(plain), None
    cases["int4"] = options.model, None, "int4"
    print("| Weights | Rank's memory, MiB | Perplexity | Error, `-tp 1` | Error, `-tp 2` |\n|---|---|---|---|---|")
    for name, (model, reference, flag) in cases.items():
        if options.only and name not in options.only:
            continue
        logprobs, memory = run(model, prompts, quantization=flag)
        errors = ["", ""]
        if reference:
            expected, (on_two_ranks, _) = (
                reference_logprobs(reference, prompts[0]),
                run(model, prompts[:1], tensor_parallel_size=2),
            )
            errors = [f"{largest_error(each[0], expected):.0e}" for each in (logprobs, on_two_ranks)]
        print(f"| {name} | {memory:.0f} | {perplexity(prompts, logprobs):.1f} | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    main()
