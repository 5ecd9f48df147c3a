"""Starting, stopping and being killed."""

import os
import pty
import re
import signal
import sys

import pytest

from stallwatch.engine.background import in_background
from support import faults
from support.marks import slow
from support.server import causes, culprit_ranks, is_gone, wait_for

HANG = "time.sleep(600)"


@pytest.mark.parametrize(
    ("method", "watch"), [("spawn", True), slow("spawn", False), ("fork", True), slow("forkserver", False)]
)
def test_each_start_method_serves_and_no_rank_outlives_a_sigkill_even_if_stopped(
    serve, tiny_model, tmp_path_factory, method, watch
):
    short = {"TMPDIR": str(tmp_path_factory.mktemp("t"))}  # the fork server's socket goes there
    server = serve(tiny_model, "-tp", 2, "--start-method", method, watch=watch, env=short).wait_ready()
    assert server.complete().usage.completion_tokens == 4
    ranks = [server.member(0), server.member(1)]
    ranks[1].suspend()
    server.process.kill()
    wait_for(lambda: all(map(is_gone, ranks)))
    assert server.wait_exit() == -signal.SIGKILL


@pytest.mark.parametrize(
    ("stage", "number", "to_group", "watch"),
    [
        ("import", signal.SIGINT, True, True),
        ("import", signal.SIGINT, True, False),
        ("comm_init", signal.SIGTERM, False, True),
        slow("weight_load", signal.SIGTERM, True, True),
        slow("warmup", signal.SIGTERM, False, False),
    ],
)
def test_sigterm_and_ctrl_c_end_a_start_that_hangs(serve, tiny_model, tmp_path, stage, number, to_group, watch):
    server = serve(tiny_model, "-tp", 2, watch=watch, env=faults.on_entering(tmp_path / "fault", stage, 1, HANG))
    server.wait_until(lambda status: [each["stage"] for each in status["processes"]][2:] == [stage])
    server.descendants()
    (os.killpg if to_group else os.kill)(server.process.pid, number)
    assert server.wait_exit() == 0
    assert "Traceback" not in server.output and "CRASHED" not in server.output
    if watch and not (to_group and number == signal.SIGTERM):  # the evidence is taken before anything is ended
        assert "enter_and_misbehave" in server.bundle_files()["report.md"]
        assert "enter_and_misbehave" in server.output


@pytest.mark.parametrize(
    ("number", "watch"), [(signal.SIGTERM, True), slow(signal.SIGINT, True), slow(signal.SIGINT, False)]
)
def test_a_stop_while_serving_lets_a_short_request_finish(serve, tiny_model, number, watch):
    server = serve(tiny_model, watch=watch).wait_ready()
    stream = server.complete(max_tokens=50, stream=True)
    next(stream)
    (os.killpg if number == signal.SIGINT else os.kill)(server.process.pid, number)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert (server.wait_exit(), server.bundles()) == (0, [])
    assert "Traceback" not in server.output
    assert not list(server.report_dir.parent.glob("stallwatch-*"))


def test_without_the_watchdog_stages_show_a_frozen_rank_is_unhealthy_and_a_crash_exits_1(serve, tiny_model):
    server = serve(tiny_model, "-tp", 2, watch=False).wait_ready()
    server.wait_output("Ready in")
    assert "rank 1: comm_init" in server.output
    rank = server.member(1)
    rank.suspend()
    wait_for(lambda: server.code("/health") == 503)
    rank.kill()
    assert server.wait_exit() == 1
    assert f"error: Rank 1 (pid {rank.pid}) was killed by signal 9" in server.output


def test_then_runs_against_the_ready_server_and_gives_its_status(serve, tiny_model):
    client = "import openai, sys; sys.exit(40 + len(openai.OpenAI(api_key='-').models.list().data))"
    assert serve(tiny_model, "--then", f'{sys.executable} -c "{client}"').wait_exit() == 41


@pytest.mark.slow
def test_a_run_that_is_stopped_before_its_command_ends_does_not_look_successful(serve, tiny_model):
    server = serve(tiny_model, "--then", "echo begun; sleep 600")
    server.wait_output("begun")
    server.descendants()
    server.process.terminate()
    assert server.wait_exit() == 128 + signal.SIGTERM


def test_ready_timeout_ends_a_start_and_then_never_runs(serve, tiny_model, tmp_path):
    env = faults.on_entering(tmp_path / "fault", "warmup", 0, HANG) | {"STALLWATCH_READY_TIMEOUT": "1"}
    server = serve(tiny_model, "--then", f"touch {tmp_path}/ran", env=env)
    assert (server.wait_exit(), len(server.bundles())) == (124, 1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_the_users_own_interface_setting_wins_even_if_it_is_wrong(serve, tiny_model):
    server = serve(tiny_model, "-tp", 2, env={"GLOO_SOCKET_IFNAME": "nosuch0"})
    assert server.wait_exit() == 1
    report = server.report()
    assert (report["stage"], causes(report)) == ("comm_init", ["ifname-invalid", "worker-crashed"])
    assert "GLOO_SOCKET_IFNAME is 'nosuch0'" in report["findings"][0]["evidence"][0] and culprit_ranks(report)


@pytest.mark.slow
def test_a_terminal_gets_live_bars_and_its_cursor_back(serve, tiny_model, tmp_path):
    reader, terminal = pty.openpty()
    shown = bytearray()

    def read_all():
        while True:
            shown.extend(os.read(reader, 4096))

    reading = in_background(read_all)
    crawl = "self.advance(3); time.sleep(0.5); self.advance(3); time.sleep(600)"
    env = faults.on_entering(tmp_path / "fault", "weight_load", 1, crawl) | {"TERM": "xterm", "COLUMNS": "80"}
    server = serve(tiny_model, "-tp", 2, env=env, stderr=terminal)
    os.close(terminal)
    bar = r"rank 1 +weight_load +\S+ +6 of 21 tensors, [\d.]+/s, \d+ s left"
    wait_for(lambda: re.search(bar, re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode(errors="replace"))), lambda: shown)
    server.process.terminate()
    assert server.wait_exit() == 0
    reading.exception(timeout=60)
    os.close(reader)
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l") >= 0
