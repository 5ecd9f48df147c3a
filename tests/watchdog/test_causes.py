from dataclasses import replace
from pathlib import Path

import pytest

from stallwatch.probes.hub_cache import HeldLock, HubCache
from stallwatch.watchdog.causes import CATALOGUE
from stallwatch.watchdog.diagnosis import diagnose
from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.progress import Failure
from stallwatch.watchdog.render.catalogue import catalogue_page
from support.evidence import (
    FIXTURES,
    FORKED,
    IN_ALL_REDUCE,
    IN_HUB,
    IN_LOCK,
    gpu,
    process,
    recorded,
    recorded_rank,
    silent,
)

WAITING = process(0, IN_ALL_REDUCE, cpu=200)
HELD = HubCache([HeldLock("/cache/.locks/a.lock", 777, "python other.py")], {})


def crash(traceback="", **failure):
    return Evidence("dead", "serving", [WAITING, process(1)], failure=Failure("It failed.", traceback, 1, **failure))


def all_in_first_collective(**settings):
    """No P2P fault can be made on one card, but a rank that waits in its first collective was recorded."""
    hang = "rank-late-to-first-collective"
    return silent("comm_init", *(recorded_rank(hang, 0, as_rank=rank, settings=settings) for rank in (0, 1)))


FIRING_AND_NEAR_MISS = {
    "process-stopped": (
        Evidence("stopped", "serving", [WAITING, process(1, IN_ALL_REDUCE, stopped_s=3)]),
        silent("serving", WAITING, process(1)),
    ),
    "worker-crashed": (crash(exit_code=-11), crash(is_bad_input=True)),
    "fork-after-cuda": (
        crash((FIXTURES / "fork_after_cuda.txt").read_text()),
        crash("RuntimeError: CUDA driver initialization failed"),
    ),
    "fork-thread-deadlock": (
        silent("weight_load", WAITING, process(1, FORKED, wchan="futex_do_wait")),
        silent("weight_load", WAITING, process(1, FORKED, wchan="hrtimer_nanosleep")),
    ),
    "hub-lock-held": (
        silent("download", process(None, IN_LOCK), hub_cache=HELD),
        silent("download", process(None, IN_HUB), hub_cache=HELD),
    ),
    "download-stalled": (silent("download", process(None, IN_HUB)), silent("download", process(None, IN_LOCK))),
    "rank-stuck-elsewhere": (recorded("rank-skips-collective", "serving"), recorded("collective-mismatch", "serving")),
    "p2p-broken": (all_in_first_collective(), recorded("rank-late-to-first-collective", "comm_init")),
    "engine-step-stall": (silent("serving", process(0)), silent("warmup", process(0))),
}


@pytest.mark.parametrize("cause", CATALOGUE)
def test_each_cause_comes_first_on_its_case_and_is_absent_from_a_near_miss(cause):
    firing, near_miss = FIRING_AND_NEAR_MISS[cause]
    finding = diagnose(firing).findings[0]
    assert finding.cause == cause
    assert finding.evidence and finding.fixes and finding.confidence != "possible"
    assert CATALOGUE[cause].match(near_miss) is None


@pytest.mark.parametrize(
    ("hang", "stage"),
    [
        ("rank-missing-at-rendezvous", "rendezvous"),
        ("rank-late-to-first-collective", "comm_init"),
        ("rank-skips-collective", "serving"),
    ],
)
def test_in_recorded_nccl_hangs_the_sleeping_rank_is_named_not_the_spinning_one(hang, stage):
    report = diagnose(recorded(hang, stage))
    assert (report.verdict, report.stage, [culprit.rank for culprit in report.culprits]) == ("stalled", stage, [1])
    assert [finding.cause for finding in report.findings] == ["rank-stuck-elsewhere"]


def test_p2p_is_suggested_off_only_where_it_is_on():
    report = diagnose(all_in_first_collective())
    assert (report.verdict, report.findings[0].fixes[0].env) == ("stalled", {"NCCL_P2P_DISABLE": "1"})
    assert diagnose(all_in_first_collective(NCCL_P2P_DISABLE="1")).findings == []
    assert diagnose(silent("comm_init", WAITING, process(1, IN_ALL_REDUCE))).findings == []  # gloo


def test_both_fork_causes_suggest_spawn():
    for cause in ("fork-after-cuda", "fork-thread-deadlock"):
        assert diagnose(FIRING_AND_NEAR_MISS[cause][0]).findings[0].fixes[0].args == ["--start-method", "spawn"]


def test_a_rank_that_may_be_computing_is_unknown_unless_its_gpu_only_spins():
    busy = process(0, cpu=100, facts={"gpu_uuid": "GPU-0"})
    assert diagnose(silent("serving", busy, gpus=[gpu(99, 24)])).verdict == "unknown"
    assert diagnose(silent("serving", busy, gpus=[gpu(100, 0)])).verdict == "stalled"


def test_a_lock_whose_holder_is_out_of_sight_is_only_likely():
    assert diagnose(silent("download", process(None, IN_LOCK))).findings[0].confidence == "likely"


def test_a_rule_that_raises_costs_only_its_own_finding(monkeypatch):
    monkeypatch.setitem(CATALOGUE, "p2p-broken", replace(CATALOGUE["p2p-broken"], match=lambda _: 1 / 0))
    report = diagnose(recorded("rank-skips-collective", "serving"))
    assert report.findings[0].cause == "rank-stuck-elsewhere"
    assert "p2p-broken (ZeroDivisionError" in report.summary


def test_the_docs_page_is_the_catalogue():
    """Rewrite it with `stallwatch explain --markdown > docs/causes.md`."""
    assert (Path(__file__).parents[2] / "docs/causes.md").read_text() == catalogue_page()
