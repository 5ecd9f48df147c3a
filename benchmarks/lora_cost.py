"""What LoRA costs: tokens a second with adapters on every matrix of the layers, beside an engine without --enable-lora.

Both engines stay up and take turns. Prompts are random token ids, so no prefix cache helps. Speculation is off.
"""

import argparse
import contextlib
import functools
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from mixed_load import MODEL, PATIENCE_S, comes_true, get
from random_adapter import write_adapter

from stallwatch.engine import LLM, LoRARequest, SamplingParams

LOADS = {  # requests at once, and the tokens that each has in and out
    "1 request": (1, 32, 64),
    "4 requests": (4, 32, 32),
    "16 requests": (16, 16, 24),
    "1,000 tokens in": (1, 1000, 1),
}
NUM_ADAPTERS = 4
Clock = Callable[[], float]
Generate = Callable[[list[list[int]], int, list[Path | None]], object]
"""Takes the prompts, how many tokens each gets, and each one's adapter."""


@contextlib.contextmanager
def in_llm(model: str, options: dict, _adapters: list[Path]) -> Iterator[Generate]:
    def generate(prompts: list[list[int]], max_tokens: int, folders: list[Path | None]) -> object:
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        loras = [folder and LoRARequest(folder.name, 1, folder) for folder in folders]
        return llm.generate(prompts, params, use_tqdm=False, lora_request=loras)

    with LLM(model, **options) as llm:
        yield generate


@contextlib.contextmanager
def over_http(model: str, options: dict, adapters: list[Path]) -> Iterator[Generate]:
    def ask(max_tokens: int, prompt: list[int], folder: Path | None) -> bytes:
        body = {"model": folder and folder.name, "prompt": prompt, "max_tokens": max_tokens}
        data = json.dumps(body | {"temperature": 0, "ignore_eos": True}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/completions", data) as reply:
            return reply.read()

    def generate(prompts: list[list[int]], max_tokens: int, folders: list[Path | None]) -> object:
        return list(clients.map(functools.partial(ask, max_tokens), prompts, folders))

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items() if value]
    flags += [f"--no-{name}" for name, value in options.items() if value is False]
    flags += [f"--lora-modules={folder.name}={folder}" for folder in adapters]
    command = [sys.executable, "-m", "stallwatch.cli", "serve", model, "--port", str(port), *flags]
    with subprocess.Popen(command) as server, ThreadPoolExecutor(16) as clients:
        try:
            comes_true(lambda: server.poll() is not None or get(port, "/health")[0] == 200, PATIENCE_S)
            yield generate
        finally:
            server.terminate()


def cpu_seconds() -> float:
    """Of this process and its descendants. psutil's own figures come in steps of 10 ms."""
    processes = psutil.Process(), *psutil.Process().children(recursive=True)
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)  # as clock_getcpuclockid does


def seconds_for(
    clock: Clock, generate: Generate, adapters: list[Path | None], count: int, num_in: int, num_out: int
) -> float:
    prompts = [random.choices(range(100, 250), k=num_in) for _ in range(count)]
    began = clock()
    generate(prompts, num_out, [adapters[number % len(adapters)] for number in range(count)])
    return clock() - began


def compare(plain: Generate, adapted: Generate, adapters: list[Path], num_turns: int, clock: Clock) -> None:
    cases = {"off": (plain, [None]), "unused": (adapted, [None]), "one": (adapted, adapters[:1])}
    cases["all"] = adapted, adapters
    print(f"| Load | Without LoRA, tokens/s | No adapter in use | One adapter | {len(adapters)} adapters |")
    print("|---|---|---|---|---|")
    for load, (count, num_in, num_out) in LOADS.items():
        own = {name: case for name, case in cases.items() if len(case[1]) <= count}
        for case in own.values():  # fills the slots, and records the decode step
            seconds_for(clock, *case, count, 8, 3)
        orders = [random.sample(list(own), len(own)) for _ in range(num_turns)]
        turns = [{name: seconds_for(clock, *own[name], count, num_in, num_out) for name in order} for order in orders]
        rate = count * (num_out if num_out > 1 else num_in) / statistics.median(turn["off"] for turn in turns)
        changes = [
            f"{statistics.median(turn['off'] / turn[name] for turn in turns) - 1:+.0%}" if name in own else ""
            for name in list(cases)[1:]
        ]
        print(f"| {load} | {rate:.0f} | {' | '.join(changes)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="A Llama.")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--quantization")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--http", action="store_true", help="Through two servers, and not through LLM.")
    parser.add_argument("--cpu-time", action="store_true", help="For a busy host. Set OMP_NUM_THREADS=1 too.")
    arguments = parser.parse_args()
    start = functools.partial(over_http if arguments.http else in_llm, arguments.model)
    # An idle engine touches its cache's pages, which would take a core from the other for as long as a large one lasts.
    options = {"quantization": arguments.quantization, "kv_cache_memory_bytes": 1 << 26, "max_model_len": 1024}
    options["enable_speculative_decoding"] = False
    lora = {"enable_lora": True, "max_loras": NUM_ADAPTERS, "max_lora_rank": arguments.rank}
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, f"adapter-{number}") for number in range(NUM_ADAPTERS)]
        adapters = [write_adapter(folder, arguments.model, arguments.rank, seed) for seed, folder in enumerate(folders)]
        with start(options, []) as plain, start(options | lora, adapters) as adapted:
            compare(plain, adapted, adapters, arguments.turns, cpu_seconds if arguments.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
