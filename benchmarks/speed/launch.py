"""From launch to the first token, and the most memory on the way. Each server starts alone, from the page cache."""

import argparse
import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
import servers
from figures import new_figures, print_table


def main(options: argparse.Namespace, scratch: Path) -> None:
    model, figures = servers.downloaded(options.model), new_figures()
    weights = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    recipes = [servers.ours("stallwatch", "cpu"), servers.ours("stallwatch --watch", "cpu", "--watch")]
    for peer, (program, _) in servers.llama_servers(options).items():
        recipes += [servers.llama_cpp(peer, program, options, each, 1, 8192) for each in options.precisions]
    env = {"XDG_STATE_HOME": str(scratch)}
    for recipe in [*recipes, *map(servers.any_other, options.server)]:
        recipe.convert(model)
        # Reading the sizes slows a start, so this one isn't timed. It also fills the caches.
        with _sampling_memory() as samples, servers.running(recipe, model, "Hello", env):
            samples.append(_memory_of_children())
        figures[recipe.name]["peak memory over the weights"].append(max(samples) / weights)
        for _ in range(options.runs):
            with servers.running(recipe, model, "Hello", env) as server:
                figures[recipe.name]["first token, s"].append(server.first_token_s)
    print_table(figures)


@contextlib.contextmanager
def _sampling_memory() -> Iterator[list[int]]:
    def sample() -> None:
        while not is_over.wait(0.05):
            samples.append(_memory_of_children())

    samples, is_over = [0], threading.Event()
    threading.Thread(target=sample, daemon=True).start()
    try:
        yield samples
    finally:
        is_over.set()


def _memory_of_children() -> int:
    """Mapped files count, and a page that processes share counts once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total
