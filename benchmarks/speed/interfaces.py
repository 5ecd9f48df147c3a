"""Our engine through HTTP or through `LLM`, behind one interface, with the CPU time of its processes."""

import contextlib
import json
import os
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import servers

Prompt = list[int]


@dataclass(frozen=True)
class Engine:
    generate: Callable[[Sequence[Prompt], Mapping[str, Any]], object]
    """Takes the prompts, and sampling options as the API spells them."""
    cpu_s: Callable[[], float]


@contextlib.contextmanager
def over_http(model: Path, options: Mapping[str, Any], env: dict[str, str]) -> Iterator[Engine]:
    def ask(body: Mapping[str, Any]) -> bytes:
        data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{server.url}/v1/completions", data, headers)) as reply:
            return reply.read()

    def generate(prompts: Sequence[Prompt], sampling: Mapping[str, Any]) -> object:
        return list(clients.map(ask, ({"model": str(model), "prompt": prompt, **sampling} for prompt in prompts)))

    flags = [_flag(name.replace("_", "-"), value) for name, value in options.items()]
    recipe = replace(servers.ours("stallwatch", "cpu", *flags), env=env)
    with servers.running(recipe, model, "Hello", {}) as server, ThreadPoolExecutor(16) as clients:
        yield Engine(generate, server.cpu_s)


@contextlib.contextmanager
def in_llm(model: Path, options: Mapping[str, Any], env: dict[str, str]) -> Iterator[Engine]:
    from stallwatch.engine import LLM, SamplingParams, StructuredOutputsParams

    def generate(prompts: Sequence[Prompt], sampling: Mapping[str, Any]) -> object:
        params = dict(sampling)
        if params.pop("echo", False):
            params["prompt_logprobs"] = params["logprobs"]
        if grammar := params.get("structured_outputs"):
            params["structured_outputs"] = StructuredOutputsParams(**grammar)
        return llm.generate(list(prompts), SamplingParams(**params), use_tqdm=False)

    def cpu_s() -> float:
        return time.process_time() + sum(sum(process.cpu_times()[:2]) for process in own if process.is_running())

    others = set(psutil.Process().children(recursive=True))
    with mock.patch.dict(os.environ, env):
        llm = LLM(str(model), device="cpu", **options)
    own = set(psutil.Process().children(recursive=True)) - others
    with llm:
        yield Engine(generate, cpu_s)


def _flag(name: str, value: object) -> str:
    return f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"
