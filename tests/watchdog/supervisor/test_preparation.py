"""What `watch` sets up so that there is evidence, and what it leaves alone."""

import json
import os

import pytest

from stallwatch.watchdog.supervisor.watch.nccl_logs import NcclLogs
from stallwatch.watchdog.supervisor.watch.preparation import prepared
from support.watched import python, run_watch

SHOW = "import json; print(json.dumps({**os.environ, 'path': sys.path, 'own': getattr(sys, 'own_hook', None)}))"
BARE = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8"}


def test_defaults_are_added_and_the_users_settings_and_sitecustomize_stay(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.own_hook = 'ran'")
    own = {"PYTHONPATH": str(tmp_path), "TORCH_NCCL_TRACE_BUFFER_SIZE": "5", "NCCL_DEBUG": "WARN", "SPT_NOENV": ""}
    seen = json.loads(run_watch(tmp_path, *python(SHOW), env=BARE | own).stdout)
    assert (seen["PYTHONUNBUFFERED"], seen["own"], seen["path"][1]) == ("1", "ran", str(tmp_path))
    assert seen["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"] and seen["TORCH_FR_DUMP_TEMP_FILE"]
    assert [seen[name] for name in list(own)[1:]] == ["5", "WARN", ""]
    assert {"NCCL_DEBUG_FILE", "TORCH_FR_BUFFER_SIZE"}.isdisjoint(seen)


@pytest.mark.parametrize(("version", "size"), [("2.4.1", "2000"), ("2.13.0", None)])
def test_only_an_old_torch_gets_the_recorders_old_variable(tmp_path, version, size):
    (tmp_path / f"site-packages/torch-{version}.dist-info").mkdir(parents=True)
    ran = run_watch(tmp_path, *python(SHOW), env=BARE | {"PYTHONPATH": str(tmp_path / "site-packages")})
    seen = json.loads(ran.stdout)
    assert (seen["TORCH_FR_BUFFER_SIZE"], seen.get("TORCH_NCCL_TRACE_BUFFER_SIZE")) == ("2000", size)


def test_no_prepare_adds_only_the_heartbeat_address(tmp_path):
    ran = run_watch(tmp_path, "--no-prepare", "env", env={"PATH": os.environ["PATH"]}, text=True)
    assert {line.partition("=")[0] for line in ran.stdout.splitlines()} == {"PATH", "STALLWATCH_HEARTBEAT"}


def test_a_setting_in_nccls_own_file_is_the_users_too(tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_DEBUG=VERSION\n")
    assert "NCCL_DEBUG" not in prepared({"HOME": str(tmp_path)}, tmp_path)


def test_a_script_that_asks_nccl_for_its_log_gets_it_on_stdout(tmp_path):
    ran = run_watch(tmp_path, "env", "NCCL_DEBUG=INFO", *python(SHOW), env=BARE)
    assert "NCCL_DEBUG_FILE" not in json.loads(ran.stdout)


def test_nccls_warnings_still_appear_and_its_log_is_evidence(watch):
    code = """
        with open(os.environ["NCCL_DEBUG_FILE"].replace("%p", str(os.getpid())), "w") as log:
            print("node:1:1 [0] NCCL INFO Bootstrap: chatter", file=log)
            print("node:1:1 [0] init.cc:1 NCCL WARN Duplicate GPU detected : rank 1 and rank 0", file=log)
        sys.exit(1)
    """
    job = watch(python(code), env={"NCCL_DEBUG": None})
    assert job.wait_exit() == 1
    assert "\nnode:1:1 [0] init.cc:1 NCCL WARN Duplicate" in job.output and "chatter" not in job.output
    assert job.report()["findings"][0]["cause"] == "duplicate-gpu"


def test_nccls_log_is_capped_and_no_line_is_lost(tmp_path):
    logs, path, read = NcclLogs(tmp_path), tmp_path / "nccl-1.log", []
    with path.open("wb", buffering=0) as log:
        for number in range(60):
            log.write(b"%d %s\n" % (number, b"x" * 100_000))
            read += [int(line.split()[0]) for line in logs.read().splitlines()]
            assert path.stat().st_blocks * 512 < 1_300_000
    assert read == list(range(60))


def test_where_ptrace_is_forbidden_it_says_so_and_a_forked_child_dumps_its_own_stack(watch, tmp_path):
    (tmp_path / "py-spy").write_text("#!/bin/sh\necho Permission Denied >&2; exit 1\n")
    (tmp_path / "py-spy").chmod(0o755)
    (tmp_path / "sitecustomize.py").write_text(
        f"from stallwatch.probes import stacks\nstacks._py_spy = lambda: {str(tmp_path / 'py-spy')!r}\n"
    )
    code = """
        def nap_in_the_child(): time.sleep(1000)
        os.wait() if os.fork() else nap_in_the_child()
    """
    job = watch(python(code), "--stall-after", 1.5, env={"PYTHONPATH": str(tmp_path)})
    job.wait_output("Stacks will come only from Python's faulthandler")
    job.wait_output("nap_in_the_child (")
    bare = watch(["sleep", "1000"], "--no-prepare", env={"PYTHONPATH": str(tmp_path)})
    bare.wait_output("Stacks won't be available")
