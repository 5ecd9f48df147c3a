"""Time and peak memory of `diagnose`: on large logs of several kinds, and on a live job of 8 gloo ranks."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HEADER = "(Worker_TP0 pid=50) INFO 01-02 03:04:05 [loggers.py:9]"
WORDS = ["".join(random.choices("ghijklmnopqrstuvwxyz", k=6)) for _ in range(5000)]
LINES = {
    "access log": lambda n: f'INFO:     192.0.2.9:{n % 60000} - "POST /v1/completions HTTP/1.1" 200 OK',
    "statistics": lambda n: (
        f"{HEADER} Avg prompt throughput: {n % 900}.0 tokens/s, Avg generation throughput: 9.0 tokens/s, "
        "Running: 1 reqs, Waiting: 0 reqs, GPU KV cache usage: 1.0%"
    ),
    "NCCL debug": lambda n: f"gpu1:7:7 [0] NCCL INFO AllReduce: opCount {n:x} sendbuff 0x7f{n:x} count 4096 datatype 9",
    "coloured, no repeats": lambda n: f"\x1b[36m{HEADER}\x1b[0m {' '.join(random.choices(WORDS, k=9))}",
}
RANK = """
import ctypes, os, sys, time, torch, torch.distributed as dist
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # PR_SET_PTRACER, for Yama
dist.init_process_group("gloo"); dist.barrier(); print(flush=True)
time.sleep(600) if dist.get_rank() == 5 else dist.all_reduce(torch.ones(1))
"""


def diagnose(folder: str, *target: str) -> str:
    command = [sys.executable, "-m", "stallwatch.cli", "diagnose", "--json", "-o", f"{folder}/bundle.zip", *target]
    began = time.monotonic()
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    report = json.load(child.stdout)
    _, _, usage = os.wait4(child.pid, 0)
    found = f"{report['findings'][0]['cause']}, ranks {[each['rank'] for each in report['culprits']]}"
    return f"{time.monotonic() - began:4.1f} s, {usage.ru_maxrss / 1024:3.0f} MB: {found}"


def logs(folder: str) -> None:
    path = Path(folder, "job.log")
    for kind, line in LINES.items():
        for megabytes in (50, 200):
            with path.open("w") as log:
                for first in range(0, 1 << 40, 10_000):
                    log.write("".join(f"{line(n)}\n" for n in range(first, first + 10_000)))
                    if log.tell() > megabytes * 1e6:
                        break
                log.write("[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n")
            print(f"{kind:>20}, {megabytes:3} MB: {diagnose(folder, '--log', str(path))}", flush=True)


def eight_ranks(folder: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "8", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK], env={**os.environ, **meeting, "RANK": str(n)}, stdout=-1)
        for n in range(8)
    ]
    try:
        for rank in ranks:
            rank.stdout.readline()
        print(f"{'8 ranks, one asleep':>28}: {diagnose(folder, '--pid', str(ranks[0].pid))}")
    finally:
        for rank in ranks:
            rank.send_signal(signal.SIGSTOP)  # all first, or the last would complain about its peers
        for rank in ranks:
            rank.kill()
            rank.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        eight_ranks(scratch)
        logs(scratch)
