"""Real faults in a real server, and what the watchdog makes of them."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from stallwatch.probes.stacks import read_stacks
from support import faults
from support.marks import slow
from support.server import PATIENCE_S, causes, culprit_ranks, is_gone, wait_for

# Short only where a test waits it out. Start-up keeps the default, so a slow machine raises no alarm.
SOON = ("--stall-after", "serving=2")
NEVER = ("--stall-after", 600)
STOP_ITSELF = "os.kill(os.getpid(), signal.SIGSTOP)"


def test_a_frozen_rank_is_named_without_any_wait_and_the_server_recovers(serve, tiny_model):
    secrets = {"HF_TOKEN": "plain-looking-secret", "https_proxy": "http://me:hunter2@127.0.0.1:1"}
    server = serve(tiny_model, "-tp", 2, *NEVER, env={**secrets, "NCCL_P2P_LEVEL": "NVL"}).wait_ready()
    expected = server.complete().choices[0].text
    frozen = server.member(1)
    frozen.suspend()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.complete)
        report = server.wait_verdict("stalled")
        assert (report["schema"], report["stage"], causes(report)) == (1, "serving", ["process-stopped"])
        assert [(culprit["rank"], culprit["pid"]) for culprit in report["culprits"]] == [(1, frozen.pid)]
        assert f"kill -CONT {frozen.pid}" in report["findings"][0]["fixes"][0]["summary"]

        status = server.wait_until(lambda status: status["findings"])
        assert (status["verdict"], culprit_ranks(status), causes(status)) == ("stalled", [1], ["process-stopped"])
        assert "/" not in json.dumps(status)
        assert [server.code(path) for path in ("/health", "/readyz", "/livez")] == [503, 503, 200]

        files = server.bundle_files()
        assert set(files) == {"report.json", "report.md", "report.html", "evidence.json"}
        assert not any(secret in text for text in files.values() for secret in ("plain-looking-secret", "hunter2"))
        for rank in json.loads(files["evidence.json"])["processes"][1:]:
            assert rank["threads"][0]["frames"] and rank["state"]["environment"]["HF_TOKEN"] == "[redacted]"
            assert rank["nccl_settings"]["NCCL_P2P_LEVEL"] == {"value": "NVL", "source": "environment"}
            assert rank["nccl_settings"]["GLOO_SOCKET_IFNAME"]["value"] == "lo"
        server.wait_output("STALLED in serving: rank 1")

        frozen.resume()
        assert held.result().choices[0].text == expected
    server.wait_verdict("ready")
    server.wait_output("Recovered")
    assert (server.wait_ready().code("/health"), len(server.bundles())) == (200, 1)


@pytest.mark.parametrize(
    ("stage", "rank"), [("import", 0), slow("comm_init", 1), slow("weight_load", 1), slow("warmup", 0)]
)
def test_a_rank_frozen_while_starting_is_named_with_its_stage_and_ended(serve, tiny_model, tmp_path, stage, rank):
    env = faults.on_entering(tmp_path / "fault", stage, rank, STOP_ITSELF)
    server = serve(tiny_model, "-tp", 2, *NEVER, "--on-stall", "exit", "--act-after", 0, env=env)
    assert server.wait_exit() == 124
    report = server.report()
    assert (report["verdict"], report["stage"], culprit_ranks(report)) == ("stalled", stage, [rank])
    pids = {each["pid"] for each in report["culprits"] + report["processes"]}
    wait_for(lambda: all(is_gone(each) for each in psutil.process_iter() if each.pid in pids), f"the end of {pids}")
    assert (causes(report), len(server.bundles())) == (["process-stopped"], 1)


@pytest.mark.parametrize("rank", [slow(0), 1])
def test_a_killed_rank_fails_open_requests_with_the_cause_and_ends_the_server(serve, tiny_model, rank):
    server = serve(tiny_model, "-tp", 2, *NEVER).wait_ready()
    victim = server.member(rank)
    victim.suspend()  # so that the request is still open
    stream = server.complete(stream=True)
    victim.kill()
    with pytest.raises(openai.APIError, match=f"worker-crashed.*Rank {rank} .*signal 9"):
        list(stream)
    assert server.wait_exit() == 1
    report = server.report()
    assert (report["verdict"], causes(report), culprit_ranks(report)) == ("crashed", ["worker-crashed"], [rank])
    assert "Traceback" not in server.output


def test_an_error_in_a_rank_is_reported_with_its_traceback(serve, tiny_model, tmp_path):
    env = faults.on_entering(tmp_path / "fault", "warmup", 1, "raise OSError('no such luck')")
    server = serve(tiny_model, "-tp", 2, env=env)
    assert server.wait_exit() == 1
    report = server.report()
    assert (report["stage"], causes(report), culprit_ranks(report)) == ("warmup", ["worker-crashed"], [1])
    assert "OSError: no such luck" in report["summary"] and "Traceback" in report["findings"][0]["evidence"][1]


@pytest.mark.slow
def test_a_rank_that_is_elsewhere_stays_a_stall_after_its_clients_give_up(serve, tiny_model, tmp_path):
    env = faults.distractable(tmp_path / "fault", "--rank 1")
    server = serve(tiny_model, "-tp", 2, *SOON, "--act-after", 5, env=env).wait_ready()
    server.member(1).send_signal(signal.SIGUSR1)
    with server.complete(stream=True, logprobs=1):  # it must be in a step before its client leaves
        server.wait_for(lambda: "all_reduce" in str(read_stacks(server.member(0).pid, PATIENCE_S)))
    with pytest.raises(openai.InternalServerError, match=r"stalled in stage serving \(rank-stuck-elsewhere, rank 1"):
        server.complete()
    report = server.wait_verdict("stalled")
    assert (causes(report), culprit_ranks(report)) == (["rank-stuck-elsewhere"], [1])
    assert "sleeps in wait_for_nothing" in report["summary"] and "in a collective" in report["summary"]
    (in_flight,) = report["stalled_replicas"][0]["batch"]
    assert re.fullmatch("cmpl-[0-9a-f]{32}", in_flight.pop("id"))
    assert in_flight == {"num_prompt_tokens": 5, "num_output_tokens": 0, "features": ["prefill", "logprobs"]}
    server.wait_until(lambda status: status["seconds_since_progress"] > 7)
    assert [server.code(path) for path in ("/health", "/livez")] == [503, 503]

    (tmp_path / "fault/distracted").unlink()
    server.wait_ready()
    assert server.complete().usage.completion_tokens == 4


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_a_rank_that_sleeps_between_replayed_steps_is_the_one_that_the_others_wait_for(
    serve, tiny_model, tmp_path, size
):
    """Steps of several sizes come first, so that the record has calls from eager, recorded and replayed steps."""
    env = faults.distractable(tmp_path / "fault", "--rank 1")
    server = serve(tiny_model, "-tp", size, *SOON, env=env).wait_ready()
    for count in 1, 3, 2:
        server.complete(max_tokens=3, n=count, temperature=1)
    server.member(1).send_signal(signal.SIGUSR1)
    with server.complete([7], stream=True):
        report = server.wait_verdict("stalled")
    assert (causes(report), culprit_ranks(report)) == (["rank-stuck-elsewhere"], [1])
    assert "CpuGraph.replay" in server.bundle_files()["report.md"]
    (tmp_path / "fault" / "distracted").unlink()
    server.wait_verdict("ready")


@pytest.mark.slow
def test_a_rank_that_may_be_computing_is_reported_but_never_ended(serve, tiny_model, tmp_path):
    env = faults.distractable(tmp_path / "fault", "--rank 1")
    server = serve(tiny_model, "-tp", 2, *SOON, "--on-stall", "exit", "--act-after", 2, env=env).wait_ready()
    server.member(1).send_signal(signal.SIGUSR2)
    stream = server.complete(stream=True)
    report = server.wait_verdict("unknown")
    assert culprit_ranks(report) == [1] and "crunch_numbers" in report["summary"]
    server.wait_until(lambda status: status["seconds_since_progress"] > 6)
    assert [server.code(path) for path in ("/health", "/livez")] == [503, 200]
    (tmp_path / "fault/distracted").unlink()
    assert list(stream)[-1].choices[0].finish_reason == "length"


def test_the_watchdog_answers_for_a_frozen_front_and_reports_a_killed_one(serve, tiny_model):
    server = serve(tiny_model, *NEVER).wait_ready()
    front = server.member(None)
    front.suspend()
    assert [culprit["pid"] for culprit in server.wait_verdict("stalled")["culprits"]] == [front.pid]
    server.wait_until(lambda status: status["findings"])
    assert [server.code(path) for path in ("/health", "/livez")] == [503, 200]
    with pytest.raises(openai.InternalServerError, match="process-stopped"):
        server.complete()
    front.kill()
    assert server.wait_exit() == 1
    assert [culprit["pid"] for culprit in server.report()["culprits"]] == [front.pid]
    assert (causes(server.report()), len(server.bundles())) == (["worker-crashed"], 2)


@pytest.mark.slow
def test_a_front_whose_event_loop_is_blocked_does_not_look_healthy(serve, tiny_model, tmp_path):
    server = serve(tiny_model, *SOON, env=faults.distractable(tmp_path / "fault", "--listen-fd")).wait_ready()
    server.member(None).send_signal(signal.SIGUSR1)
    report = server.wait_verdict("stalled")
    assert [culprit["role"] for culprit in report["culprits"]] == ["front"]
    assert "wait_for_nothing" in report["summary"] and server.code("/health") == 503


@pytest.mark.slow
def test_a_fork_after_openmp_deadlocks_and_spawn_cures_it(serve, tiny_model, tmp_path):
    env = faults.at_startup(tmp_path / "fault", "import torch; torch.ones(1 << 22).exp()", "--listen-fd")
    env["OMP_NUM_THREADS"] = "2"
    timeouts = ("--stall-after", "weight_load=3,kv_cache=3,warmup=3,comm_init=3")
    server = serve(tiny_model, "--start-method", "fork", *timeouts, env=env)
    report = server.wait_verdict("stalled")
    assert (causes(report)[0], culprit_ranks(report)) == ("fork-thread-deadlock", [0])
    assert serve(tiny_model, *report["findings"][0]["fixes"][0]["args"], env=env).wait_ready().complete().choices


@pytest.mark.slow
def test_neither_a_long_idle_nor_a_pause_of_the_whole_job_raises_an_alarm(serve, tiny_model):
    server = serve(tiny_model, "-tp", 2, *SOON, "--on-stall", "exit", "--act-after", 2).wait_ready()
    idle_since = server.status()["elapsed_s"]
    server.wait_until(lambda status: status["elapsed_s"] > idle_since + 7)
    stream = server.complete(max_tokens=500, stream=True)
    os.killpg(server.process.pid, signal.SIGSTOP)
    with pytest.raises(openai.APITimeoutError):
        server.client.with_options(timeout=4).models.list()
    os.killpg(server.process.pid, signal.SIGCONT)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert (server.code("/health"), server.report()["verdict"], server.bundles()) == (200, "ready", [])


def test_storage_that_never_answers_is_located(serve, tiny_model, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_bytes((tiny_model / "config.json").read_bytes())
    os.mkfifo(tmp_path / "model/model.safetensors")
    server = serve(tmp_path / "model", "--stall-after", "download=2")
    report = server.wait_verdict("stalled")
    assert report["stage"] == "weight_load" and "read_header" in report["summary"]
    wait_for(server.bundles)
