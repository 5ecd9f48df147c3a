"""What streaming clients notice when a rank is killed or frozen under `--on-stall restart`. See docs/recovery.md.

python benchmarks/speed/pauses.py -tp 2
python benchmarks/speed/pauses.py --vllm OTHER_ENV/bin/python --rounds 1
python benchmarks/speed/pauses.py --shape 8b
"""

import argparse
import contextlib
import http.client
import itertools
import json
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil
import servers
from figures import Row, new_figures, print_table
from hardware import run_script
from load import Prompts
from offline import SHAPES, TOY_LIMITS

FAULTS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
_TOKENS_BETWEEN_FAULTS = 24  # more than makes a request a suspect
_PATIENCE_S = 400


class Client(threading.Thread):
    """Streams one completion after another. If one fails, it counts that as lost and asks again."""

    def __init__(self, server: servers.Running, prompt: str, output_len: int) -> None:
        super().__init__(daemon=True)
        self.token_times: list[float] = []
        self.num_lost = 0
        self.is_over = False
        self._address = server.url.removeprefix("http://")
        self._body = {"prompt": prompt, "max_tokens": output_len, "temperature": 0, "stream": True, **server.fields}

    def run(self) -> None:
        while not self.is_over:
            num_before = len(self.token_times)
            if not self._stream():
                self.num_lost += len(self.token_times) > num_before
                time.sleep(0.05)

    def longest_gap_s(self, since: float) -> float:
        times = list(self.token_times)
        return max(later - earlier for earlier, later in itertools.pairwise(times) if later > since)

    def _stream(self) -> bool:
        """Return whether the reply came to its end."""
        connection = http.client.HTTPConnection(self._address, timeout=_PATIENCE_S)
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
            connection.request("POST", "/v1/completions", json.dumps(self._body), {"Content-Type": "application/json"})
            for line in connection.getresponse():
                if line.startswith(b"data: {") and (choices := json.loads(line[6:]).get("choices")):
                    self.token_times.append(time.perf_counter())
                    if choices[0]["finish_reason"] == "length":
                        return True
        return False


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"The server has not recovered in {_PATIENCE_S} s.")
        time.sleep(0.05)


def await_tokens(clients: list[Client]) -> None:
    wanted = {client: len(client.token_times) + _TOKENS_BETWEEN_FAULTS for client in clients}
    wait_for(lambda: all(len(client.token_times) >= count for client, count in wanted.items()))


def pss_gb(server: servers.Running) -> float:
    """A page that several of the processes share counts once."""
    total = 0
    for process in (server.process, *server.process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e9


def measure(server: servers.Running, clients: list[Client], rounds: int, report_file: Path, row: Row) -> None:
    def report() -> dict:
        return json.loads(report_file.read_text())

    for client in clients:
        client.start()
    await_tokens(clients)
    row["memory, GB"].append(pss_gb(server))
    for name, number in list(FAULTS.items()) * rounds:
        wait_for(lambda: report()["verdict"] == "ready")
        ranks = [process for process in report()["processes"] if process["rank"] is not None]
        victim, began = psutil.Process(ranks[-1]["pid"]), time.perf_counter()
        victim.send_signal(number)
        wait_for(lambda victim=victim: not victim.is_running())
        await_tokens(clients)
        row[f"{name}, pause in s"].append(max(client.longest_gap_s(began) for client in clients))
    if rounds:
        row["memory afterwards, GB"].append(pss_gb(server))
        row["requests lost"].append(sum(client.num_lost for client in clients))
        row["restart to token, s"] = [pause["restart_s"] for pause in report()["pauses"]]
    for client in clients:
        client.is_over = True


def recipes_for(options: argparse.Namespace, reports: Path) -> dict[str, servers.Recipe]:
    """By --on-stall. The one that only reports shows what the standbys cost."""
    watching = ["--report-dir", str(reports), "--act-after", "0", "--max-restarts", "100", "--on-stall"]
    size = ["--tensor-parallel-size", str(options.tp), "--max-model-len", "64" if options.shape == "toy" else "2048"]
    if options.vllm:
        vllm = servers.vllm_on_cpu(options.vllm, "float32")
        watch = [sys.executable, "-m", "stallwatch.cli", "watch", *watching, "restart", "--"]
        return {"restart": replace(vllm, command=[*watch, *vllm.command, *size])}
    size += [f"--{name.replace('_', '-')}={value}" for name, value in TOY_LIMITS.items() if options.shape == "toy"]
    device = "cuda" if options.shape else "cpu"
    return {
        action: servers.ours(f"stallwatch, {action}", device, "--watch", *size, *watching, action)
        for action in ("report", "restart")
    }


def main(options: argparse.Namespace, scratch: Path) -> None:
    if options.shape:
        run_script("offline.py", "write_model", model := scratch / "model", "cuda", options.shape)
    else:
        model = servers.downloaded(options.model)
    prompt_len, output_len = (6, 48) if options.shape == "toy" else (options.prompt_len, 128)
    prompts, figures = Prompts(model).take(options.clients, prompt_len), new_figures()
    for action, recipe in recipes_for(options, scratch).items():
        with servers.running(recipe, model, prompts[0], {"XDG_STATE_HOME": str(scratch)}) as server:
            clients = [Client(server, prompt, output_len) for prompt in prompts]
            rounds = options.rounds if action == "restart" else 0
            measure(server, clients, rounds, scratch / "report.json", figures[recipe.name])
    print(f"Streams: {options.clients}, of {prompt_len} tokens in and {output_len} out. Medians, with the range.\n")
    print_table(figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="HUB_ID", help="on the CPU")
    parser.add_argument("--shape", choices=SHAPES, help="instead, random weights on a GPU; toy is for a simulated one")
    parser.add_argument("--vllm", metavar="PYTHON", help="measure a CPU build of vLLM under `watch` instead")
    parser.add_argument("-tp", type=int, default=1)
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--prompt-len", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5, help="of one fault of each kind")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
