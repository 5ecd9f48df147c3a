"""Real hangs, and healthy jobs that look like them, under the real `watch`. A line marked `# here` must be shown."""

import contextlib
import http.client
import socket
import sys
import textwrap
import time
from dataclasses import replace

import pytest

from stallwatch.watchdog.diagnosis import diagnose as diagnosis
from stallwatch.watchdog.diagnosis import matching
from stallwatch.watchdog.output.bundle import read_bundle
from support.server import causes, culprit_ranks, free_port

PRELUDE = "import asyncio, fcntl, multiprocessing, os, queue, socket, subprocess, sys, threading, time\n"
GLOO = "import torch, torch.distributed as dist\ndist.init_process_group('gloo')\nrank = dist.get_rank()\n"
slow = pytest.mark.slow

# The program, its verdict, its first cause, and words that the summary must have.
HANGS = {
    "locks in opposite orders": (
        """
        a, b, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
        def save():
            with a:
                both.wait()
                with b:  # here
                    pass
        def evict():
            with b:
                both.wait()
                with a:  # here
                    pass
        threads = [threading.Thread(target=each, name=each.__name__) for each in (save, evict)]
        for each in threads: each.start()
        while any(each.is_alive() for each in threads): print(f"memory {time.time_ns()} kB"); time.sleep(0.1)
        """,
        ("stalled", "unknown"),
        "deadlock",
        "[holds a]",
    ),
    "another process's flock": (
        """
        lock = open("state.lock", "w")
        if os.fork() == 0:
            fcntl.flock(held := open("state.lock"), fcntl.LOCK_EX)
            os.mkdir("held")
            threading.Event().wait()  # here
        while not os.path.exists("held"): time.sleep(0.01)
        fcntl.flock(lock, fcntl.LOCK_EX)  # here
        """,
        "stalled",
        "file-lock-held",
        "holds the lock on",
    ),
    "a thread pool and a mute API": (
        """
        import urllib.request
        from concurrent.futures import ThreadPoolExecutor
        def embed(text):
            return urllib.request.urlopen(f"http://127.0.0.1:{os.environ['MUTE_PORT']}/v1/embeddings").read()  # here
        list(ThreadPoolExecutor(8).map(embed, range(20)))
        """,
        "stalled",
        "peer-unresponsive",
        "127.0.0.1:{mute}",
    ),
    "a killed pool worker": (
        """
        def work(n):
            if n == 3: time.sleep(0.5), os.kill(os.getpid(), 9)
        multiprocessing.get_context("fork").Pool(2).map(work, range(8), 1)  # here
        """,
        "stalled",
        "pool-worker-died",
        "worker died",
    ),
    "a thread at exit": (
        """
        jobs = queue.Queue()
        def upload():
            jobs.get()  # here
        threading.Thread(target=upload, name="uploader").start()
        """,
        "stalled",
        "blocked-at-exit",
        'thread "uploader"',
    ),
    "a queue's feeder at exit": (
        "results = multiprocessing.Queue(); results.put(bytes(1 << 20))",
        "stalled",
        "blocked-at-exit",
        "QueueFeederThread",
    ),
    "asyncio locks in opposite orders": (
        """
        a, b = asyncio.Lock(), asyncio.Lock()
        async def save():
            async with a:
                await asyncio.sleep(0.01)
                async with b:  # here
                    pass
        async def evict():
            async with b:
                await asyncio.sleep(0.01)
                async with a:  # here
                    pass
        async def main(): await asyncio.gather(save(), evict())
        asyncio.run(main())
        """,
        "stalled",
        "deadlock",
        "task",
    ),
    "a child whose pipe nobody reads": (
        """
        child = subprocess.Popen(["head", "-c", "1000000", "/dev/zero"], stdout=subprocess.PIPE)
        child.wait()  # here
        """,
        "stalled",
        "stdout-pipe-full",
        "the system call write on pipe:",
    ),
    "a program that is not Python": (
        "os.mkfifo('weights.gguf'); os.execvp('cat', ['cat', 'weights.gguf'])",
        "stalled",
        "thread-blocked",
        "the system call open on {folder}/weights.gguf",
    ),
    "a C call that sleeps with the GIL": (
        """
        import ctypes
        def engine():
            time.sleep(0.1)
            ctypes.PyDLL(None).pause()  # here
        threading.Thread(target=engine).start()
        while True: print("running"); time.sleep(0.2)
        """,
        "stalled",
        "thread-blocked",
        "holds the GIL",
    ),
    "an async context manager that waits on a thread": (
        """
        import contextlib
        @contextlib.asynccontextmanager
        async def lifespan():
            await asyncio.to_thread(threading.Event().wait)  # here
            yield
        async def main():
            async with lifespan(): pass
        asyncio.run(main())
        """,
        "stalled",
        "thread-blocked",
        "in lifespan",
    ),
    "a leaked connection pool beside a server thread": (
        """
        import http.server, urllib3
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        pool = urllib3.HTTPConnectionPool(*server.server_address, maxsize=1, block=True)
        kept = [pool.request("GET", "/", preload_content=False) for _ in range(2)]  # here
        """,
        "stalled",
        "deadlock",
        "never released",
    ),
}
SERVERS = {
    "an engine thread that deadlocks": (
        """
        kv_lock, requests = threading.Lock(), queue.Queue()
        def preempt():
            with kv_lock:  # here
                pass
        def engine():
            done = requests.get()
            with kv_lock:
                preempt()
            done.set()
        threading.Thread(target=engine, name="engine", daemon=True).start()
        @app.get("/work")
        def complete():
            requests.put(done := threading.Event())
            done.wait()  # here
        """,
        "stalled",
        "deadlock",
        "1 request has been open for",
    ),
    "a handler that calls its own server": (
        """
        import urllib.request
        @app.get("/work")
        async def complete():
            urllib.request.urlopen(f"http://127.0.0.1:{os.environ['PORT']}/health")  # here
        """,
        "stalled",
        "deadlock",
        "serves 127.0.0.1:",
    ),
    "a regular expression that holds the GIL": (
        """
        import re
        @app.get("/work")
        def complete():
            re.match("(a+)+$", "a" * 64 + "b")  # here
        """,
        "stalled",
        "event-loop-blocked",
        "holds the GIL",
    ),
    "a request that computes": (
        """
        import hashlib
        @app.get("/work")
        def complete():
            hashlib.pbkdf2_hmac("sha256", b"a", b"b", 2**31 - 1)  # here
        """,
        "unknown",
        "engine-step-stall",
        "--act-on-unknown",
    ),
}
RANKS = {
    "uneven data under DDP": (
        """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for _ in range(3 if rank == 1 else 5):
            model(torch.ones(2)).sum().backward()  # here
        dist.barrier()  # here
        """,
        "stalled",
        "collective-mismatch",
        "different collectives",
    ),
    "state gathered on one rank only": (
        """
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        weight = distribute_tensor(torch.ones(6), init_device_mesh("cpu", (3,)), [Shard(0)])
        control = dist.new_group()
        if rank == 1: weight.full_tensor()  # here
        dist.barrier(control)  # here
        """,
        "stalled",
        "collective-mismatch",
        "different collectives",
    ),
    "one rank loops": (
        """
        def first(): return sum(range(99))
        def second(): return sorted(range(99))
        def third(): return max(range(99))
        def fourth(): return first() + third()
        while rank == 1: first(), second(), third(), fourth()
        dist.barrier()  # here
        """,
        "unknown",
        "rank-stuck-elsewhere",
        "is busy",
    ),
}
HEALTHY = {
    "an idle pool beside a computing parent": """
        pool = multiprocessing.get_context("fork").Pool(2)
        while True: pass  # here
    """,
    "a log filter on a pipe": """
        if sys.argv[1:]:
            for line in sys.stdin: print(line)
        os.dup2(subprocess.Popen([sys.executable, __file__, "filter"], stdin=subprocess.PIPE).stdin.fileno(), 1)
        while True: pass  # here
    """,
    "a consumer on a broker's connection": """
        broker = socket.create_connection(("127.0.0.1", int(os.environ["MUTE_PORT"])))
        broker.recv(1)  # here
    """,
    "a slow consumer of a full queue": """
        records = queue.Queue(1)
        threading.Thread(target=lambda: [records.put(n) for n in range(10**6)]).start()
        for record in iter(records.get, None):
            time.sleep(0.3)  # here
    """,
    "tasks behind a rate limiter": """
        async def label(limit):
            async with limit:
                await asyncio.sleep(0.3)  # here
        async def main(limit): await asyncio.gather(*(label(limit) for _ in range(500)))
        asyncio.run(main(asyncio.Semaphore()))
    """,
    "a subshell that sleeps": "subprocess.run(['bash', '-c', '(sleep 300; echo); echo'])  # here",
    "an idle server that is not HTTP": """
        async def main():
            await asyncio.start_server(lambda reader, writer: writer.write(b"hello\\n"), "127.0.0.1", 0)
            await asyncio.Event().wait()  # here
        asyncio.run(main())
    """,
    "a lock whose holder works": """
        from filelock import FileLock
        def fill_cache():
            with FileLock("cache.lock"):
                for _ in range(10**6):
                    time.sleep(0.3)  # here
        for _ in range(2): multiprocessing.get_context("fork").Process(target=fill_cache).start()
    """,
    "a pause that ends by itself": "time.sleep(500)  # here",
}


def cases(table, in_ci):
    return [pytest.param(name, marks=() if name in in_ci else slow) for name in table]


@pytest.fixture
def start(watch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mute:

        def start(code, *options, launcher=(), **env):
            (script := tmp_path / "app.py").write_text(PRELUDE + code)
            env |= {"MUTE_PORT": str(mute.getsockname()[1]), "NO_PROXY": "127.0.0.1"}
            job = watch([sys.executable, *launcher, script], *(options or ("--stall-after", "2,import=60")), env=env)
            job.marked = [
                f"app.py:{n})" for n, line in enumerate(script.read_text().split("\n"), 1) if "# here" in line
            ]
            job.names = {"mute": mute.getsockname()[1], "folder": job.folder}
            return job

        yield start


def check(job, verdict, cause, words, monkeypatch):
    def is_right():
        report = job.report()
        shows_all = all(each in report.get("summary", "") for each in (*job.marked, words.format(**job.names)))
        return shows_all and report["verdict"] in verdict and causes(report)[:1] == [cause] and report

    report = job.wait_for(is_right)
    assert report["summary"].endswith(report["findings"][0]["evidence"][-1])
    pages = job.bundle_files()
    assert all(line in pages[name] for line in job.marked for name in ("report.md", "report.html"))

    evidence = read_bundle(job.report_dir / report["bundle"])
    named = diagnosis.diagnose(evidence)
    monkeypatch.setattr(matching, "CATALOGUE", {})
    bare = diagnosis.diagnose(evidence)
    assert replace(bare, summary="") == replace(named, summary="", findings=[], next_step=bare.next_step)
    return report


@pytest.mark.parametrize("name", cases(HANGS, list(HANGS)[:4] + list(HANGS)[5:7] + list(HANGS)[8:9]))
def test_a_hang_is_followed_to_its_line_with_or_without_the_catalogue(start, name, monkeypatch):
    code, *expected = HANGS[name]
    check(start(textwrap.dedent(code)), *expected, monkeypatch)


@contextlib.contextmanager
def server_with_a_request(start, code, *options):
    port = free_port()
    app = "import fastapi, uvicorn\napp = fastapi.FastAPI()\n@app.get('/health')\nasync def health(): return 'ok'\n"
    run = "uvicorn.run(app, port=int(os.environ['PORT']), log_level='error')\n"
    job = start(app + textwrap.dedent(code) + run, "--stall-after", "600,serving=2", *options, PORT=str(port))
    job.wait_ready()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as client:
        client.request("GET", "/work")
        yield job


@pytest.mark.parametrize("name", cases(SERVERS, list(SERVERS)[:2]))
def test_a_server_without_metrics_owes_its_open_requests(start, name, monkeypatch):
    code, *expected = SERVERS[name]
    with server_with_a_request(start, code) as job:
        report = check(job, *expected, monkeypatch)
        assert job.code("/readyz") == (200 if report["verdict"] == "unknown" else 503)
    if "engine thread" in name:
        job.wait_output(f'STALLED in serving: thread "engine" (pid {report["culprits"][0]["pid"]})')


@slow
@pytest.mark.parametrize("name", RANKS)
def test_the_odd_rank_is_the_culprit(start, name, monkeypatch):
    code, *expected = RANKS[name]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=3", f"--master-port={free_port()}"]
    job = start(GLOO + textwrap.dedent(code), "--stall-after", "4,import=90,rendezvous=90", launcher=torchrun)
    assert culprit_ranks(check(job, *expected, monkeypatch)) == [1]
    assert "| Rank | Group | Operation | Sequence number | Call site |" in job.bundle_files()["report.md"]


@slow
def test_a_ray_task_that_can_never_be_scheduled(start, monkeypatch):
    code = """
        import ray
        ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=os.environ["RAY_DIR"])
        ray.get(ray.remote(num_gpus=4)(lambda: 1).remote())  # here
    """
    job = start(
        textwrap.dedent(code),
        "--stall-after",
        8,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="disabled",
        RAY_DIR=f"/tmp/ray-{free_port()}",
    )
    check(job, "stalled", "ray-task-unschedulable", "'GPU': 4", monkeypatch)


@pytest.mark.parametrize("name", cases(HEALTHY, list(HEALTHY)[:5]))
def test_a_quiet_job_is_unknown_and_is_left_alone(start, name):
    job = start(textwrap.dedent(HEALTHY[name]), "--stall-after", "1,import=60", "--act-after", 1, "--on-stall", "exit")
    report = job.wait_for(lambda: (own := job.report()).get("bundle") and job.marked[0] in own["summary"] and own)
    assert report["verdict"] == "unknown" and {each["confidence"] for each in report["findings"]} <= {"possible"}
    assert "stalled" not in job.outlast(1) and job.code("/livez") == 200


def test_act_on_unknown_ends_a_job_that_spins(start):
    job = start("while True: pass", "--stall-after", 1, "--act-on-unknown", 2, "--on-stall", "exit")
    assert (job.wait_exit(), job.report()["verdict"]) == (124, "unknown")


def test_an_upload_is_progress_and_no_download(start):
    with socket.create_server(("127.0.0.1", 0)) as store:
        upload = f"http.client.HTTPConnection(*{store.getsockname()}).request('PUT', '/checkpoint', bytes(1 << 28))"
        job = start(f"import http.client\n{upload}", "--stall-after", "2,import=60", RANK="0")
        with store.accept()[0] as connection:
            verdicts, until = set(), job.wait_until(bool)["elapsed_s"] + 5
            while (status := job.status())["elapsed_s"] < until:
                verdicts.add((status["verdict"], status["stage"] == "download"))
                connection.recv(40_000), time.sleep(0.05)
            assert verdicts == {("progressing", False)}
            report = job.wait_for(lambda: causes(own := job.report()) and own)
    assert (report["stage"], causes(report)) == (None, ["peer-unresponsive"])
