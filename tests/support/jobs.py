"""Plain programs that know nothing of stallwatch, and the real `stallwatch diagnose`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap

from support.server import STALLWATCH, free_port, wait_for

# `mark()` tells the test that the program is about to do what the test is about.
_PRELUDE = """
import ctypes, os, sys, time
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # PR_SET_PTRACER, for Yama
def mark(): open(f"marked-{os.environ.get('RANK', '')}", "w").close()
"""
_GLOO = """
import torch, torch.distributed as dist
torch.set_num_threads(1)
rank, x = int(os.environ["RANK"]), torch.ones(4)
def join(): dist.init_process_group("gloo"); dist.all_reduce(x)
"""


class Jobs(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def start(self, code, env=None, prefix=(), **options):
        script = self.folder / f"job-{len(list(self.folder.glob('job-*.py')))}.py"
        script.write_text(_PRELUDE + textwrap.dedent(code))
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NO_PROXY": "127.0.0.1", **(env or {})}
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, **options}
        command = [*prefix, sys.executable, script]
        job = self.enter_context(
            subprocess.Popen(command, cwd=self.folder, env=environment, start_new_session=True, **options)
        )
        self.callback(_kill_group, job.pid)
        return job

    def start_marked(self, code, **options):
        job = self.start(code, **options)
        wait_for((self.folder / "marked-").exists)
        (self.folder / "marked-").unlink()
        return job

    def start_ranks(self, code, ranks=(0, 1), world_size=2):
        """Siblings with no launcher, as a shell script would start them."""
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world_size)}
        jobs = [self.start(_GLOO + textwrap.dedent(code), {**meeting, "RANK": str(rank)}) for rank in ranks]
        wait_for(lambda: all((self.folder / f"marked-{rank}").exists() for rank in ranks))
        return jobs

    def diagnose(self, job, *options):
        status, report, _ = run_diagnose(self.folder, "--pid", getattr(job, "pid", job), "--duration", 2, *options)
        assert status == {"stalled": 1, "crashed": 1, "unknown": 3}.get(report["verdict"], 0)
        return report


def _kill_group(pid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def run_diagnose(folder, *arguments, **options):
    """The exit status, the report, and what was said on stderr. The bundle is `folder/bundle.zip`."""
    command = [STALLWATCH, "diagnose", "--json", "--output", folder / "bundle.zip", *arguments]
    ran = subprocess.run(list(map(str, command)), capture_output=True, timeout=120, **options)
    said = ran.stderr.decode()
    assert "Traceback (most recent call last):\n" not in said, said
    return ran.returncode, json.loads(ran.stdout) if ran.stdout else None, said


def gist(report):
    """The verdict, the first cause, and the culprits' ranks."""
    first = report["findings"][0]["cause"] if report["findings"] else None
    return report["verdict"], first, [culprit["rank"] for culprit in report["culprits"]]
