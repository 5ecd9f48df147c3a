"""What another local user can't do."""

import json
import os
import stat
import subprocess
from pathlib import Path

from stallwatch.watchdog.output.store import MAX_BUNDLES
from support.harm import STRANGER, USER, channel_of, needs_root, speaker
from support.watched import python, run_watch


@needs_root
def test_a_job_that_drops_privileges_is_heard_and_a_stranger_is_not_even_in_an_open_folder(watch):
    code = f"""
        from stallwatch.watchdog.heartbeat import stage
        os.setuid({USER})
        with stage("serving"): time.sleep(1000)
    """
    job = watch(python(code), umask=0).wait_ready()
    address = Path(channel_of(job))
    address.parent.chmod(0o777)
    forger = f"""
        import contextlib, socket
        os.setuid({STRANGER})
        for address in ({address.name!r}, {chr(0) + str(address)!r}):
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            connection.connect(address)
            with contextlib.suppress(ConnectionError):
                connection.send(b'{{"work": 1, "stages": [], "failure": {{"message": "forged"}}}}')
                connection.recv(1)  # until the watchdog hangs up
    """
    subprocess.run(python(forger), cwd=address.parent, check=True, timeout=90)
    assert job.outlast(0.5) == {"ready"}


def test_under_a_loose_umask_the_folders_and_reports_are_closed(watch, tmp_path):
    reports = tmp_path / "new/reports"
    job = watch(speaker("os.kill(os.getpid(), signal.SIGSTOP)"), "--report-dir", reports, umask=0)
    job.report_dir = reports
    job.wait_verdict("stalled")
    private = [Path(channel_of(job)).parent, reports, reports / "report.json", *job.bundles()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in private] == [0o700, 0o700, 0o600, 0o600]
    assert not reports.parent.stat().st_mode & 0o022


def test_what_was_planted_in_an_open_report_folder_gains_nothing(tmp_path):
    reports, bait = tmp_path / "reports", tmp_path / "bait"
    reports.mkdir()
    reports.chmod(0o777)
    bait.touch()
    (reports / "report.json").symlink_to(bait)
    for number in range(MAX_BUNDLES if os.geteuid() == 0 else 0):  # newer than ours, to have it pruned
        (planted := reports / f"stallwatch-99990101-000000-1-{number}.zip").touch()
        os.chown(planted, STRANGER, STRANGER)
    ran = run_watch(tmp_path, "false", umask=0, text=True, env=os.environ | {"TMPDIR": str(tmp_path)})
    bundle = reports / json.loads((reports / "report.json").read_text())["bundle"]
    assert [stat.S_IMODE(path.lstat().st_mode) for path in (bundle, reports / "report.json")] == [0o600, 0o600]
    assert bait.read_text() == "" and "Other users could replace the reports" in ran.stderr
