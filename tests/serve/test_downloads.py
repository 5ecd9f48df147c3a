"""Starts from a hub on loopback."""

import contextlib
import fcntl
import os
import signal

import pytest

from support.hub import REPO, WEIGHTS, Hub
from support.server import causes

SOON = ("--stall-after", "download=3")


@pytest.fixture
def hub(tiny_model, tmp_path):
    with contextlib.closing(Hub(tiny_model, tmp_path)) as hub:
        yield hub


def weights_requests(hub):
    return [path for method, path in hub.requests if method == "GET" and path.endswith(WEIGHTS)]


def test_weights_download_once_and_a_cached_model_starts_with_the_hub_silent(serve, hub, tmp_path):
    options = ("--download-dir", tmp_path / "models", "--revision", "v1")
    first = serve(REPO, "-tp", 2, *options, env=hub.env).wait_ready()
    assert len(weights_requests(hub)) == 1
    assert (tmp_path / "models/models--acme--tiny/refs/v1").exists()
    hub.answering.clear()
    hub.requests.clear()
    second = serve(REPO, "-tp", 2, *options, env=hub.env).wait_ready()  # and two servers share the host
    assert second.complete().choices[0].text == first.complete().choices[0].text
    assert hub.requests == []


@pytest.mark.slow
def test_a_hub_that_never_answers_is_a_stalled_download(serve, hub):
    hub.answering.clear()
    server = serve(REPO, *SOON, "--on-stall", "exit", "--act-after", 4, env=hub.env)
    assert server.wait_exit() == 124
    assert (server.report()["stage"], causes(server.report())) == ("download", ["download-stalled"])


@pytest.mark.slow
def test_a_download_that_goes_silent_is_reported_and_can_recover(serve, hub):
    hub.weights_flowing.clear()
    server = serve(REPO, *SOON, env=hub.env)
    report = server.wait_verdict("stalled")
    assert (report["stage"], causes(report)) == ("download", ["download-stalled"])
    assert report["findings"][0]["confidence"] == "confirmed"
    server.wait_until(lambda status: status["findings"])
    assert [server.code(path) for path in ("/health", "/readyz", "/livez")] == [503, 503, 200]
    assert server.request("/v1/models")[1]["error"]["code"] == "download-stalled"
    hub.weights_flowing.set()
    assert server.wait_ready().complete().choices


@pytest.mark.slow
def test_a_hub_client_that_gives_up_is_a_crash_with_the_same_cause(serve, hub):
    hub.weights_flowing.clear()
    server = serve(REPO, env=hub.env | {"HF_HUB_DOWNLOAD_TIMEOUT": "1"})
    server.wait_for(lambda: weights_requests(hub))
    hub.answering.clear()
    assert server.wait_exit() == 1
    assert (server.report()["stage"], causes(server.report())[0]) == ("download", "download-stalled")
    assert "Traceback" not in server.output


@pytest.mark.slow
def test_a_trickle_raises_no_alarm_in_the_downloader_or_in_a_server_that_waits_for_it(serve, hub):
    hub.weights_flowing.clear()
    hub.trickle_bytes = 20  # far too little to move a progress bar or a file's size
    options = (*SOON, "--on-stall", "exit", "--act-after", 3)
    downloader = serve(REPO, *options, env=hub.env)
    downloader.wait_for(lambda: weights_requests(hub))
    waiter = serve(REPO, *options, env=hub.env)
    since = waiter.wait_until(lambda status: status["stage"] == "download" and len(status["processes"]) > 1)[
        "elapsed_s"
    ]
    waiter.wait_until(lambda status: status["elapsed_s"] > since + 10)
    status = downloader.status()
    front = status["processes"][0]
    assert (status["verdict"], front["stage"], front["unit"]) == ("progressing", "download", "B")
    assert 0 < front["done"] < front["total"] == sum(map(len, hub.files.values())) - len(hub.files["config.json"])
    assert [downloader.code(path) for path in ("/health", "/livez", "/v1/models")] == [503, 200, 503]
    hub.weights_flowing.set()
    assert [server.wait_ready().bundles() for server in (downloader, waiter)] == [[], []]
    assert len(weights_requests(hub)) == 1


@pytest.mark.slow
def test_a_held_cache_lock_is_reported_with_its_holder_and_left_alone(serve, hub):
    lock = hub.cache_path(".locks", "{repo}", f"{hub.etag(WEIGHTS)}.lock")
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        server = serve(REPO, *SOON, env=hub.env)
        report = server.wait_verdict("stalled")
        assert (report["stage"], causes(report)) == ("download", ["hub-lock-held"])
        assert f"pid {os.getpid()}" in report["summary"] and str(lock) in str(report["findings"][0]["evidence"])
        assert lock.stat().st_ino == os.fstat(held.fileno()).st_ino
    server.wait_ready()


@pytest.mark.parametrize("watch", [True, False])
def test_sigterm_in_a_download_ends_it_and_leaves_no_partial_file(serve, hub, watch):
    hub.weights_flowing.clear()
    server = serve(REPO, env=hub.env, watch=watch)
    server.wait_for(lambda: weights_requests(hub))
    server.process.send_signal(signal.SIGTERM)
    assert server.wait_exit() == 0
    assert list(hub.cache.rglob("*.incomplete")) == []
    assert len(server.bundles()) == watch


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["acme/typo"], {}, "acme/typo was not found"),
        ([REPO, "--revision", "v9"], {}, "at revision v9 was not found"),
        (["acme/gated"], {}, "set HF_TOKEN"),
        (["not a name"], {}, "neither a folder nor a hub id"),
        ([REPO], {"HF_HUB_OFFLINE": "1"}, "Unset HF_HUB_OFFLINE"),
        ([REPO], {"HF_ENDPOINT": "http://127.0.0.1:9"}, "is unreachable"),
    ],
    ids=["typo", "revision", "gated", "malformed", "offline", "refused"],
)
def test_a_model_that_cannot_be_had_gets_one_clear_message(serve, hub, arguments, env, message):
    assert message in serve(*arguments, env=hub.env | env).refusal()
