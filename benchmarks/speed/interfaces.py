"""Our engine through HTTP or through `LLM`, behind one interface, with the CPU time of its processes."""

import contextlib
import itertools
import json
import os
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol
from unittest import mock

import psutil
import servers

Prompt = list[int]
Loras = Sequence[Path | None]


class Generate(Protocol):
    def __call__(self, prompts: Sequence[Prompt], sampling: Mapping[str, Any], loras: Loras = (None,)) -> object:
        """`sampling` is spelt as in the API. The prompts take the adapters in turn."""


@dataclass(frozen=True)
class Engine:
    generate: Generate
    cpu_s: Callable[[], float]


@contextlib.contextmanager
def over_http(
    model: Path, options: Mapping[str, Any], env: dict[str, str], adapters: Sequence[Path] = ()
) -> Iterator[Engine]:
    def ask(body: Mapping[str, Any]) -> bytes:
        data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{server.url}/v1/completions", data, headers)) as reply:
            return reply.read()

    def generate(prompts: Sequence[Prompt], sampling: Mapping[str, Any], loras: Loras = (None,)) -> object:
        names = itertools.cycle(folder.name if folder else str(model) for folder in loras)
        return list(clients.map(ask, ({"model": next(names), "prompt": prompt, **sampling} for prompt in prompts)))

    flags = [_flag(name.replace("_", "-"), value) for name, value in options.items()]
    flags += [f"--lora-modules={folder.name}={folder}" for folder in adapters]
    recipe = replace(servers.ours("stallwatch", "cpu", *flags), env=env)
    with servers.running(recipe, model, "Hello", {}) as server, ThreadPoolExecutor(16) as clients:
        yield Engine(generate, server.cpu_s)


@contextlib.contextmanager
def in_llm(
    model: Path, options: Mapping[str, Any], env: dict[str, str], _adapters: Sequence[Path] = ()
) -> Iterator[Engine]:
    from stallwatch.engine import LLM, LoRARequest, SamplingParams, StructuredOutputsParams

    def generate(prompts: Sequence[Prompt], sampling: Mapping[str, Any], loras: Loras = (None,)) -> object:
        params = dict(sampling)
        if params.pop("echo", False):
            params["prompt_logprobs"] = params["logprobs"]
        if grammar := params.get("structured_outputs"):
            params["structured_outputs"] = StructuredOutputsParams(**grammar)
        requests = itertools.cycle(folder and LoRARequest(folder.name, 1, folder) for folder in loras)
        by_prompt = [next(requests) for _ in prompts]
        return llm.generate(list(prompts), SamplingParams(**params), use_tqdm=False, lora_request=by_prompt)

    def cpu_s() -> float:
        return time.process_time() + servers.cpu_s_of(filter(psutil.Process.is_running, own))

    others = set(psutil.Process().children(recursive=True))
    with mock.patch.dict(os.environ, env):
        llm = LLM(str(model), device="cpu", **options)
    own = set(psutil.Process().children(recursive=True)) - others
    with llm:
        yield Engine(generate, cpu_s)


def _flag(name: str, value: object) -> str:
    return f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"


INTERFACES = {"HTTP": over_http, "LLM": in_llm}
