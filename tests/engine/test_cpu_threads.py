"""A rank gives up threads while other programs take its cores, and takes them back."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from stallwatch.engine.kernels.cpu.threads import Team

CROWDED_THEN_ALONE = """
import os, torch
from stallwatch.engine.kernels.cpu import fused, threads

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so two threads wait for each other's core
threads.threads.use_up_to(2)
x = torch.ones(256, 4096)
while torch.get_num_threads() == 2:
    fused.gate(x)
assert threads.threads.most == 2
threads._seconds_waited = dict  # the tests beside this one would keep the host busy
while torch.get_num_threads() == 1:
    fused.gate(x)
"""


def sizes_over_time(most, free_cores_by_interval, other_waiting=0.0, unusable_cores=0):
    team, sizes = Team(most, most), []
    for free_cores in free_cores_by_interval:
        sizes.append(team.size)
        num_idle = max(free_cores - team.size, 0) + unusable_cores
        team = team.after(0.1, max(team.size - free_cores, 0) + other_waiting, num_idle)
    return sizes


@pytest.mark.parametrize("most", [2, 32])
def test_a_team_stays_whole_beside_the_api_server_and_its_bursts(most):
    assert set(sizes_over_time(most, [most] * 100, other_waiting=0.3)) == {most}
    assert set(sizes_over_time(most, [most, most / 2] * 50)) == {most}


@pytest.mark.parametrize("unusable_cores", [0, 60], ids=["busy host", "CPU quota"])
@pytest.mark.parametrize(("most", "free_cores", "size"), [(2, 1.5, 1), (8, 5, 5), (32, 20, 20)])
def test_a_team_shrinks_to_the_free_cores_and_grows_back(most, free_cores, size, unusable_cores):
    sizes = sizes_over_time(most, [free_cores] * 300 + [most] * 100, unusable_cores=unusable_cores)
    assert sizes[:300].count(size) > 280
    assert set(sizes[335:]) == {most}


def test_a_team_is_slow_to_try_again_while_no_core_is_idle():
    assert sizes_over_time(2, [1] * 30) == [2, *[1] * 29]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="this kernel doesn't count waits for a core")
def test_threads_that_wait_for_a_core_are_noticed():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    subprocess.run([sys.executable, "-c", CROWDED_THEN_ALONE], env=environment, check=True, timeout=120)
