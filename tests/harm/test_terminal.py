"""Nobody reads what the watchdog says."""

import fcntl
import os
import signal
import termios

import pytest

from support import faults
from support.harm import speaker
from support.server import culprit_ranks


@pytest.fixture
def full_pipe():
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    yield writer
    os.close(reader), os.close(writer)


def stalls_and_recovers(run, rank):
    process = run.member(rank)
    process.suspend()
    assert culprit_ranks(run.wait_verdict("stalled")) == [rank] and run.bundles()
    process.resume()
    run.wait_verdict("ready")


def test_a_job_that_survives_a_hang_up_stays_watched(watch):
    screen, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    code = """
        signal.signal(signal.SIGHUP, lambda *_: (print("x" * 500_000), open("hung-up", "w").close()))
        open("listening", "w").close()
    """
    job = watch(speaker(code), preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0), **streams).wait_ready()
    job.wait_file("listening")
    os.close(terminal), os.close(screen)
    job.wait_file("hung-up")
    stalls_and_recovers(job, None)
    job.touch("go")
    assert job.wait_exit() == 0


@pytest.mark.parametrize("stderr", ["closed", "blocked", "without a reader"])
def test_a_job_keeps_its_output_report_and_status_whatever_became_of_stderr(watch, full_pipe, stderr):
    reader, unread = os.pipe()
    os.close(reader)
    options = {
        "closed": {"preexec_fn": lambda: os.close(2)},
        "blocked": {"stderr": full_pipe},
        "without a reader": {"stderr": unread},
    }
    job = watch(["sh", "-c", "echo said; exit 5"], env={"PYTHONUNBUFFERED": None}, **options[stderr])
    os.close(unread)
    assert (job.wait_exit(), job.output, job.report()["verdict"]) == (5, "said\n", "crashed")


def test_our_engine_serves_on_without_a_terminal_and_with_its_output_blocked(serve, tiny_model, tmp_path, full_pipe):
    screen, terminal = os.openpty()
    noise = "for _ in range(5000): os.write(1, b'x' * 99 + b'\\n')"
    env = faults.on_entering(tmp_path / "fault", "warmup", 0, noise) | {"TERM": "xterm"}
    blocked = ["sh", "-c", f'exec "$@" >/proc/{os.getpid()}/fd/{full_pipe} <&-', "sh"]
    server = serve(tiny_model, env=env, stderr=terminal, prefix=blocked)
    server.wait_until(lambda status: len(status["processes"]) == 2)
    os.close(terminal), os.close(screen)
    os.killpg(server.process.pid, signal.SIGHUP)
    stalls_and_recovers(server.wait_ready(), 0)
    assert server.complete().usage.completion_tokens == 4
    server.process.terminate()
    assert server.wait_exit() == 0
