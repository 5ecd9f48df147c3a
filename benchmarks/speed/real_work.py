"""Speculative decoding on real text, beside the peers with and without theirs. The servers stay up and take turns."""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import servers
from figures import Figures, new_figures, print_table
from load import ask_at_once, rates_of
from texts import Texts

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS, PLAIN, DRAFTED = "stallwatch", "stallwatch, no speculation", "stallwatch, draft model"
SPECULATES = ", speculating"
CONTEXT = 1024


@dataclass(frozen=True)
class Work:
    column: str
    prompts: Callable[[Texts], Iterator[str]]
    max_tokens: int
    clients: int = 1
    is_for_peers: bool = True


WORK = (
    Work("editing code", Texts.edits, 160),
    Work("tool calls", Texts.tool_calls, 128),
    Work("quoting", Texts.quotations, 128),
    Work("open chat", Texts.chats, 64, is_for_peers=False),
    Work("16 chats", Texts.chats, 32, clients=16, is_for_peers=False),
    Work("64 chats", Texts.chats, 24, clients=64, is_for_peers=False),
)


def main(options: argparse.Namespace, scratch: Path) -> None:
    model, figures = servers.downloaded(options.model), new_figures()
    recipes = [replace(recipe, fields={}) for recipe in recipes_for(options) if recipe.name not in options.skip]
    work = [each for each in WORK if each.column not in options.skip]
    texts = Texts(options.seed)
    prompts = {each: each.prompts(texts) for each in work}
    warm_up, env = next(texts.chats()), {"XDG_STATE_HOME": str(scratch)}
    with contextlib.ExitStack() as stack:
        running = {recipe.name: stack.enter_context(servers.running(recipe, model, warm_up, env)) for recipe in recipes}
        for server in running.values():
            ask_at_once(server.url, [warm_up], 8, server.fields)
        for _, each in itertools.product(range(options.runs), work):
            asked = list(itertools.islice(prompts[each], each.clients))
            for name in filter(lambda name, each=each: takes_part(name, each), running):
                servers.wait_until_idle(running)
                answers = ask_at_once(running[name].url, asked, each.max_tokens, running[name].fields)
                figures[name][each.column].append(rate := rates_of(answers).overall)
                print(f"{name}, {each.column}: {answers[0].num_tokens} tokens, {rate:.1f} tok/s", file=sys.stderr)
    print("Output tokens a second, prefill included. Medians, with the range.\n")
    print_table(figures)
    print("\nOur rate divided by another's on the same prompt.\n")
    print_table(ratios_of(figures))


def recipes_for(options: argparse.Namespace) -> list[servers.Recipe]:
    flags = "--watch", f"--max-model-len={CONTEXT}", "--kv-cache-memory-bytes=1G"
    draft = json.dumps({"model": str(servers.downloaded(options.draft)), "num_speculative_tokens": 5})
    recipes = [
        servers.ours(OURS, "cpu", *flags),
        servers.ours(PLAIN, "cpu", *flags, servers.NO_SPECULATION),
        servers.ours(DRAFTED, "cpu", *flags, "--speculative-config", draft),
    ]
    peers = [
        (servers.llama_cpp(peer, program, options, precision, num_slots=1, context=CONTEXT), drafting)
        for peer, (program, drafting) in servers.llama_servers(options).items()
        for precision in options.precisions
    ]
    if options.vllm:
        vllm = servers.vllm_on_cpu(options.vllm, "bfloat16", compiles=True)
        peers.append((replace(vllm, command=[*vllm.command, f"--max-model-len={CONTEXT}"]), servers.VLLM_DRAFTING))
    for plain, drafting in peers:
        recipes += [plain, replace(plain, name=plain.name + SPECULATES, command=[*plain.command, *drafting])]
    return [*recipes, *map(servers.any_other, options.server)]


def takes_part(name: str, work: Work) -> bool:
    if name == DRAFTED:
        return work.clients == 1 and not work.is_for_peers
    return name in (OURS, PLAIN) or work.is_for_peers


def ratios_of(figures: Figures) -> Figures:
    peers = [name for name in figures if not name.startswith(OURS)]
    comparisons = {
        "Over the fastest peer at its defaults": (OURS, [name for name in peers if not name.endswith(SPECULATES)]),
        "Over the fastest peer, with or without speculation": (OURS, peers),
        "Over ourselves without": (OURS, [PLAIN]),
        "With the draft model, over ourselves without": (DRAFTED, [PLAIN]),
    }
    ratios = new_figures()
    for row, (ours, others) in comparisons.items():
        for column, rates in figures.get(ours, {}).items():
            if rivals := [figures[name][column] for name in others if column in figures.get(name, {})]:
                fastest = max(rivals, key=statistics.geometric_mean)
                ratios[row][column] = [own / theirs for own, theirs in zip(rates, fastest, strict=True)]
    return ratios
