"""How each server is started, and what it costs to start and to keep."""

import argparse
import contextlib
import ctypes.util
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from load import ask_at_once

CPU_CACHE_GIB = 1
NO_SPECULATION = "--no-enable-speculative-decoding"
VLLM_DRAFTING = [
    "--speculative-config",
    json.dumps({"method": "ngram", "num_speculative_tokens": 16, "prompt_lookup_min": 2, "prompt_lookup_max": 4}),
]
# By default the peers send usage statistics, look for updates, and look up an outside address.
_QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True)
class Recipe:
    name: str
    command: list[str]
    """`{model}` and `{port}` are filled in."""
    env: dict[str, str] = field(default_factory=dict)
    fields: dict = field(default_factory=lambda: {"ignore_eos": True})
    convert: Callable[[Path], Path] = Path
    """To what `{model}` stands for."""


def downloaded(hub_id: str) -> Path:
    return Path(snapshot_download(hub_id, allow_patterns=["*.json", "*.safetensors", "merges.txt"]))


def ours(name: str, device: str, *flags: str) -> Recipe:
    command = [sys.executable, "-m", "stallwatch.cli", "serve", "{model}", "--port", "{port}", "--device", device]
    return Recipe(name, [*command, *flags])


def vllm_on_cpu(python: str, dtype: str, compiles: bool = False, avx2: bool = False) -> Recipe:
    """With the allocator, OpenMP library and thread binding that its manual asks for."""
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", "{model}", "--host", "127.0.0.1"]
    command += ["--port", "{port}", "--dtype", dtype, "--gpu-memory-utilization", "0.1"]
    command += [] if compiles else ["--enforce-eager"]
    libraries = [ctypes.util.find_library("tcmalloc_minimal"), *Path(python).parents[1].glob("lib/libiomp5.so")]
    if None in libraries or len(libraries) < 2:
        print("vLLM runs without tcmalloc or Intel's OpenMP, and may be slower for it.", file=sys.stderr)
    env = {
        "VLLM_CPU_KVCACHE_SPACE": str(CPU_CACHE_GIB),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "LD_PRELOAD": ":".join(map(str, filter(None, libraries))),
    }
    if avx2:
        env |= {"PYTHONPATH": str(Path(__file__).with_name("without_avx512")), "CC": "gcc"}
    return Recipe(f"vLLM {dtype}{' compiled' if compiles else ''}", command, env)


def llama_servers(options: argparse.Namespace) -> dict[str, tuple[list[str], list[str]]]:
    """Return each one's program, and the flags for the fastest speculation that we have found for it."""
    found = {}
    if options.llama_cpp:
        drafting = "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 16"
        found["llama.cpp"] = [str(options.llama_cpp / "build/bin/llama-server"), "--offline"], drafting.split()
    if options.ik_llama_server:
        if not options.llama_cpp:
            sys.exit("Give --llama-cpp too, whose converter makes the GGUF files.")
        drafting = "--spec-type suffix:n_min=1,n_max=16,suffix_min_match_len=1"
        found["ik_llama.cpp"] = [str(options.ik_llama_server)], drafting.split()
    return found


def llama_cpp(
    name: str, program: list[str], options: argparse.Namespace, precision: str, num_slots: int, context: int
) -> Recipe:
    """Converted models are kept in llama.cpp's build folder. Its converter needs transformers and sentencepiece."""
    source, python = options.llama_cpp, options.vllm or sys.executable
    programs, threads = source / "build/bin", str(len(os.sched_getaffinity(0)))

    def convert(model: Path, precision: str = precision) -> Path:
        target = source / f"build/{model.name}-{precision}.gguf"
        if not target.exists():
            partial = target.with_suffix(".partial")
            if precision != "bf16":
                command = [programs / "llama-quantize", convert(model, "bf16"), partial, precision.upper()]
            else:
                command = [python, source / "convert_hf_to_gguf.py", model, "--outtype", precision]
                command += ["--outfile", partial]
            done = subprocess.run(command, env=os.environ | _QUIET, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"The model could not be converted to {precision}:\n{done.stderr[-3000:]}")
            partial.rename(target)
        return target

    command = [*program, "-m", "{model}", "--host", "127.0.0.1", "--port", "{port}"]
    command += ["-t", threads, "-np", str(num_slots), "-c", str(num_slots * context)]
    return Recipe(f"{name} {precision}", command, convert=convert)


def any_other(spelling: str) -> Recipe:
    name, _, command = spelling.partition("=")
    return Recipe(name, shlex.split(command))


def cpu_s_of(processes: Iterable[psutil.Process]) -> float:
    """psutil's own figures come in steps of 10 ms."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)  # as clock_getcpuclockid does


@dataclass(frozen=True)
class Running:
    url: str
    fields: dict
    first_token_s: float
    process: psutil.Process

    def resident_bytes(self) -> int:
        return sum(each.memory_info().rss for each in (self.process, *self.process.children(recursive=True)))

    def cpu_s(self) -> float:
        return cpu_s_of([self.process, *self.process.children(recursive=True)])

    def own_cpu_s(self) -> float:
        """Of the top process alone, which under --watch is the watchdog."""
        return cpu_s_of([self.process])

    def timeline(self, state: Path) -> list[dict]:
        return json.loads(next(state.glob(f"stallwatch/*-{self.process.pid}/report.json")).read_text())["timeline"]


@contextlib.contextmanager
def running(recipe: Recipe, model: Path, prompt: str, env: dict[str, str]) -> Iterator[Running]:
    model = recipe.convert(model)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [word.replace("{model}", str(model)).replace("{port}", str(port)) for word in recipe.command]
    url, fields, began = f"http://127.0.0.1:{port}", {"model": str(model), **recipe.fields}, time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        environment = {**os.environ, **_QUIET, **recipe.env, **env}
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            while True:
                with contextlib.suppress(ConnectionError):
                    first_token_s = ask_at_once(url, [prompt], 1, fields)[0].first_token_at - began
                    break
                if process.poll() is not None or time.perf_counter() - began > 900:
                    log.seek(0)
                    sys.exit(f"{recipe.name} didn't come up:\n{log.read()[-3000:]}")
                time.sleep(0.05)
            yield Running(url, fields, first_token_s, process)
        finally:
            with contextlib.suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                process.terminate()
                for each in psutil.wait_procs(tree, timeout=10)[1]:
                    each.kill()


def wait_until_idle(running: dict[str, Running]) -> None:
    """vLLM's worker spins for a while after its last step, which would slow whichever server comes next."""
    for _ in range(100):
        before = {name: server.cpu_s() for name, server in running.items()}
        time.sleep(0.2)
        if not (busy := [name for name, server in running.items() if server.cpu_s() - before[name] > 0.025]):
            return
    sys.exit(
        f"{' and '.join(busy)} keeps using the CPU without requests. Measure it alone, and leave it out by --skip."
    )
