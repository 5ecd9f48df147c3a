"""What each feature costs over our own plain path, through HTTP and `LLM`, on a small and a large load.

The cost is the CPU time of the engine's processes. Prompts are random tokens, so speculation is off.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import servers
from figures import new_figures, print_table
from interfaces import INTERFACES, Engine, Prompt
from offline import QWEN3_5_9B

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE, HYBRID = "ibm-granite/granite-4.0-350m", "a hybrid with random weights"
COMMON = {"enable_speculative_decoding": False, "max_model_len": 8192, "kv_cache_memory_bytes": 400 << 20}
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 32}
ONE_TOKEN = GREEDY | {"max_tokens": 1}
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.1, "frequency_penalty": 0.1}
LONG_LIST = {"ignore_eos": False, "structured_outputs": {"json": {"type": "array", "minItems": 50}}}
Load = Callable[[Engine, int], float]
"""Takes a size, and returns seconds."""


def tokens(count: int) -> Prompt:
    return random.choices(range(300, 4000), k=count)


def cpu_s_for(engine: Engine, prompts: list[Prompt], sampling: Mapping[str, Any]) -> float:
    before = engine.cpu_s()
    engine.generate(prompts, sampling)
    return engine.cpu_s() - before


def requests(**sampling: object) -> Load:
    return lambda engine, count: cpu_s_for(engine, [tokens(32) for _ in range(count)], GREEDY | sampling)


def decoding_after(engine: Engine, length: int) -> float:
    engine.generate([prompt := tokens(length)], ONE_TOKEN)
    return cpu_s_for(engine, [prompt], GREEDY | {"max_tokens": 64})


def cold_prefill(engine: Engine, length: int) -> float:
    return cpu_s_for(engine, [tokens(length)], ONE_TOKEN)


def second_turn(engine: Engine, length: int) -> float:
    engine.generate([prompt := tokens(length)], ONE_TOKEN)
    return cpu_s_for(engine, [prompt + tokens(16)], ONE_TOKEN)


def eight_choices(engine: Engine, length: int) -> float:
    return cpu_s_for(engine, [tokens(length)], ONE_TOKEN | {"n": 8, "temperature": 1})


def four_endings(engine: Engine, length: int) -> float:
    """Score the answers to one question, as lm-eval does."""
    question = tokens(length)
    return cpu_s_for(engine, [question + tokens(4) for _ in range(4)], ONE_TOKEN | {"echo": True, "logprobs": 1})


def beside_busy_loops(engine: Engine, count: int) -> float:
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        return requests()(engine, count)
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def wait_behind(engine: Engine, length: int) -> float:
    """Return the wall time of a short request that comes just after a long one."""
    with ThreadPoolExecutor(1) as other_client:
        idle_s = engine.cpu_s()
        other_client.submit(engine.generate, [tokens(length)], ONE_TOKEN)
        while engine.cpu_s() < idle_s + 0.1:
            time.sleep(0.01)
        return wait_for(engine, 16)


def wait_for(engine: Engine, length: int) -> float:
    began = time.perf_counter()
    engine.generate([tokens(length)], ONE_TOKEN)
    return time.perf_counter() - began


@dataclass(frozen=True)
class Setup:
    model: str = SMALL
    options: Mapping[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    name: str
    setup: Setup = field(default_factory=Setup)
    load: Load = field(default_factory=requests)
    sizes: tuple[int, int] = (1, 16)
    plain: Setup = field(default_factory=Setup)
    plain_load: Load | None = None
    """If it differs."""
    interfaces: tuple[str, ...] = tuple(INTERFACES)


_LENGTHS, _ONE_THREAD = (500, 2000), Setup(env={"OMP_NUM_THREADS": "1"})
_HYBRID = Setup(HYBRID, {"load_format": "dummy"})
CASES = (
    Case("Granite 350M, through transformers, over SmolLM2-360M", Setup(GRANITE), plain=Setup(MEDIUM)),
    Case("--model-impl transformers", Setup(options={"model_impl": "transformers"})),
    Case("--kv-cache-dtype fp8, decoding", Setup(options={"kv_cache_dtype": "fp8"}), decoding_after, _LENGTHS),
    Case("--dtype bfloat16", Setup(options={"dtype": "bfloat16"})),
    Case("--dtype half", Setup(options={"dtype": "half"})),
    Case("--quantization int4", Setup(options={"quantization": "int4"})),
    Case("-tp 2", Setup(options={"tensor_parallel_size": 2})),
    Case("Default threads on a shared host, over one thread", load=beside_busy_loops, plain=_ONE_THREAD),
    Case("Sampling with penalties", load=requests(**SAMPLED), plain_load=requests()),
    Case("Logprobs", load=requests(logprobs=5), plain_load=requests()),
    Case("A JSON schema", load=requests(**LONG_LIST), plain_load=requests()),
    Case("A second turn, over a cold prefill", load=second_turn, sizes=_LENGTHS, plain_load=cold_prefill),
    Case("A hybrid's second turn, over a cold prefill", _HYBRID, second_turn, _LENGTHS, _HYBRID, cold_prefill),
    Case("n=8, over a cold prefill", load=eight_choices, sizes=_LENGTHS, plain_load=cold_prefill),
    Case("A hybrid's n=8, over a cold prefill", _HYBRID, eight_choices, _LENGTHS, _HYBRID, cold_prefill),
    Case("Four echoes with logprobs, over a cold prefill", load=four_endings, sizes=_LENGTHS, plain_load=cold_prefill),
    Case(
        "A short request's wait, over the long one's before it",
        load=wait_behind,
        sizes=(2000, 7000),
        plain_load=wait_for,
        interfaces=("HTTP",),  # `LLM` takes one call at a time
    ),
)


def main(options: argparse.Namespace, scratch: Path) -> None:
    figures = new_figures()
    cases = [case for case in CASES if any(word in case.name for word in options.only)]
    for interface in options.interfaces:
        with started(Setup(), interface, scratch) as default:
            for case in (case for case in cases if interface in case.interfaces):
                with contextlib.ExitStack() as stack:
                    engine = plain = default
                    if case.setup != Setup():
                        engine = stack.enter_context(started(case.setup, interface, scratch))
                    if case.plain == case.setup:
                        plain = engine
                    elif case.plain != Setup():
                        plain = stack.enter_context(started(case.plain, interface, scratch))
                    for label, size in zip(("small", "large"), case.sizes, strict=True):
                        ratios = [ratio_of(case, engine, plain, size) for _ in range(options.runs)]
                        figures[case.name][f"{interface}, {label}"] = ratios
                        print(f"{case.name}, {interface}, {label}: {sorted(ratios)}", file=sys.stderr)
    print_table(figures)


def ratio_of(case: Case, engine: Engine, plain: Engine, size: int) -> float:
    return case.load(engine, size) / (case.plain_load or case.load)(plain, size)


@contextlib.contextmanager
def started(setup: Setup, interface: str, scratch: Path) -> Iterator[Engine]:
    model = write_hybrid(scratch) if setup.model == HYBRID else servers.downloaded(setup.model)
    with INTERFACES[interface](model, COMMON | dict(setup.options), setup.env) as engine:
        for count in 1, 16:
            requests(max_tokens=4, **LONG_LIST)(engine, count)  # the first grammar indexes the vocabulary
        yield engine


def write_hybrid(folder: Path) -> Path:
    """Qwen3.5's layers at about SmolLM2-135M's size, with its tokenizer."""
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "vocab_size": 49152}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
    config = QWEN3_5_9B | sizes | heads | {"architectures": ["Qwen3_5ForCausalLM"], "dtype": "bfloat16"}
    config["eos_token_id"] = 2
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(servers.downloaded(SMALL) / "tokenizer.json", folder)
    return folder
