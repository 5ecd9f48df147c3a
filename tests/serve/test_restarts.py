"""Requests outlive the ranks, under `--on-stall restart` and `fix`."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from support import faults, storm
from support.cluster import Cluster, needs_namespaces
from support.marks import slow
from support.models import save_tiny_model
from support.server import causes, is_gone, wait_for
from support.storm import Fault

RESTART = ("--on-stall", "restart")
SOON = ("--stall-after", "serving=2")
POISON = [5, 258, 258, 258, 258, 6]
# Rank 0 runs STATEMENT in any step that has the poison.
POISONED = """
    from stallwatch.engine.scheduler.scheduler import Scheduler
    schedule = Scheduler.schedule
    def schedule_and_choke(self):
        step = schedule(self)
        if step and "258, 258, 258, 258" in str(step.plan.token_ids):
            STATEMENT
        return step
    Scheduler.schedule = schedule_and_choke
"""


def poisoned(folder, statement):
    return faults.at_startup(folder / "fault", POISONED.replace("STATEMENT", statement), "--rank 0")


def metric(server, name, prefix="stallwatch_"):
    with closing(server.connect()) as connection:
        connection.request("GET", "/metrics")
        return float(re.search(rf"^{prefix}{name}\S* (\S+)", connection.getresponse().read().decode(), re.M)[1])


def titles(server):
    return sorted(name for process in server.descendants() if (name := process.name()).startswith("stallwatch-"))


def on_restarting(folder, statement):
    """Each rank but those of the first start runs `statement` in its warm-up."""
    later = f"if Stage.__init__.__globals__['_sender'].fields['generation']: {statement}"
    return faults.on_entering(folder / "fault", "warmup", faults.ANY_RANK, later)


@pytest.mark.parametrize(
    "inflicted",
    [
        [Fault("kill", 1, 90), Fault("kill", 0, None), Fault("hang", 1, 150)],
        slow([Fault("kill", 0, 30), Fault("kill", 1, 1), Fault("hang", 0, 60)]),  # they run apart for a while
        slow(storm.random_faults(seed=1, count=8, num_ranks=2, most_events=300)),
    ],
    ids=["three", "suspects", "random"],
)
def test_every_kind_of_stream_goes_on_as_if_undisturbed(serve, tiny_model, tmp_path, inflicted):
    env = faults.distractable(tmp_path / "fault", "--rank")
    # Prompts take several steps, and the cache is small enough for preemptions.
    cramped = ("--max-num-batched-tokens", 32, "--kv-cache-memory-bytes", 150_000)
    options = (*storm.FLAGS, *RESTART, "--max-restarts", 20, "--stall-after", "2,import=60", *cramped)
    server = serve(tiny_model, "-tp", 2, *options, env=env).wait_ready()
    api_server = server.member(None)
    with storm.Clients(server, storm.mixed_requests(24), count=10) as clients:
        num_groups = len(list(storm.inflict(server, clients, inflicted)))
    assert clients.problems == [] and clients.num_replies >= 10
    assert len({json.dumps(list(said.values())) for said in clients.expected}) == len(clients.expected)

    assert server.member(None) == api_server and len(server.bundles()) == len(inflicted)
    assert titles(server) == ["stallwatch-r0", "stallwatch-r1", "stallwatch-s0", "stallwatch-s1"]
    assert [server.member(rank).parent().name() for rank in (0, 1)] == ["stallwatch-s0", "stallwatch-s1"]
    pauses = server.wait_for(lambda: len(pauses := server.report()["pauses"]) >= num_groups and pauses)
    assert sum(pause["num_restarts"] for pause in pauses) == len(inflicted) == metric(server, "restarts_total")
    assert metric(server, "requests_carried_over_total") == sum(pause["num_carried_over"] for pause in pauses) > 0
    assert metric(server, "pause_seconds_count") == len(pauses)

    server.process.kill()
    assert server.wait_exit() == -signal.SIGKILL  # and no standby is left


@pytest.mark.slow
def test_streams_with_a_draft_model_go_on_as_if_undisturbed(serve, tiny_model, tmp_path):
    env = faults.distractable(tmp_path / "fault", "--rank")
    small = save_tiny_model(tmp_path / "draft", "llama", num_hidden_layers=1, hidden_size=12, intermediate_size=8)
    drafting = ("--speculative-config.model", small, "--speculative-config.num_speculative_tokens", 3)
    server = serve(tiny_model, "-tp", 2, *storm.FLAGS, *RESTART, *drafting, env=env).wait_ready()
    with storm.Clients(server, storm.mixed_requests(24), count=3) as clients:
        list(storm.inflict(server, clients, [Fault("kill", 0, 40), Fault("kill", 1, 150)]))
    assert clients.problems == [] and metric(server, "requests_carried_over_total") > 0
    assert metric(server, "spec_decode_num_drafts_total", prefix="vllm:") > 0 and "draft model" in server.output


@pytest.mark.parametrize("statement", ["os.abort()", slow("time.sleep(1e6)")])
def test_a_poisonous_request_fails_alone_and_uses_up_no_restarts(serve, tiny_model, tmp_path, statement):
    env = poisoned(tmp_path, statement) | {"OMP_NUM_THREADS": "2"}  # a fork must not inherit OpenMP's threads
    server = serve(tiny_model, *storm.FLAGS, *RESTART, *SOON, env=env).wait_ready()
    with storm.Clients(server, storm.mixed_requests(200)[:2], count=2) as clients:
        clients.await_events(5)
        code, reply = server.request("/v1/completions", {"prompt": POISON})
    assert (code, reply["error"]["code"], clients.problems) == (422, "poisonous_request", [])
    status = server.wait_until(lambda status: status["ready"] and status["restarts"] >= 3)
    assert status["restarts_left"] == 3 and metric(server, "poisonous_requests_total") == 1
    server.wait_for(lambda: server.report()["num_poisonous_requests"] == 1)
    marked = [shape for shape in server.evidence_in(server.bundles()[-1])["requests"] if shape["is_poisonous"]]
    assert [(shape["route"], shape["num_prompt_tokens"]) for shape in marked] == [("POST /v1/completions", 6)]


@pytest.mark.slow
def test_a_remedy_reaches_the_new_ranks_while_the_client_waits(serve, tiny_model, tmp_path):
    broken = "if os.environ.get('NCCL_NVLS_ENABLE') != '0': raise RuntimeError(ERROR)"
    error = "transport/p2p.cc:290 NCCL WARN Cuda failure 'peer access is not supported between these two devices'"
    env = poisoned(tmp_path, broken.replace("ERROR", repr(error)))
    server = serve(tiny_model, "--on-stall", "fix", env=env).wait_ready()
    api_server = server.member(None)
    assert server.complete(POISON).usage.completion_tokens == 4
    status = server.wait_until(lambda status: status["ready"] and status["restarts"] == 2)
    assert status["remedies"] == ["NCCL_NVLS_ENABLE=0"] and server.member(None) == api_server
    withdrawn = re.search(r"(\w+)=\w+ didn't help", server.output)[1]
    assert {"NCCL_NVLS_ENABLE", withdrawn} & server.member(0).environ().keys() == {"NCCL_NVLS_ENABLE"}
    wait_for(lambda: titles(server) == ["stallwatch-r0", "stallwatch-s0"])


@pytest.mark.slow
def test_when_restarts_run_out_every_request_gets_its_error(serve, tiny_model, tmp_path):
    env = on_restarting(tmp_path, "raise OSError('no such luck')")
    server = serve(tiny_model, *RESTART, env=env).wait_ready()
    rank = server.member(0)
    rank.suspend()
    stream = server.complete(stream=True)
    rank.kill()
    with pytest.raises(openai.APIError, match="crashed in stage warmup"):
        list(stream)
    assert server.wait_exit() == 124 and "No restarts are left" in server.output
    assert (causes(server.report()), len(server.bundles())) == (["worker-crashed"], 4)


def restarting_until(gate, serve, model, *options):
    """Return a server whose new rank stays in its warm-up until the file `gate` exists."""
    env = on_restarting(gate.parent, f"[time.sleep(0.05) for _ in iter(lambda: os.path.exists('{gate}'), True)]")
    server = serve(model, *RESTART, *options, "--stall-after", 600, env=env).wait_ready()
    server.member(0).kill()
    server.wait_until(lambda status: status["stage"] == "warmup")
    return server


@pytest.mark.slow
def test_new_requests_wait_with_keep_alives_as_far_as_the_queue_allows(serve, tiny_model, tmp_path):
    server = restarting_until(gate := tmp_path / "gate", serve, tiny_model, "--max-num-queued-reqs", 2)
    assert [server.code(path) for path in ("/health", "/livez")] == [503, 200]
    with closing(server.connect()) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "hi", "stream": True, "n": 2}))
        response = connection.getresponse()
        assert response.readline() == b": keep-alive\n"
        assert server.request("/v1/completions", {"prompt": "hi"})[0] == 429
        gate.touch()
        rest = response.read().decode()
    assert len(re.findall(r'"finish_reason":"(length|stop)"', rest)) == 2 and rest.endswith("data: [DONE]\n\n")


@pytest.mark.slow
def test_requests_wait_no_longer_than_the_longest_pause(serve, tiny_model, tmp_path):
    server = restarting_until(gate := tmp_path / "gate", serve, tiny_model, "--max-pause", 3)
    for _ in range(2):  # the second is refused at once
        code, reply = server.request("/v1/completions", {"prompt": "hi"})
        assert (code, reply["error"]["code"]) == (503, "restarting")
    gate.touch()
    assert server.wait_ready().complete().usage.completion_tokens == 4


@pytest.mark.slow
def test_a_lost_standby_means_a_cold_start_and_a_lost_api_server_a_whole_restart(serve, tiny_model):
    server = serve(tiny_model, *RESTART).wait_ready()
    answer = server.complete().choices[0].text
    rank, api_server = server.member(0), server.member(None)
    (standby,) = rank.children()
    standby.kill()
    rank.suspend()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.complete)
        rank.kill()
        assert held.result().choices[0].text == answer
    server.wait_until(lambda status: status["restarts"] == 1 and status["ready"])
    wait_for(lambda: titles(server) == ["stallwatch-r0", "stallwatch-s0"])

    old = server.descendants()
    api_server.kill()
    server.wait_until(lambda status: status["restarts"] == 2 and status["ready"])
    assert all(map(is_gone, old)) and server.complete().choices[0].text == answer


@pytest.mark.slow
def test_without_a_restart_left_a_stall_gets_its_usual_time_to_pass(serve, tiny_model):
    server = serve(tiny_model, *RESTART, *SOON, "--max-restarts", 0).wait_ready()
    rank = server.member(0)
    rank.suspend()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.complete)
        server.wait_for(lambda: server.bundles() and metric(server, "seconds_since_progress") > 4)
        rank.resume()
        assert held.result().usage.completion_tokens == 4


@needs_namespaces
@pytest.mark.slow
def test_streams_go_on_across_hosts_when_a_rank_or_its_actor_is_lost(tiny_model, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_ray(0)
        cluster.start_ray(1)
        options = (*storm.FLAGS, *RESTART, "--act-after", 0, "--stall-after", 80)
        server = cluster.serve("server", tiny_model, "-tp", 2, *options).wait_ready()

        def strike(victim, number, restarts):
            clients.await_events(20)
            victim.send_signal(number)
            server.wait_until(lambda status: status["ready"] and status["restarts"] == restarts)
            wait_for(lambda: is_gone(victim))

        with storm.Clients(server, storm.mixed_requests(24)[:4], count=3) as clients:
            strike(server.member(0), signal.SIGKILL, restarts=1)
            strike(server.member(1), signal.SIGSTOP, restarts=2)
            assert [server.member(rank).parent().name() for rank in (0, 1)] == ["stallwatch-s0", "stallwatch-s1"]
            (actor,) = cluster.titled(1, "ray::RayRankActor")
            strike(actor, signal.SIGKILL, restarts=3)
        assert clients.problems == [] and metric(server, "requests_carried_over_total") > 0
        assert [server.member(rank) in cluster.processes(rank) for rank in (0, 1)] == [True, True]
        server.process.terminate()
        assert server.wait_exit() == 0
        wait_for(lambda: not cluster.titled(0, "-m stallwatch.") and not cluster.titled(1, "-m stallwatch."))
