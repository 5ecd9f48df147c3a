"""The hooks, and liveness for each replica, on a mock of vLLM in a Python that has no stallwatch."""

import contextlib
import http.client
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from support.jobs import run_diagnose
from support.server import free_port
from support.watched import run_watch

MOCK = {"PYTHONPATH": str(Path(__file__).parents[2] / "support/mock_vllm")}
PROMPT = "my-private-prompt"


@pytest.fixture
def vllm(watch):
    def start(*options, files=(), env=None):
        port = free_port()
        script = f'touch started {" ".join(files)} && exec "$@"'
        command = ["sh", "-c", script, "sh", sys._base_executable, "-m", "vllm.serve", "--port", port]
        job = watch(command, *options, env=MOCK | (env or {}))

        def send(target):
            connection = job.client.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)))
            connection.request("POST", target, PROMPT)
            return connection

        job.send = send
        return job

    return start


@contextlib.contextmanager
def traffic(job, target):
    def ask():
        while not has_ended.wait(0.1):
            job.send(target).getresponse().read()

    has_ended = threading.Event()
    (thread := threading.Thread(target=ask, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def member(job, rank, stage):
    def find(status):
        return next((each for each in status["processes"] if (each["rank"], each["stage"]) == (rank, stage)), None)

    return find(job.wait_until(find))


def culprits(report):
    return [(each["rank"], each["dp"]) for each in report["culprits"]]


def test_each_rank_reports_its_stages_and_counts_though_nothing_is_logged(vllm):
    stages = ["rendezvous", "comm_init", "weight_load", "compile", "kv_cache", "warmup"]
    job = vllm("--stall-after", "600,kv_cache=2", files=[f"hang-{each}-1" for each in stages])
    for stage in stages:
        status = member(job, 1, stage)
        if stage == "weight_load":
            job.wait_for(lambda: member(job, 1, "weight_load")["done"] == 3000)
        if stage == "kv_cache":
            report = job.wait_verdict("stalled")
            assert (report["stage"], culprits(report)) == ("kv_cache", [(1, 1)])
            assert report["culprits"][0]["pid"] == status["pid"]
            assert "engine_hooks" not in job.bundle_files()["report.md"]
            assert "stallwatch-beat" not in job.bundle_files()["report.md"]
        (job.folder / f"hang-{stage}-1").unlink()
    job.wait_ready().send("/1").getresponse().read()
    job.wait_for(lambda: member(job, 1, "serving")["done"] == 1)
    first = {each["stage"]: each for each in reversed(job.report()["timeline"]) if each["rank"] == 1}
    assert first["kv_cache"]["start_s"] <= first["compile"]["start_s"] < first["kv_cache"]["end_s"]


def test_a_hung_replica_is_a_stall_while_the_other_serves_and_its_batch_is_described(vllm):
    job = vllm("--stall-after", "600,serving=3").wait_ready()
    job.touch("hang-execute-1")
    job.send("/1?grammar")
    with traffic(job, "/0"):
        report = job.wait_verdict("stalled")
        assert (report["stage"], culprits(report), job.code("/readyz")) == ("serving", [(1, 1)], 503)
        [replica] = report["stalled_replicas"]
        request = {"id": "cmpl-0", "num_prompt_tokens": len(PROMPT), "num_output_tokens": 0, "features": ["grammar"]}
        assert (replica["dp"], replica["batch"]) == (1, [request])
        assert replica["oldest_request_s"] >= 2
        assert "replica 1 has finished no step" in report["summary"]
        assert "request cmpl-0 (17 tokens in, 0 out, grammar)" in report["summary"]
        assert PROMPT not in json.dumps(job.bundle_files())
        (job.folder / "hang-execute-1").unlink()
        job.wait_ready()


def test_a_control_call_and_a_pause_are_no_stall_but_a_request_stuck_behind_the_call_is(vllm):
    job = vllm("--stall-after", "600,serving=2", files=["paused", "updating-weights"]).wait_ready()
    job.send("/0")
    job.send("/1?control")
    job.wait_file("in-control-call")
    assert job.outlast(4) == {"ready"}
    job.send("/1")
    assert [each["dp"] for each in job.wait_verdict("stalled")["stalled_replicas"]] == [1]


@pytest.mark.slow
def test_without_hooks_the_metrics_labels_tell_the_replicas_apart(vllm, tmp_path):
    job = vllm("--no-prepare", "--stall-after", "600,serving=3").wait_ready()
    job.send("/1").getresponse().read()
    assert {each["unit"] for each in job.status()["processes"]} == {""}
    job.touch("for-ever")  # in the few seconds that `diagnose` looks, a starved poller may pass for busy
    job.touch("hang-execute-1")
    job.send("/1")
    with traffic(job, "/0"):
        for report in (job.wait_verdict("stalled"), run_diagnose(tmp_path, "--pid", job.process.pid)[1]):
            assert (report["verdict"], [each["dp"] for each in report["stalled_replicas"]]) == ("stalled", [1])
            assert culprits(report) == [(1, 1)]


@pytest.mark.slow
def test_an_api_server_that_stops_answering_is_a_stall(vllm, tmp_path):
    job = vllm("--stall-after", "600,serving=2").wait_ready()
    job.send("/block")
    for report in (job.wait_verdict("stalled"), run_diagnose(tmp_path, "--pid", job.process.pid)[1]):
        assert (report["verdict"], "time.sleep(100_000)" in report["summary"]) == ("stalled", True)


def test_a_function_that_has_moved_costs_only_its_stage_and_the_report_says_so(vllm):
    job = vllm(files=["hang-kv_cache-0"], env={"LOAD_MODEL_HAS_MOVED": "1"})
    member(job, 0, "kv_cache")
    missing = job.wait_for(lambda: "weight_load" in (own := job.report().get("missing_hooks", {})) and own)
    assert missing["weight_load"] == "vllm.v1.worker.gpu_worker:Worker.load_model"
    assert "Worker.load_model, so the stage weight_load is inferred" in job.output
    assert not {"rendezvous", "comm_init", "serving"} & missing.keys()


PLUGIN = """
import importlib.metadata
from vllm.v1.worker import gpu_worker
[plugin] = importlib.metadata.entry_points(group="vllm.general_plugins", name="stallwatch")
plugin.load()(), plugin.load()()
function = gpu_worker.init_distributed_environment
print(hasattr(function, "__wrapped__"), hasattr(getattr(function, "__wrapped__", 0), "__wrapped__"))
"""


def test_the_plugin_hooks_a_process_that_lacks_our_path_and_only_under_watch(tmp_path):
    command = ["env", f"PYTHONPATH={MOCK['PYTHONPATH']}", sys.executable, "-c", PLUGIN]
    assert run_watch(tmp_path, "--", *command).stdout == b"True False\n"
    assert run_watch(tmp_path, "--no-prepare", "--", *command).stdout == b"False False\n"
    assert subprocess.check_output(command) == b"False False\n"
