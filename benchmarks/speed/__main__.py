"""Our engine beside its peers and the hardware's ceiling, in one run. See docs/performance.md.

python benchmarks/speed cpu --peers OTHER_ENV/bin/python
python benchmarks/speed gpu
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import scheduling
import servers
from hardware import Hardware
from huggingface_hub import snapshot_download
from load import ask_at_once, rates_of
from offline import SHAPES, TOY_LIMITS
from tokenizers import Tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_PUBLISHED = "vLLM on an H100, published and not measured here: 155 tok/s at batch 1; 59 s and up to a first reply."


@dataclass(frozen=True)
class Work:
    prompt_len: int
    output_len: int
    clients: tuple[int, int]


WORK = {"cpu": Work(128, 64, (1, 16)), "gpu": Work(512, 128, (1, 256)), "toy": Work(6, 3, (1, 2))}
Figures = dict[str, dict[str, list[float]]]
"""Row to column to each run's value."""


def run_script(name: str, *arguments: object):
    command = [sys.executable, Path(__file__).with_name(name), *arguments]
    return json.loads(subprocess.check_output(list(map(str, command))).splitlines()[-1])


class Prompts:
    """Of random words that are one token each, so that no prefix cache helps."""

    def __init__(self, model: Path, length: int) -> None:
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        words = (tokenizer.decode([token]).strip() for token in range(300, 4000))
        self._words = [f" {w}" for w in words if w.isalpha() and len(tokenizer.encode(f" {w}").ids) == 1]
        self._length, self._chance = length, random.Random(0)

    def take(self, count: int) -> list[str]:
        return ["".join(self._chance.choices(self._words, k=self._length)) for _ in range(count)]


def note_rates(row: dict[str, list[float]], clients: int, overall: float, decode: float) -> None:
    row[f"{clients} at once, tok/s"].append(overall)
    if clients == 1:
        row["decode, tok/s"].append(decode)


def drive(url: str, fields: dict, work: Work, prompts: Prompts, row: dict[str, list[float]]) -> None:
    ask_at_once(url, prompts.take(2), 8, fields)
    for clients in (*[work.clients[0]] * 3, work.clients[1]):
        answers = ask_at_once(url, prompts.take(clients), work.output_len, fields)
        if any(each.num_tokens != work.output_len for each in answers):
            print(f"Some answers from {url} ended early, which skews its rate.", file=sys.stderr)
        rates = rates_of(answers)
        note_rates(row, clients, rates.overall, rates.decode)


def measure_server(recipe, model: Path, work: Work, prompts: Prompts, scratch: Path, figures: Figures) -> None:
    env = {"XDG_STATE_HOME": str(scratch), "XDG_CACHE_HOME": str(scratch), "TRITON_CACHE_DIR": str(scratch / "triton")}
    with servers.running(recipe, model, prompts.take(1)[0], env) as server:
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


def print_table(figures: Figures) -> None:
    def number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    def cell(values: list[float]) -> str:
        spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
        return number(statistics.median(values)) + spread if values else ""

    columns = list(dict.fromkeys(column for row in figures.values() for column in row))
    rows = [[name, *(cell(row[column]) for column in columns)] for name, row in figures.items()]
    for cells in (["", *columns], ["---"] * (len(columns) + 1), *rows):
        print(f"| {' | '.join(cells)} |")


def main(options: argparse.Namespace, scratch: Path) -> None:
    is_toy = options.work == "gpu" and options.shape == "toy"
    work, device = WORK["toy" if is_toy else options.work], "cpu" if options.work == "cpu" else "cuda"
    figures: Figures = defaultdict(lambda: defaultdict(list))
    if options.work == "cpu":
        model = Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors", "merges.txt"]))
    else:
        run_script("offline.py", "write_model", model := scratch / "model", device, options.shape)
    prompts, hardware = (
        Prompts(model, work.prompt_len),
        Hardware(**run_script("hardware.py", device, *["toy"] * is_toy)),
    )
    for clients in work.clients:
        config, sizes = json.loads((model / "config.json").read_text()), (work.prompt_len, work.output_len)
        note_rates(figures["ceiling"], clients, *hardware.ceiling(config, clients, *sizes, 4 if device == "cpu" else 2))

    recipes = [servers.ours(device, watch, TOY_LIMITS if is_toy else {}) for watch in (False, True)]
    env = {"XDG_CACHE_HOME": str(scratch), "TRITON_CACHE_DIR": str(scratch / "triton")}
    with servers.running(recipes[0], model, prompts.take(1)[0], env) as server:
        figures["stallwatch, first start"]["first token, s"].append(server.first_token_s)
    for turn in range(options.runs):  # by turns, so that a drift in the machine's speed hits both alike
        for recipe in recipes[:: 1 if turn % 2 else -1]:
            measure_server(recipe, model, work, prompts, scratch, figures)
    peers = [make(options.peers) for make in (servers.vllm_on_cpu, servers.transformers_serve) if options.peers]
    for recipe in (*peers, *map(servers.any_other, options.server)):
        for _ in range(options.peer_runs):
            measure_server(recipe, model, work, prompts, scratch, figures)
    for name, _, url in (each.partition("=") for each in options.url):
        drive(url, {"model": name, "ignore_eos": True}, work, prompts, figures[name])
    failures = []
    for name in ("stallwatch", "transformers") if options.work == "gpu" else ():
        try:
            rates = run_script("offline.py", name, model, device, work.prompt_len, work.output_len, *work.clients)
        except subprocess.CalledProcessError:  # transformers can run out of memory, which mustn't cost the table
            failures.append(f"{name}, offline")
            continue
        for clients, (overall, decode) in zip(work.clients, rates, strict=True):
            note_rates(figures[f"{name}, offline"], clients, overall, decode)

    print(f"{hardware.name}: {hardware.bytes_per_s / 1e9:,.1f} GB/s, {hardware.flops / 1e9:,.0f} GFLOP/s.")
    print(f"{work.prompt_len} tokens in, {work.output_len} out, greedy. Medians, with the range.\n")
    print_table(figures)
    costs = (f"{scheduling.step_us(waiting):.0f} µs with {waiting:,}" for waiting in (0, 2560, 25600))
    print(f"\nScheduling {scheduling.RUNNING} requests: {', '.join(costs)} waiting.")
    if options.work == "gpu":
        print(f"The model has the shape {options.shape}.", *[VLLM_PUBLISHED] * (options.shape == "8b"))
    if failures:
        sys.exit(f"These failed: {'; '.join(failures)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=("cpu", "gpu"), help="cpu: SmolLM2-135M; gpu: random weights")
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter with CPU builds of vLLM and transformers")
    parser.add_argument("--server", action="append", default=[], metavar="NAME=COMMAND", help="with {model}, {port}")
    parser.add_argument("--url", action="append", default=[], metavar="MODEL=URL", help="a server that runs already")
    parser.add_argument("--runs", type=int, default=3, help="starts of our server, with and without --watch")
    parser.add_argument("--peer-runs", type=int, default=1)
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="of the gpu model; toy is for a simulated GPU")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
