"""A large model with random weights on a GPU, where each server has the card to itself."""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import scheduling
import servers
from figures import Figures, Row, new_figures, print_table
from hardware import measure_hardware, run_script
from load import Prompts, ask_at_once, rates_of
from offline import TOY_LIMITS

VLLM_PUBLISHED = "vLLM on an H100, published and not measured here: 155 tok/s at batch 1; 59 s and up to a first reply."


@dataclass(frozen=True)
class Work:
    prompt_len: int
    output_len: int
    clients: tuple[int, int]


WORK, TOY_WORK = Work(512, 128, (1, 256)), Work(6, 3, (1, 2))


def note_rates(row: Row, clients: int, overall: float, decode: float) -> None:
    row[f"{clients} at once, tok/s"].append(overall)
    if clients == 1:
        row["decode, tok/s"].append(decode)


def drive(url: str, fields: dict, work: Work, prompts: Prompts, row: Row) -> None:
    ask_at_once(url, prompts.take(2, work.prompt_len), 8, fields)
    for clients in (*[work.clients[0]] * 3, work.clients[1]):
        answers = ask_at_once(url, prompts.take(clients, work.prompt_len), work.output_len, fields)
        if any(each.num_tokens != work.output_len for each in answers):
            print(f"Some answers from {url} ended early, which skews its rate.", file=sys.stderr)
        rates = rates_of(answers)
        note_rates(row, clients, rates.overall, rates.decode)


def measure_server(recipe, model: Path, work: Work, prompts: Prompts, scratch: Path, figures: Figures) -> None:
    env = {"XDG_STATE_HOME": str(scratch), "XDG_CACHE_HOME": str(scratch), "TRITON_CACHE_DIR": str(scratch / "triton")}
    with servers.running(recipe, model, prompts.take(1, work.prompt_len)[0], env) as server:
        row, cpu_before, began = figures[recipe.name], server.own_cpu_s(), time.perf_counter()
        row["first token, s"].append(server.first_token_s)
        drive(server.url, server.fields, work, prompts, row)
        row["memory, GB"].append(server.resident_bytes() / 1e9)
        if "--watch" in recipe.command:
            row["watchdog, % of a core"].append(100 * (server.own_cpu_s() - cpu_before) / (time.perf_counter() - began))
            spans = [each for each in server.timeline(scratch) if (each["stage"], each["rank"]) == ("weight_load", 0)]
            size = sum(file.stat().st_size for file in model.glob("*.safetensors"))
            row["weights, GB/s"].append(size / 1e9 / sum(each["end_s"] - each["start_s"] for each in spans))
    print(f"{recipe.name}: {'; '.join(f'{name} {values[-1]:.3g}' for name, values in row.items())}", file=sys.stderr)


def main(options: argparse.Namespace, scratch: Path) -> None:
    is_toy = options.shape == "toy"
    work, figures = TOY_WORK if is_toy else WORK, new_figures()
    run_script("offline.py", "write_model", model := scratch / "model", "cuda", options.shape)
    prompts, hardware = Prompts(model), measure_hardware("cuda", is_toy)
    for clients in work.clients:
        config, sizes = json.loads((model / "config.json").read_text()), (work.prompt_len, work.output_len)
        note_rates(figures["ceiling"], clients, *hardware.ceiling(config, clients, *sizes))

    limits = [f"--{name.replace('_', '-')}={value}" for name, value in TOY_LIMITS.items() if is_toy]
    recipes = [
        servers.ours("stallwatch", "cuda", servers.NO_SPECULATION, *limits),
        servers.ours("stallwatch --watch", "cuda", "--watch", servers.NO_SPECULATION, *limits),
    ]
    env = {"XDG_CACHE_HOME": str(scratch), "TRITON_CACHE_DIR": str(scratch / "triton")}
    with servers.running(recipes[0], model, prompts.take(1, work.prompt_len)[0], env) as server:
        figures["stallwatch, first start"]["first token, s"].append(server.first_token_s)
    for turn in range(options.runs):  # by turns, so that a drift in the machine's speed hits both alike
        for recipe in recipes[:: 1 if turn % 2 else -1]:
            measure_server(recipe, model, work, prompts, scratch, figures)
    for recipe in map(servers.any_other, options.server):
        measure_server(recipe, model, work, prompts, scratch, figures)
    for name, _, url in (each.partition("=") for each in options.url):
        drive(url, {"model": name, "ignore_eos": True}, work, prompts, figures[name])
    failures = []
    for name in ("stallwatch", "transformers"):
        try:
            rates = run_script("offline.py", name, model, "cuda", work.prompt_len, work.output_len, *work.clients)
        except subprocess.CalledProcessError:  # transformers can run out of memory, which mustn't cost the table
            failures.append(f"{name}, offline")
            continue
        for clients, (overall, decode) in zip(work.clients, rates, strict=True):
            note_rates(figures[f"{name}, offline"], clients, overall, decode)

    print(f"{hardware}.")
    print(f"{work.prompt_len} tokens in, {work.output_len} out, greedy. Medians, with the range.\n")
    print_table(figures)
    costs = (f"{scheduling.step_us(waiting):.0f} µs with {waiting:,}" for waiting in (0, 2560, 25600))
    print(f"\nScheduling {scheduling.RUNNING} requests: {', '.join(costs)} waiting.")
    print(f"The model has the shape {options.shape}.", *[VLLM_PUBLISHED] * (options.shape == "8b"))
    if failures:
        sys.exit(f"These failed: {'; '.join(failures)}.")
