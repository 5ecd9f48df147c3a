"""Requests and scripts around a real server, under the real `watch`."""

import contextlib
import http.client
import http.server
import json
import sys

import pytest

from support.jobs import run_diagnose
from support.marked_jobs import first_fix, wait_report
from support.server import causes, free_port

slow = pytest.mark.slow
APPLICATION = """
    import fastapi, httpx2, uvicorn
    app, leaked = fastapi.FastAPI(), []
    client = httpx2.AsyncClient(timeout=None, limits=httpx2.Limits(max_connections=1))
    @app.middleware("http")
    async def passes_on(request, call_next):
        return await call_next(request)
    @app.post("/users/{user}/generate")
    async def generate(lose: bool = False):
        if lose:
            await asyncio.get_running_loop().create_future()  # lost
    @app.post("/relay")
    async def relay():
        leaked.append(await client.send(client.build_request("POST", os.environ["PEER"]), stream=True))  # leak
    uvicorn.run(app, port=int(os.environ["PORT"]), log_level="error", timeout_graceful_shutdown=0)
"""
SERVING = ("--stall-after", "600,serving=2", "--on-stall", "exit", "--act-after", 4)


def post(job, path, clients):
    client = clients.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", job.own_port)))
    client.request("POST", path)
    return client


def test_one_lost_request_is_named_and_the_server_stays_ready(start):
    job = start(APPLICATION.replace("# lost", "# here"), *SERVING).wait_ready()
    with contextlib.ExitStack() as clients:
        post(job, "/users/alice/generate?lose=1", clients)
        client = post(job, "/users/1/generate", clients)
        for _ in range(1000):
            assert client.getresponse().read() == b"null"
            client.request("POST", "/users/1/generate")
        report = wait_report(job, "ready", "thread-blocked", "serves the rest", "POST /users/{user}/generate")
        assert [(item["kind"], item["count"]) for item in report["open_work"]] == [("request", 1)]
        assert "alice" not in json.dumps(job.bundle_files()) and "Restart" not in json.dumps(report["findings"])
        assert job.outlast(3) == {"ready"} and (job.code("/readyz"), job.code("/livez")) == (200, 200)


@slow
def test_a_worker_whose_loop_is_blocked_is_named_while_another_serves(start):
    code = """
        import fastapi, socket, uvicorn
        app, listener = fastapi.FastAPI(), socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
        @app.post("/generate")
        async def generate(block: bool = False):
            if block:
                open("blocked", "w").close()
                pair = socket.socketpair()
                pair[0].recv(1)  # here
        os.fork()
        uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
    """
    job = start(code, *SERVING).wait_ready()
    with contextlib.ExitStack() as clients:
        post(job, "/generate?block=1", clients)
        job.wait_for((job.folder / "blocked").exists)

        def is_named():
            with contextlib.ExitStack() as client:
                assert post(job, "/generate", client).getresponse().status == 200
            return job.marked[0] in job.report().get("summary", "")

        job.wait_for(is_named)
    assert "stalled" not in job.output.lower()


@slow
def test_requests_that_all_wait_for_a_leaked_pool_are_a_stall(start):
    job = start(APPLICATION.replace("# leak", "# here"), *SERVING[:2]).wait_ready()
    with contextlib.ExitStack() as clients:
        assert post(job, "/relay", clients).getresponse().status == 200
        post(job, "/relay", clients), post(job, "/relay", clients)
        report = wait_report(job, "stalled", "connection-pool-exhausted", "they have leaked")
        assert sum(item["count"] for item in report["open_work"]) == 2
        _, attached, _ = run_diagnose(job.folder, "--pid", job.process.pid, "--duration", 2)
        assert (attached["verdict"], causes(attached)[0]) == ("stalled", "connection-pool-exhausted")


SERVER = "$PY -m http.server --bind 127.0.0.1 {port}"
STUCK_SCRIPTS = {
    "polls a wrong route": (
        f"{SERVER} &\nuntil curl -sf http://127.0.0.1:{{port}}/healthz; do sleep 1; done  # here\n",
        "is up",
    ),
    "reads the server's output": (f"PID=$({SERVER} & echo $!)  # here\necho started\n", "Redirect the stdout"),
}


@slow
@pytest.mark.parametrize("name", STUCK_SCRIPTS)
def test_a_script_that_is_stuck_beside_its_ready_server_is_stalled(start, name):
    script, advice = STUCK_SCRIPTS[name]
    job = start(script.format(port=free_port()), "--stall-after", "4,import=60", shell="bash")
    report = job.wait_verdict("stalled")
    assert job.marked[0] in report["summary"] and advice in first_fix(report)


@slow
def test_a_server_that_hangs_in_its_first_request_is_stalled(start):
    code = """
        import http.server
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                queue.Queue().get()  # here
        http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
    """
    job = start(code)
    report = job.wait_verdict("stalled")
    assert job.marked[0] in report["summary"] and "Ready in" not in job.output


@slow
def test_litellm_is_never_asked_for_the_health_of_its_models(watch, tmp_path):
    (program := tmp_path / "litellm").write_text("import runpy; runpy.run_module('http.server', run_name='__main__')")
    job = watch([sys.executable, program, "--bind", "127.0.0.1", free_port()]).wait_ready()
    assert "GET /health/liveliness " in job.output and "GET /health " not in job.output


@slow
def test_a_launcher_that_reads_the_pipe_of_a_server_left_behind_is_stalled(start):
    code = """
        script = f"{sys.executable} -m http.server --bind 127.0.0.1 0 &"
        subprocess.run(["sh", "-c", script], capture_output=True)  # here
    """
    job = start(code)
    assert job.marked[0] in job.wait_verdict("stalled")["summary"]


@slow
def test_the_fix_for_a_dropped_request_is_not_about_the_servers_own_loop(start):
    code = """
        import socket
        listener, dropped = socket.create_server(("127.0.0.1", 0)), []
        if os.fork() == 0:
            while True:
                dropped.append(listener.accept()[0])
                dropped[-1].recv(9999)
        port = listener.getsockname()[1]
        listener.close()
        urllib.request.urlopen(f"http://127.0.0.1:{port}", b"{}")  # here
    """
    job = start(code)
    report = job.wait_for(lambda: (report := job.report()).get("findings") and report)
    first, second, *_ = (fix["summary"] for fix in report["findings"][0]["fixes"])
    assert first.startswith("No thread of pid") and job.marked[0] in second
