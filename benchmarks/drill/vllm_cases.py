"""Runs a real vLLM on the CPU under `stallwatch watch` with default settings: healthy, and with faults.

PYTHON is the interpreter of a throwaway environment with a CPU build of vLLM. SmolLM2-135M-Instruct and gpt2 must be
in the hub cache. All traffic stays on loopback.
"""

import argparse
import contextlib
import fcntl
import json
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

import psutil
from huggingface_hub import try_to_load_from_cache

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import server
from support.hub import REPO, WEIGHTS, Hub
from support.watched import Watched

server.PATIENCE_S = 900
SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
# By default vLLM sends usage statistics, and looks up an outside address.
QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "TMPDIR": "/tmp",  # its sockets' paths must be short
}


def folder_of(model):
    return Path(try_to_load_from_cache(model, "config.json")).parent


class Drill(contextlib.ExitStack):
    def __init__(self, python, folder):
        super().__init__()
        self.python, self.folder, self.port = python, folder, server.free_port()

    def start(self, model, *flags, ranks=1, env=None):
        command = [self.python, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--host", "127.0.0.1"]
        command += ["--port", self.port, "--dtype", "float32", "--max-model-len", 1024, "-tp", ranks, *flags]
        own = {"VLLM_CPU_OMP_THREADS_BIND": "0|1" if ranks == 2 else "0-1", "VLLM_CACHE_ROOT": str(self.folder / "c")}
        own["TORCHINDUCTOR_CACHE_DIR"] = str(self.folder / "inductor")
        self.job = Watched(self.folder / "job", command, env={**QUIET, **own, **(env or {})})
        self.callback(self.job.kill)
        return self.job

    def hub(self):
        return self.enter_context(contextlib.closing(Hub(folder_of(SMOLLM), self.folder)))

    def ask(self, max_tokens):
        body = json.dumps({"prompt": "Once", "max_tokens": max_tokens, "ignore_eos": True}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/v1/completions", body, {"Content-Type": "application/json"}
        )
        with contextlib.suppress(OSError):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    def ask_in_background(self, max_tokens):
        threading.Thread(target=self.ask, args=(max_tokens,), daemon=True).start()

    def worker(self, title):
        def find():
            with contextlib.suppress(psutil.Error):
                return [each for each in self.job.descendants() if each.cmdline()[:1] == [title]]

        return self.job.wait_for(lambda: find() or time.sleep(0.2))[-1]

    def verdict(self, since=None):
        """The first alarm, with the seconds since the fault, or else since the last progress."""
        report = self.job.wait_for(lambda: (r := self.job.report()).get("bundle") and r)
        seconds = time.monotonic() - since if since else self.job.status()["seconds_since_progress"]
        gist = (report["verdict"], report["stage"], *server.causes(report)[:1], *server.culprit_ranks(report))
        return gist, f"after {seconds:.1f} s"

    def calm(self):
        """Ready, a long answer, and then idle for twice the patience."""
        self.job.wait_ready()
        ready_s = self.job.status()["elapsed_s"]
        self.ask(200)
        self.job.outlast(40)
        stages = dict.fromkeys(span["stage"] for span in self.job.report()["timeline"])
        return ("alarms", len(self.job.bundles())), f"ready in {ready_s:.0f} s, through {', '.join(stages)}"


def healthy_eager(drill):
    drill.start(folder_of(GPT2), "--enforce-eager", ranks=2)
    return drill.calm()


def healthy_compiled(drill):
    drill.start(folder_of(SMOLLM))
    return drill.calm()


def slow_download(drill):
    hub = drill.hub()
    hub.weights_flowing.clear()
    hub.trickle_bytes = 2000
    job = drill.start(REPO, "--enforce-eager", env=hub.env)
    job.wait_for(lambda: list(hub.cache.glob(f"*/blobs/{hub.etag(WEIGHTS)}*.incomplete")))
    job.outlast(70)
    rate = max(each["rate"] or 0 for each in job.status()["processes"])
    return ("alarms", len(job.bundles()), job.status()["stage"]), f"shown at {rate / 1000:.0f} kB/s, of 20 sent"


def hub_lock_held(drill):
    hub = drill.hub()
    lock = hub.cache_path(".locks", "{repo}", f"{hub.etag(WEIGHTS)}.lock")
    lock.parent.mkdir(parents=True)
    fcntl.flock(drill.enter_context(lock.open("w")), fcntl.LOCK_EX)
    drill.start(REPO, "--enforce-eager", env=hub.env)
    return drill.verdict()


def hub_silent(drill):
    hub = drill.hub()
    hub.answering.clear()
    drill.start(REPO, "--enforce-eager", env=hub.env)
    return drill.verdict()


def rank_stopped_at_startup(drill):
    job = drill.start(folder_of(GPT2), "--enforce-eager", ranks=2)
    job.wait_output("world_size=2 rank=1")
    line = next(line for line in job.output.splitlines() if "world_size=2 rank=1" in line)
    psutil.Process(int(line.partition("pid=")[2].partition(")")[0])).suspend()
    return drill.verdict(time.monotonic())


def _harm_rank_1(drill, harm):
    drill.start(folder_of(GPT2), "--enforce-eager", ranks=2).wait_ready()
    drill.ask(1)
    drill.ask_in_background(900)
    drill.job.outlast(3)
    harm(drill.worker("VLLM::Worker_TP1"))
    return drill.verdict(time.monotonic())


def rank_stopped_while_serving(drill):
    return _harm_rank_1(drill, psutil.Process.suspend)


def rank_killed_while_serving(drill):
    gist, remark = _harm_rank_1(drill, psutil.Process.kill)
    return gist, f"{remark}; exit status {drill.job.wait_exit()}"


def first_step_hangs(drill):
    """No process is stopped, and vLLM's gauges never count the request."""
    hook = drill.folder / "hook"
    hook.mkdir()
    (hook / "sitecustomize.py").write_text(
        "import signal, time\nsignal.signal(signal.SIGUSR2, lambda *_: time.sleep(3600))\n"
    )
    drill.start(folder_of(GPT2), "--enforce-eager", ranks=2, env={"PYTHONPATH": str(hook)}).wait_ready()
    drill.worker("VLLM::Worker_TP1").send_signal(12)
    drill.job.outlast(2)
    drill.ask_in_background(10)
    return drill.verdict(time.monotonic())


RIGHT_ANSWERS = {
    healthy_eager: ("alarms", 0),
    healthy_compiled: ("alarms", 0),
    slow_download: ("alarms", 0, "download"),
    hub_lock_held: ("stalled", "download", "hub-lock-held", 0),
    hub_silent: ("stalled", "download", "download-stalled", None),
    rank_stopped_at_startup: ("stalled", ("rendezvous", "comm_init"), "process-stopped", 1),
    rank_stopped_while_serving: ("stalled", "serving", "process-stopped", 1),
    rank_killed_while_serving: ("crashed", "serving", "worker-crashed", 1),
    first_step_hangs: ("stalled", "serving", "rank-stuck-elsewhere", 1),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("cases", nargs="*", help=f"by default all of: {' '.join(c.__name__ for c in RIGHT_ANSWERS)}")
    arguments, num_wrong = parser.parse_args(), 0
    for case, right in RIGHT_ANSWERS.items():
        if arguments.cases and case.__name__ not in arguments.cases:
            continue
        with tempfile.TemporaryDirectory() as folder, Drill(arguments.python, Path(folder)) as drill:
            gist, remark = case(drill)
            allowed = [each if isinstance(each, tuple) else (each,) for each in right]
            is_right = len(gist) == len(right) and all(map(tuple.__contains__, allowed, gist))
            num_wrong += not is_right
            print(
                f"{'right' if is_right else 'WRONG'}  {case.__name__}: {' '.join(map(str, gist))}, {remark}", flush=True
            )
            if not is_right:
                print(drill.job.output, file=sys.stderr)
    sys.exit(bool(num_wrong))
