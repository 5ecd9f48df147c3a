"""Which traffic of a real job is progress, and which of its waits are normal."""

import pytest

from support.marked_jobs import QUICKLY, first_fix, wait_report
from support.watched import run_watch

slow = pytest.mark.slow
STREAM = "for line in urllib.request.urlopen(os.environ['PEER'] + '/{}', data=b''): pass  # here"


@slow
@pytest.mark.parametrize(("status", "words"), [(429, "keeps answering HTTP 429"), (200, "the same request")])
def test_retries_and_polls_are_no_progress(start, peer, status, words):
    code = f"""
        import httpx2
        async def main():
            async with httpx2.AsyncClient() as client:
                while True:
                    reply = await client.get(os.environ["PEER"] + "/{status}")  # here
                    if reply.text == "done":
                        break
                    await asyncio.sleep(0.3)
        asyncio.run(main())
    """
    assert peer in first_fix(wait_report(start(code), "unknown", "retry-loop", words))


@slow
def test_a_request_that_is_refused_for_good_is_a_stall(start):
    code = """
        while True:
            try:
                urllib.request.urlopen(os.environ["PEER"] + "/400", data=b"")  # here
                break
            except OSError:
                time.sleep(0.3)
    """
    report = wait_report(start(code), "stalled", "retry-loop", "HTTP 400", "its last attempt failed of HTTPError")
    assert first_fix(report).startswith("Don't retry")


@slow
def test_keep_alives_are_no_progress(start, peer):
    report = wait_report(start(STREAM.format("pings")), "unknown", "peer-unresponsive")
    assert report["stage"] != "download" and first_fix(report) == f"Check the service at {peer}."


@slow
def test_tokens_are_progress_and_no_download(start):
    job = start(STREAM.format("tokens"))
    assert job.outlast(8) == {"progressing"} and job.status()["stage"] != "download"


@slow
def test_a_tracker_does_not_hide_a_hang(start):
    code = """
        def track():
            while True:
                print("load", time.monotonic_ns(), "of the host")
                open("metrics", "wb").write(bytes(1 << 20))
                time.sleep(0.2)
        threading.Thread(target=track).start()
        queue.Queue().get()  # here
    """
    wait_report(start(code), "unknown", "thread-blocked")


@slow
def test_an_idle_consumer_raises_no_incident(start):
    code = """
        while True:
            for name in os.listdir("reports"):
                os.path.getsize("output")
            time.sleep(0.5)
    """
    job = start(code, *QUICKLY, "--on-report", "touch paged")
    job.wait_output("The job seems idle")
    assert job.outlast(2) == {"unknown"} and job.bundles() == [] and not (job.folder / "paged").exists()


@slow
def test_a_wait_that_has_ended_before_is_not_reported_again(start):
    job = start("for step in range(99):\n    time.sleep(5)\n    print('step', step)")
    job.wait_output("step 0")
    job.wait_verdict("progressing")
    assert job.outlast(11) == {"progressing"}


@slow
@pytest.mark.parametrize("pattern", ["wait_for_rollouts", r"127\.0\.0\.1:\d+", r"app\.py"])
def test_ignore_wait_excuses_a_function_an_address_or_a_process(start, pattern):
    code = f"def wait_for_rollouts():\n    {STREAM.format('pings')}\nwait_for_rollouts()"
    job = start(code, *QUICKLY, "--ignore-wait", "unrelated", "--ignore-wait", pattern)
    assert job.outlast(7) == {"progressing"} and job.bundles() == []


CHATTY = """
    import prometheus_client
    prometheus_client.start_http_server(int(os.environ["PORT"]), "127.0.0.1")
    steps = prometheus_client.Counter("steps", "")
    for step in range(10**9):
        if not os.path.exists("hang"):
            steps.inc(), print("trained on batch", step)
        print("shard", step, "of many")
        time.sleep(0.1)  # here
"""


@slow
@pytest.mark.parametrize("option", [("--progress-log", r"^trained on"), ("--progress-metric", "steps")])
def test_only_what_the_user_has_defined_is_progress(start, option):
    job = start(CHATTY, *QUICKLY, *option)
    job.wait_for(lambda: option[0] in job.report().get("summary", ""))
    assert job.outlast(3) <= {"ready", "progressing"}
    job.touch("hang")
    wait_report(job, "stalled", "thread-blocked")


@pytest.mark.parametrize(
    ("option", "value", "remedy"),
    [
        ("--progress-log", "(", "no regular expression"),
        pytest.param("--ignore-wait", ".*", "matches anything", marks=slow),
        pytest.param("--progress-metric", 'steps{rank="0"}', "without labels", marks=slow),
    ],
)
def test_a_bad_pattern_is_refused_before_the_job_starts(tmp_path, option, value, remedy):
    ran = run_watch(tmp_path, option, value, "--", "touch", "started")
    assert ran.returncode == 2 and remedy in " ".join(ran.stderr.decode().split())
    assert not (tmp_path / "started").exists()
