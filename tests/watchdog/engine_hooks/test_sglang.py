"""The hooks and the health checks, on a mock of SGLang."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.marks import slow
from support.server import causes
from support.watched import run_watch

MOCK = Path(__file__).parents[2] / "support/mock_sglang"
QUICKLY = ("--stall-after", "600,serving=2")


@pytest.fixture
def sglang(watch_mock):
    return functools.partial(watch_mock, "sglang.launch_server")


def wait_serving(job):
    job.wait_ready().send("/generate").getresponse().read()
    job.wait_until(lambda status: any(process["unit"] == "steps" for process in status["processes"]))
    return job


@pytest.mark.slow
def test_a_hung_step_and_its_queue_are_described_though_no_thread_of_ours_reads_them(sglang):
    job = sglang(*QUICKLY, files=["cache-is-full", "hang-step"]).wait_ready()
    job.send("/generate"), job.send("/generate")
    [replica] = job.wait_verdict("stalled")["stalled_replicas"]
    assert (replica["num_requests"], replica["batch"]) == (2, []) and replica["oldest_request_s"] >= 2
    (job.folder / "cache-is-full").unlink()
    [replica] = job.wait_for(lambda: (own := job.report().get("stalled_replicas")) and own[0]["batch"] and own)
    [request] = replica["batch"]
    assert (replica["num_requests"], request["num_prompt_tokens"], request["features"]) == (2, 17, ["logprobs"])
    assert job.prompt not in json.dumps(job.bundle_files())
    assert not (job.folder / "touched-by-another-thread").exists()


@pytest.mark.parametrize(
    "options", [(), slow(("--no-prepare",)), slow(("--ready-url", "127.0.0.1:{port}/health"))], ids=str
)
def test_a_sleeping_server_with_a_client_connected_is_ready_and_never_made_to_generate(sglang, options):
    job = sglang(*QUICKLY, *options)
    job.wait_file("listening")
    job.send("/release_memory_occupation").getresponse().read()  # as a trainer does, at once
    job.connect_client()
    assert job.wait_ready().outlast(4) == {"ready"}
    assert "generating" not in job.output
    job.send("/resume_memory_occupation").getresponse().read()
    assert job.send("/generate").getresponse().status == 200


@pytest.mark.slow
def test_the_canary_waits_while_the_server_sleeps(sglang):
    job = sglang("--canary", "--stall-after", "600,serving=16").wait_ready()
    job.wait_output("generating for /v1/completions")
    job.send("/release_memory_occupation").getresponse().read()
    num_canaries = job.output.count("generating")
    assert job.outlast(12) == {"ready"} and job.output.count("generating") == num_canaries
    job.send("/resume_memory_occupation").getresponse().read()
    job.wait_for(lambda: job.output.count("generating") > num_canaries)


@pytest.mark.parametrize("files", [["paused"], slow(["old-release"]), slow([])], ids=str)
def test_it_is_ready_once_its_warm_up_is_over(sglang, files):
    job = sglang("--stall-after", 600, files=["hang-warmup", *files])
    job.wait_file("listening")
    assert job.outlast(4) == {"progressing"}
    (job.folder / "hang-warmup").unlink()
    assert "generating" not in job.wait_ready().output


@pytest.mark.parametrize("place", ["between-turns", slow("admission"), slow("detokenizer")])
def test_a_hang_outside_a_step_is_a_stall(sglang, place):
    job = wait_serving(sglang(*QUICKLY))
    job.touch("for-ever")
    job.touch(f"hang-{place}")
    job.send("/generate")
    report = job.wait_verdict("stalled")
    assert (report["stage"], job.code("/readyz")) == ("serving", 503)
    assert [culprit["rank"] for culprit in report["culprits"]] == [None if place == "detokenizer" else 0]


@pytest.mark.slow
def test_a_control_call_that_moves_nothing_is_a_stall(sglang):
    job = wait_serving(sglang(*QUICKLY, files=["for-ever", "hang-control-call"]))
    job.send("/resume_memory_occupation")
    assert causes(job.wait_verdict("stalled"))[0] == "control-call-stuck"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("halt", "resume"),
    [("/pause_generation", "/continue_generation"), ("/release_memory_occupation", "/resume_memory_occupation")],
)
def test_a_request_that_waits_on_a_halted_engine_names_the_call_that_it_needs(sglang, halt, resume):
    job = wait_serving(sglang(*QUICKLY, "--act-after", 3, "--on-stall", "exit"))
    # The sample that finds the rank also holds the end of the start, which would count as activity.
    job.wait_until(lambda status: any(process["rank"] == 0 for process in status["processes"]))
    job.send(halt).getresponse().read()
    waiting = job.send("/generate")
    report = job.wait_verdict("stalled")
    assert (causes(report)[0], resume in report["summary"]) == ("engine-not-resumed", True)
    job.wait_until(lambda status: status["verdict"] == "stalled")  # it follows the report
    assert job.outlast(4) == {"stalled"} and job.code("/livez") == 200
    job.send(resume)
    assert waiting.getresponse().status == 200
    job.wait_ready()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause", "named"),
    [("prefill-is-dead", "kv-transfer-failed", "192.0.2.7:8998"), ("loses-requests", "request-lost", "req-1")],
)
def test_a_request_that_is_in_no_batch_and_no_queue_is_named(sglang, fault, cause, named):
    job = wait_serving(sglang(*QUICKLY))
    job.touch(fault)
    job.send("/generate")
    report = job.wait_verdict("stalled")
    assert (causes(report)[0], named in report["summary"]) == (cause, True)
    assert not (job.folder / "touched-by-another-thread").exists()


OFFLINE = """
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.scheduler import Scheduler, TokenizedGenerateReqInput
engine = Engine()
engine.requests.send(TokenizedGenerateReqInput("answered", b"0"))
print(engine.answers.recv(), hasattr(Scheduler.run_batch, "__wrapped__"))
"""


def test_the_plugin_hooks_a_process_that_lacks_our_path_and_its_engine_still_starts(tmp_path):
    command = ["sh", "-c", f'PYTHONPATH={MOCK} exec "$@"', "sh", sys.executable, "-c", OFFLINE]
    assert run_watch(tmp_path, "--", *command).stdout == b"answered True\n"
    assert run_watch(tmp_path, "--no-prepare", "--", *command).stdout == b"answered False\n"
    assert subprocess.check_output(command, cwd=tmp_path) == b"answered False\n"
