"""A pid of the job becomes a stranger's."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stallwatch.probes import procfs, stacks
from stallwatch.probes.deadline import Unavailable
from support.harm import own_pids
from support.marks import slow


@pytest.mark.parametrize(("command", "status"), [("watch", 124), slow("serve", 1)])
def test_the_new_owner_is_never_blamed_signalled_or_killed(tmp_path, tiny_model, command, status):
    if not Path("/proc/sys/kernel/ns_last_pid").exists():
        pytest.skip("this kernel can't be told which pid to give next")
    here = Path(__file__).parent
    driver = [*own_pids(), sys.executable, here / "reuse_a_pid.py", command, tmp_path, tiny_model]
    outcome = json.loads(
        subprocess.check_output(driver, env=os.environ | {"PYTHONPATH": str(here.parents[1])}, timeout=300)
    )
    assert (outcome["status"], outcome["stranger_lives"], outcome["signals"]) == (status, True, 0)
    assert "sleep 987" not in outcome["evidence"] and "process-stopped" not in outcome["causes"]


def test_a_process_without_our_thread_is_never_signalled_for_its_stacks():
    def keep_it_pending():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=keep_it_pending) as stranger:
        with pytest.raises(Unavailable):
            stacks.read_stacks(stranger.pid, 60)
        assert not any(int(procfs.status_field(stranger.pid, name)[0], 16) for name in ("ShdPnd", "SigPnd"))
