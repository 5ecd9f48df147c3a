"""Which remedies are tried, and in which order."""

from dataclasses import replace

import pytest

from stallwatch.probes.gpus import Gpu, Link
from stallwatch.probes.host import Host
from stallwatch.watchdog.diagnosis.causes import CATALOGUE
from stallwatch.watchdog.diagnosis.diagnose import diagnose
from stallwatch.watchdog.model.report import Fix
from stallwatch.watchdog.trials.candidates import candidates_for, is_allowed
from support.evidence import FORKED, IN_ALL_REDUCE, from_log, log_cases, process, silent

SANDBOXED = """INFO 05-06 07:08:09 pynccl.py:70] vLLM is using nccl==2.21.5
box:9:41 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read
box:9:44 [0] proxy.cc:1300 NCCL WARN Cuda failure 304 'OS call failed or operation not supported on this OS'
"""
HOST = Host(
    interfaces=["lo", "docker0", "eth1", "eth10", "down0"],
    addresses={"lo": "127.0.0.1/8", "docker0": "172.17.0.1/16", "eth1": "10.0.1.2/24", "eth10": "10.0.2.2/24"},
)


def settings_tried(evidence):
    return [fix.setting for fix in candidates_for(diagnose(evidence), evidence)]


def stuck_in_nccl(*paths, **settings):
    ranks = [process(rank, IN_ALL_REDUCE, settings=settings, facts={"backend": "nccl"}) for rank in (0, 1)]
    return silent("comm_init", *ranks, gpus=[Gpu(0, links=[Link(1, path) for path in paths])], engine="other")


def test_p2p_off_follows_what_is_cheaper_and_takes_the_engines_own_all_reduce_with_it():
    old = from_log(f"vLLM API server version 0.6.1\n{SANDBOXED}")
    assert settings_tried(old) == ["NCCL_CUMEM_ENABLE=0", "NCCL_P2P_DISABLE=1 --disable-custom-all-reduce"]
    assert "VLLM_ALLREDUCE_USE_FLASHINFER=0 VLLM_ALLREDUCE_USE_SYMM_MEM=0" in settings_tried(from_log(SANDBOXED))[1]
    assert settings_tried(replace(from_log(SANDBOXED), engine="stallwatch"))[1] == "NCCL_P2P_DISABLE=1"


@pytest.mark.parametrize(
    ("paths", "between"),
    [
        (["PHB"], []),
        (["NVLink"], ["NCCL_NVLS_ENABLE=0"]),
        (["NVLink", "PHB", "SYS"], ["NCCL_NVLS_ENABLE=0", "NCCL_P2P_LEVEL=PHB", "NCCL_P2P_LEVEL=NVL"]),
    ],
)
def test_only_settings_that_change_something_in_this_topology_are_tried(paths, between):
    assert settings_tried(stuck_in_nccl(*paths)) == ["NCCL_CUMEM_ENABLE=0", *between, "NCCL_P2P_DISABLE=1"]


def test_what_is_in_effect_is_not_tried():
    assert settings_tried(stuck_in_nccl("PHB", NCCL_CUMEM_ENABLE="0")) == ["NCCL_P2P_DISABLE=1"]


def test_each_usable_interface_is_tried_and_loopback_only_on_one_host():
    def values(variable, **more):
        evidence = silent("comm_init", process(0, IN_ALL_REDUCE, settings={variable: "down0", **more}), host=HOST)
        return [fix.env[variable] for fix in candidates_for(diagnose(evidence), evidence)]

    assert values("GLOO_SOCKET_IFNAME") == ["lo", "eth1", "eth10", "docker0", None]
    across = {"MASTER_ADDR": "10.0.1.1", "WORLD_SIZE": "2"}
    assert values("NCCL_SOCKET_IFNAME", **across) == ["=eth1", "eth10", "docker0", None]


@pytest.mark.parametrize(
    ("engine", "first"),
    [("stallwatch", ["--start-method spawn"]), ("vllm", ["VLLM_WORKER_MULTIPROC_METHOD=spawn"]), (None, [])],
)
def test_the_other_start_method_is_tried_where_the_engine_can_be_told(engine, first):
    stuck = silent("spawn", process(0, FORKED, wchan="futex_do_wait"), engine=engine)
    assert settings_tried(stuck) == [*first, "OMP_NUM_THREADS=1"]


def test_nothing_but_the_allow_list_is_ever_tried():
    assert not any(map(is_allowed, [Fix("", {"LD_PRELOAD": "x"}), Fix("", args=["--trust-remote-code"]), Fix("")]))
    found = {
        cause: settings_tried(replace(from_log(shown), engine="vllm")) for cause, (shown, _) in log_cases().items()
    }
    assert found["hub-unreachable"] == ["HF_HUB_OFFLINE=1"] and found["nccl-graph-deadlock"] == ["--enforce-eager"]
    assert found["stdin-prompt"] == found["kv-cache-too-small"] == found["jit-lock-stale"] == []
    assert not any(found[cause] for cause in found if CATALOGUE[cause].action == "wait")
