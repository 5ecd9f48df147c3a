"""What LoRA costs, beside an engine without --enable-lora. The adapters are on every matrix of the layers.

Both engines stay up and take turns. Prompts are random token ids, so no prefix cache helps. Speculation is off.
"""

import argparse
import random
import statistics
import time
from pathlib import Path

import servers
from interfaces import INTERFACES, Engine, Loras
from random_adapter import write_adapter

LOADS = {  # requests at once, and the tokens that each has in and out
    "1 request": (1, 32, 64),
    "4 requests": (4, 32, 32),
    "16 requests": (16, 16, 24),
    "1,000 tokens in": (1, 1000, 1),
}
NUM_ADAPTERS = 4
# An idle engine touches its cache's pages, which would take a core from the other for as long as a large one lasts.
COMMON = {"kv_cache_memory_bytes": 1 << 26, "max_model_len": 1024, "enable_speculative_decoding": False}


def main(options: argparse.Namespace, scratch: Path) -> None:
    model = servers.downloaded(options.model)
    folders = [scratch / f"adapter-{number}" for number in range(NUM_ADAPTERS)]
    adapters = [write_adapter(folder, str(model), options.rank, seed) for seed, folder in enumerate(folders)]
    common = COMMON | ({"quantization": options.quantization} if options.quantization else {})
    lora = {"enable_lora": True, "max_loras": NUM_ADAPTERS, "max_lora_rank": options.rank}
    for interface in options.interfaces:
        start = INTERFACES[interface]
        with start(model, common, {}) as plain, start(model, common | lora, {}, adapters) as adapted:
            print(f"\n{interface}\n")
            compare(plain, adapted, adapters, options.runs, options.cpu_time)


def compare(plain: Engine, adapted: Engine, adapters: list[Path], num_turns: int, in_cpu_time: bool) -> None:
    cases = {"off": (plain, [None]), "unused": (adapted, [None]), "one": (adapted, adapters[:1])}
    cases["all"] = adapted, adapters
    print(f"| Load | Without LoRA, tokens/s | No adapter in use | One adapter | {len(adapters)} adapters |")
    print("|---|---|---|---|---|")
    for load, (count, num_in, num_out) in LOADS.items():
        own = {name: case for name, case in cases.items() if len(case[1]) <= count}
        for case in own.values():  # fills the slots, and records the decode step
            seconds_for(in_cpu_time, *case, count, 8, 3)
        orders = [random.sample(list(own), len(own)) for _ in range(num_turns)]
        turns = [
            {name: seconds_for(in_cpu_time, *own[name], count, num_in, num_out) for name in order} for order in orders
        ]
        rate = count * (num_out if num_out > 1 else num_in) / statistics.median(turn["off"] for turn in turns)
        changes = [
            f"{statistics.median(turn['off'] / turn[name] for turn in turns) - 1:+.0%}" if name in own else ""
            for name in list(cases)[1:]
        ]
        print(f"| {load} | {rate:.0f} | {' | '.join(changes)} |", flush=True)


def seconds_for(in_cpu_time: bool, engine: Engine, loras: Loras, count: int, num_in: int, num_out: int) -> float:
    clock = engine.cpu_s if in_cpu_time else time.perf_counter
    prompts = [random.choices(range(100, 250), k=num_in) for _ in range(count)]
    began = clock()
    engine.generate(prompts, {"temperature": 0, "ignore_eos": True, "max_tokens": num_out}, loras)
    return clock() - began
