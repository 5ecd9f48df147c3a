"""The facts by which the wait graph settles a doubt or finds a culprit, each beside a case that lacks the fact."""

from dataclasses import replace

import pytest

from stallwatch.probes.gpus import Gpu
from stallwatch.probes.sockets import Connection
from stallwatch.probes.threads import ThreadState
from stallwatch.watchdog.diagnosis.diagnose import diagnose
from stallwatch.watchdog.engines.waits import AT_WORK, Wait
from stallwatch.watchdog.model.evidence import Evidence, Site
from support.catalogue import assert_needs_no_catalogue
from support.evidence import IN_ALL_REDUCE, IN_HUB, IN_OWN_CODE, gpu, process, silent


def answer(evidence):
    assert_needs_no_catalogue(evidence)
    report = diagnose(evidence)
    return report.verdict, [culprit.rank for culprit in report.culprits]


def with_a_timeout(stack, **more):
    rank = process(0, stack, is_in_reported_stage=True)
    polling = ThreadState(100, "python", "S", call="poll", timeout_s=600)
    return silent("download", replace(rank, state=replace(rank.state, threads=[polling]), **more))


def test_a_timeout_excuses_a_call_or_an_upload_but_not_a_download_that_gets_nothing():
    upload = Connection(1, "192.0.2.9:443", "established", 0, bytes_acked=1 << 30)
    assert answer(with_a_timeout(IN_HUB)) == ("stalled", [0])
    assert answer(with_a_timeout(IN_HUB, sockets=[upload]))[0] == "unknown"
    assert answer(with_a_timeout(["getresponse /lib/python3.12/http/client.py", *IN_OWN_CODE]))[0] == "unknown"


def test_a_gpu_that_hides_its_work_excuses_ranks_only_if_they_agree():
    def beside_two_in_all_reduce(operation):
        odd = process(2, [IN_ALL_REDUCE[0].replace("all_reduce", operation)])
        return silent("serving", process(0, IN_ALL_REDUCE), process(1, IN_ALL_REDUCE), odd, gpus=[gpu(96, None)])

    assert answer(beside_two_in_all_reduce("broadcast")) == ("stalled", [2])
    assert answer(beside_two_in_all_reduce("all_reduce")) == ("unknown", [])


def test_a_sleeper_is_the_culprit_also_if_its_peers_came_to_their_collective_by_different_lines():
    leader, follower = (process(rank, [*IN_ALL_REDUCE, f"loop_{rank} /srv/job.py"]) for rank in (0, 2))
    assert answer(silent("serving", leader, process(1), follower)) == ("stalled", [1])


@pytest.mark.parametrize(("seconds", "verdict"), [(5, "unknown"), (60, "stalled")])
def test_an_empty_queue_takes_a_long_look(seconds, verdict):
    consumer = process(0, ["wait /lib/python3.12/threading.py", "get /lib/python3.12/queue.py", *IN_OWN_CODE])
    assert answer(replace(silent(None, consumer, source="pid"), quiet_s=seconds))[0] == verdict


def test_a_short_look_proves_a_lost_event_only_if_the_stack_could_be_read():
    waiter = process(0, ["wait /lib/python3.12/threading.py", *IN_OWN_CODE])
    waiter = replace(waiter, state=replace(waiter.state, threads=[ThreadState(100, "python", "S", call="futex")]))
    looks = [replace(silent(None, seen, source="pid"), quiet_s=5) for seen in (waiter, replace(waiter, threads=[]))]
    assert [answer(look)[0] for look in looks] == ["stalled", "unknown"]


def test_a_rank_that_the_kernel_ended_is_the_culprit_and_not_those_that_followed():
    def dead(*exit_codes):
        ranks = [process(rank, is_dead=True, exit_code=code) for rank, code in enumerate(exit_codes)]
        return Evidence("dead", None, ranks)

    assert answer(dead(-15, -7)) == ("crashed", [1])
    assert answer(dead(1, -9)) == ("crashed", [0, 1])


@pytest.mark.parametrize(("is_lost", "ranks"), [(True, [1]), (False, [])])
def test_ranks_that_all_wait_are_held_up_by_the_host_that_lost_a_gpu(is_lost, ranks):
    waiting = [process(rank, IN_ALL_REDUCE, host=host) for rank, host in enumerate("ab")]
    sites = [Site("a", gpus=[Gpu(0)]), Site("b", gpus=[Gpu(0, gaps={"uuid": "GPU is lost"} if is_lost else {})])]
    assert answer(silent("serving", *waiting, sites=sites)) == ("stalled", ranks)


def test_the_kinds_of_wait_that_are_at_work_come_first():
    assert set(list(Wait)[: len(AT_WORK)]) == AT_WORK
