"""Real models on the CPU. All servers stay up and take turns, so that a drift in the machine's speed hits all alike."""

import argparse
import contextlib
import json
import os
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import servers
from figures import Figures, Row, new_figures, print_table
from hardware import measure_hardware
from load import Prompts, ask_at_once, rates_of

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
OUTPUT_LEN = 64
DECODE = "1 client, decoding"
OURS, OURS_4_BIT, Q4_0 = "stallwatch", "stallwatch int4", "Q4_0"
AVX2_ONLY = {
    "CC": "gcc -march=x86-64-v3",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
}


@dataclass(frozen=True)
class Load:
    column: str
    clients: int
    prompt_len: int


LOADS = Load("1 client", 1, 128), Load("16 clients", 16, 128), Load("2,000-token prompt", 1, 2000)
RATES = [*(load.column for load in LOADS), DECODE]


def main(options: argparse.Namespace, scratch: Path) -> None:
    if options.avx2:
        os.environ |= AVX2_ONLY
    hardware, skipped = measure_hardware("cpu"), set(options.skip)
    print(f"{hardware}. Output tokens a second, prefill included, with {OUTPUT_LEN} out. Medians, with the range.")
    for name in options.models:
        model = servers.downloaded(name)
        figures, config = new_figures(), json.loads((model / "config.json").read_text())
        for load in LOADS:
            note_rates(figures["ceiling"], load, *hardware.ceiling(config, load.clients, load.prompt_len, OUTPUT_LEN))
        measure(options, model, scratch, figures, skipped)
        print(f"\n{name}\n")
        print_table(figures)
        print_ratios(figures)


def recipes_for(options: argparse.Namespace) -> list[servers.Recipe]:
    flags = "--watch", servers.NO_SPECULATION  # random prompts make a small model repeat itself
    recipes = [servers.ours(OURS, "cpu", *flags), servers.ours(OURS_4_BIT, "cpu", *flags, "--quantization=int4")]
    for peer, (program, _) in servers.llama_servers(options).items():
        recipes += [servers.llama_cpp(peer, program, options, each, 16, 2304) for each in ("f16", "bf16", "f32", Q4_0)]
    if options.vllm:
        for compiles, dtypes in (False, ("float32", "bfloat16", "float16")), (True, options.vllm_compiled):
            recipes += [servers.vllm_on_cpu(options.vllm, dtype, compiles, options.avx2) for dtype in dtypes]
    return [*recipes, *map(servers.any_other, options.server)]


def measure(options: argparse.Namespace, model: Path, scratch: Path, figures: Figures, skipped: set[str]) -> None:
    """Adds to `skipped` the precisions that lose everywhere to another of the same peer."""
    prompts, env = Prompts(model), {"XDG_STATE_HOME": str(scratch), "XDG_CACHE_HOME": str(scratch)}
    recipes = [recipe for recipe in recipes_for(options) if recipe.name not in skipped]
    if not (scratch / "stallwatch").exists():
        with servers.running(recipes[0], model, prompts.take(1, 128)[0], env) as server:
            figures["stallwatch, compiling its kernels"]["first token, s"].append(server.first_token_s)
    with contextlib.ExitStack() as stack:
        running = {}
        for recipe in recipes:
            running[recipe.name] = stack.enter_context(servers.running(recipe, model, prompts.take(1, 128)[0], env))
            figures[recipe.name]["first token, s"].append(running[recipe.name].first_token_s)
        targets = {name: (server.url, server.fields) for name, server in running.items()}
        for name, _, url in (each.partition("=") for each in options.url):
            targets[name] = url, {"model": name, "ignore_eos": True}
        for url, fields in targets.values():
            ask_at_once(url, prompts.take(2, 32), 4, fields)
        for _ in range(options.runs):
            for load in (*LOADS, LOADS[0]):  # the shortest is the noisiest
                for name, (url, fields) in targets.items():
                    if name not in skipped:
                        servers.wait_until_idle(running)
                        drive(name, url, fields, load, prompts, figures[name])
            skipped |= {name for name in running if loses_everywhere(name, figures)}
        for name, server in running.items():
            figures[name]["memory, GB"].append(server.resident_bytes() / 1e9)


def drive(name: str, url: str, fields: dict, load: Load, prompts: Prompts, row: Row) -> None:
    answers = ask_at_once(url, prompts.take(load.clients, load.prompt_len), OUTPUT_LEN, fields)
    if any(each.num_tokens != OUTPUT_LEN for each in answers):
        print(f"Some answers from {name} ended early, which skews its rate.", file=sys.stderr)
    rates = rates_of(answers)
    note_rates(row, load, rates.overall, rates.decode)
    print(f"{name}, {load.column}: {rates.overall:.1f} tok/s", file=sys.stderr)


def note_rates(row: Row, load: Load, overall: float, decode: float) -> None:
    row[load.column].append(overall)
    if load == LOADS[0]:
        row[DECODE].append(decode)


def peers_of_16_bits(figures: Figures) -> list[str]:
    return [name for name in figures if name != "ceiling" and not (name.startswith(OURS) or name.endswith(Q4_0))]


def loses_everywhere(name: str, figures: Figures) -> bool:
    """By more than a tenth, to the same peer's other precisions."""
    peers = peers_of_16_bits(figures)
    others = [other for other in peers if other != name and other.split()[0] == name.split()[0]]
    return name in peers and all(
        any(1.1 * max(figures[name][column]) < max(figures[other][column]) for other in others) for column in RATES
    )


def print_ratios(figures: Figures) -> None:
    def compare(ours: str, others: list[str]) -> None:
        ratios = []
        for column in RATES:
            medians = {name: statistics.median(figures[name][column]) for name in (ours, *others)}
            best = max(others, key=medians.__getitem__)
            ratios.append(f"{column} {medians[ours] / medians[best]:.2f} times {best}")
        print(f"\n{ours}: {'; '.join(ratios)}.", flush=True)

    peers_of_4_bits = [name for name in figures if name.endswith(Q4_0)]
    for ours, others in (OURS, peers_of_16_bits(figures)), (OURS_4_BIT, [OURS]), (OURS_4_BIT, peers_of_4_bits):
        if others and all(name in figures for name in (ours, *others)):
            compare(ours, others)
