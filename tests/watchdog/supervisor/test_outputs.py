"""The places that a job's output goes to: what the job and their readers notice, and what we still get to read."""

import fcntl
import json
import os
import select
import subprocess
import termios

import pytest

from stallwatch.watchdog.output import own_words
from stallwatch.watchdog.supervisor.watch import relay
from stallwatch.watchdog.supervisor.watch.followed_file import FollowedFile
from support.server import PATIENCE_S, STALLWATCH, wait_for
from support.watched import python

STUCK = "import threading; print('begun', flush=True); lock = threading.Lock(); lock.acquire(); lock.acquire()"


def in_a_shell(folder, line, **options):
    """`$W` is `stallwatch watch`."""
    environment = os.environ | {"W": f"{STALLWATCH} watch --report-dir reports"}
    return subprocess.run(["bash", "-c", line], cwd=folder, env=environment, timeout=PATIENCE_S, **options)


@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_a_file_is_followed_from_its_end_through_truncation_and_rotation(tmp_path, mode):
    log = tmp_path / "log"
    with log.open(mode, buffering=0) as file:
        file.write(b"an earlier run\n")
        followed = FollowedFile(file.fileno())

        def after_writing(text):
            file.write(text)
            offset = file.tell()
            followed.ask_to_drain()
            return followed.read(), file.tell() - offset

        assert after_writing(b"one\n") == (b"one\n", 0)
        os.truncate(log, 0)
        assert after_writing(b"a line that is longer than all before\n") == (
            b"a line that is longer than all before\n",
            0,
        )
        log.rename(tmp_path / "log.1"), log.write_text("another program's\n")
        assert after_writing(b"three\n") == (b"three\n", 0)
        flood, _ = after_writing(b"flood\n" * 1_000_000 + b"the end\n")
        assert len(flood) < 1_000_000 and set(flood.split(b"\n")) == {b"", b"flood", b"the end"}
        followed.close()


def test_our_own_words_are_not_taken_for_the_jobs(capfd):
    followed = FollowedFile(2)  # a file, under `capfd`
    os.write(2, b"half a ")
    with own_words.writing(b"stallwatch: a note\n"):
        os.write(2, b"stallwatch: a note\n")
    os.write(2, b"line\n")
    followed.ask_to_drain()
    assert followed.read() == b"half a line\n"
    followed.close()


def test_another_programs_lines_in_the_same_file_do_not_hide_a_hang(watch, tmp_path):
    with (tmp_path / "shared").open("ab", buffering=0) as shared:
        job = watch(python(STUCK), "--stall-after", "1,import=60", stdout=shared)
        job.wait_for(lambda: shared.write(b"step %d\n" % shared.tell()) and job.report().get("verdict") == "stalled")


def test_our_words_never_overwrite_a_file_that_was_opened_twice(tmp_path):
    in_a_shell(tmp_path, "$W -- sh -c 'seq 2000; exit 3' >log 2>log")
    assert "".join(f"{n}\n" for n in range(1, 2001)) in (log := (tmp_path / "log").read_text()) and "CRASHED" in log


def test_jobs_that_share_a_pipe_keep_their_lines_whole(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, sys\nopen(sys.argv[1], 'w').close()\nwhile not all(map(os.path.exists, '12')): pass\n"
        "for n in range(5000): os.write(1, b'[%d, \"%s\"]\\n' % (n, sys.argv[1].encode() * 300))"
    )
    jobs = " ".join(f"$W -- {python('')[0]} job.py {name} &" for name in "12")
    ran = in_a_shell(tmp_path, f"({jobs} wait) | dd bs=512", capture_output=True)
    assert len(list(map(json.loads, ran.stdout.splitlines()))) == 10_000


def test_a_write_fails_once_its_reader_has_gone(watch):
    code = """
        import select
        poller = select.poll()
        poller.register(1, 0), open("up", "w").close(), poller.poll()
        try: os.write(1, b"data")
        except BrokenPipeError: sys.exit(5)
    """
    job = watch(python(code), stdout=subprocess.PIPE)
    job.wait_file("up")
    job.process.stdout.close()
    assert job.wait_exit() == 5


def test_the_other_ends_notice_when_the_job_closes_stdin_and_stdout(watch):
    job = watch(["sh", "-c", "echo ready; exec <&- >&- sleep 1000"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with job.process.stdin as stdin, job.process.stdout as stdout:
        assert stdout.read() == b"ready\n" and job.process.poll() is None
        poller = select.poll()
        poller.register(stdin, 0)
        assert poller.poll(1000 * PATIENCE_S)


def test_a_program_gets_the_keys_and_modes_that_it_asks_its_output_for(watch):
    screen, terminal = os.openpty()
    streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": terminal}
    code = "import tty; tty.setcbreak(2); open('key', 'wb').write(os.read(2, 1))"
    job = watch(python(code), preexec_fn=lambda: fcntl.ioctl(1, termios.TIOCSCTTY, 0), **streams)
    wait_for(lambda: not termios.tcgetattr(terminal)[3] & termios.ICANON)
    os.write(screen, b"q")
    assert (job.wait_exit(), (job.folder / "key").read_text()) == (0, "q")
    os.close(screen), os.close(terminal)


def test_modes_that_a_program_sets_before_the_relay_is_up_reach_the_terminal(watch):
    screen, terminal = os.openpty()
    streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": terminal}
    code = """
        import tty
        open("up", "w").close()
        while not os.path.exists("go"): time.sleep(0.01)
        tty.setcbreak(2), open("set", "w").close(), time.sleep(1000)
    """
    job = watch(python(code), preexec_fn=lambda: fcntl.ioctl(1, termios.TIOCSCTTY, 0), **streams)
    job.wait_file("up")
    (first_relay,) = [process for process in job.descendants() if relay.__file__ in process.cmdline()]
    first_relay.suspend()
    job.touch("go"), job.wait_file("set")
    first_relay.kill()  # its successor is certain to start after the change
    wait_for(lambda: not termios.tcgetattr(terminal)[3] & termios.ICANON)
    os.close(screen), os.close(terminal)
