"""Where ranks split, from the records and the dumps of real gloo jobs."""

import json
import os
import pickle
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stallwatch.cli.main import app
from stallwatch.probes.collective_record import RankRecord, Rpcs
from stallwatch.probes.records import load
from stallwatch.probes.saved_records import read_records
from stallwatch.watchdog.collect.disclosure.gate import disclose
from stallwatch.watchdog.collect.merging import merge_bundles
from stallwatch.watchdog.collect.records import lined_up
from stallwatch.watchdog.diagnosis.diagnose import diagnose
from stallwatch.watchdog.output.html import render_html
from support import rank_programs
from support.catalogue import assert_needs_no_catalogue
from support.evidence import IN_ALL_REDUCE, IN_OWN_CODE, process, silent
from support.rank_programs import line_of
from support.server import PATIENCE_S
from support.timed_ranks import TimedRanks

# The odd rank, the step, the branch, and the call that was made or left out.
SPLITS = {
    "extra_call_pairs_off_silently": (2, 3, "nan branch", "nan call"),
    "one_of_two_skips_a_step": (0, 5, "empty batch", "skipped call"),
    "ddp_with_a_barrier_on_one_rank": (1, 6, "save branch", "save barrier"),
    "fsdp_skips_a_layer": (1, 5, "layer drop", "dropped layer"),
    "generation_ends_early": (0, 5, "end of text", "next token"),
    "others_return_early": (0, 5, "only the first rank", "gathered weights"),
    "stage_sends_once_more": (0, 4, "flush branch", "flush call"),
    "uneven_shards": (1, 5, "shard loop", "helper"),
    "longer_shard": (2, 6, "long loop", "helper"),
    "swallowed_error_shows_at_the_evaluation": (1, 6, "swallowed", "tried call"),
    "pipeline_calls_another_group": (3, 5, "flag branch", "flag call"),
    "stage_has_nothing_to_report": (1, 5, "losses loop", "losses call"),
    "stage_drops_a_microbatch": (1, 4, "dropped part", "dropped send"),
    "stage_sends_no_gradient": (1, 5, "no gradient", "gradient send"),
    "callback_sets_a_flag": (0, 4, "flag set", "flag set"),
    "subgroup_skip_pairs_off_line_for_line": (3, 4, "idle expert", "expert call"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"PYTHONPATH": str(Path(rank_programs.__file__).parents[1])}
    command = [sys.executable, "-m", rank_programs.__name__, folder]
    subprocess.run(command, env=environment, check=True, timeout=2 * PATIENCE_S)
    return folder


def records_of(runs, name):
    return load(list[RankRecord], json.loads((runs / f"{name}.json").read_text()))


def hung(records, elsewhere=()):
    stacks = {record.rank: IN_OWN_CODE if record.rank in elsewhere else IN_ALL_REDUCE for record in records}
    return lined_up(silent(None, *map(process, stacks, stacks.values()), records=records, source="watch"))


def culprits_of(report):
    return [culprit.rank for culprit in report.culprits]


@pytest.mark.parametrize("name", SPLITS)
def test_the_rank_the_step_and_the_lines_are_named(runs, name):
    rank, step, branch, call = SPLITS[name]
    report = diagnose(evidence := hung(records_of(runs, name)))
    assert (report.verdict, report.findings[0].cause, culprits_of(report)) == ("stalled", "collective-mismatch", [rank])
    assert (report.split.ranks, report.split.step) == ([rank], step)
    assert report.split.may_be_earlier == any(word in name for word in ("shard", "swallowed", "nothing_to_report"))
    assert {line_of(branch), line_of(call)} <= {link.line for link in report.wait_chain}
    assert_needs_no_catalogue(evidence)


def test_a_split_that_paired_off_silently_reads_as_a_sentence_and_is_drawn(runs):
    report, evidence = disclose(hung(records_of(runs, "extra_call_pairs_off_silently")), False)
    call = f"all_reduce at rank_programs.py:{line_of('nan call')}"
    assert f"Rank 2 split from ranks 0, 1, 3 at step 3: it called {call}, under `if now(step == 3" in report.summary
    assert any("went on until step 11" in fact for fact in report.findings[0].evidence)
    (row,) = (row for row in render_html(report, evidence).split("<tr>") if 'td class="split"' in row)
    assert row.startswith('<th scope="row">rank 2</th>') and row.partition('"split"')[0].count('"together"') == 3


def test_a_whole_step_that_was_left_out_is_dated_by_the_delay_that_it_caused():
    job = TimedRanks(3)
    for step in range(30):
        for rank in range(3):
            job.work(rank, 200 if (rank, step) == (1, 17) else 100 + (step * rank) % 7)
        job.all_reduce(line=10)
    for rank, (operation, line) in enumerate([("all_reduce", 10), ("barrier", 20), ("all_reduce", 10)]):
        job.call(rank, ("collective", "0", (0, 1, 2)), operation, line)
    assert "Rank 1 split from ranks 0, 2 by step 29, probably at step 17:" in diagnose(hung(job.records())).summary


def workers_in_a_weight_sync(steps_since_the_last, rpcs_of_the_idle_one):
    """Both have synced after every four steps. Now rank 1 does so alone, in RPC 50."""
    job = TimedRanks(2)
    for num_steps in (4, 4, 4, steps_since_the_last):
        job.all_reduce(line=30)
        for _ in range(num_steps):
            job.all_reduce(line=10)
    job.call(1, ("collective", "0", (0, 1)), "all_reduce", line=30)
    rpcs = Rpcs([0, 1], rpcs_of_the_idle_one, rpcs_of_the_idle_one), Rpcs([0, 1], 50, 49)
    return hung([replace(record, rpcs=own) for record, own in zip(job.records(), rpcs, strict=True)], elsewhere=[0])


@pytest.mark.parametrize(("steps_since_the_last", "odd_rank"), [(4, 0), (2, 1)])
def test_of_two_workers_in_one_rpc_the_odd_one_has_left_its_pattern(steps_since_the_last, odd_rank):
    report = diagnose(workers_in_a_weight_sync(steps_since_the_last, rpcs_of_the_idle_one=50))
    assert (report.findings[0].cause, culprits_of(report)) == ("collective-mismatch", [odd_rank])
    assert "all_reduce at train.py:30" in report.summary and "returned from the engine's RPC" in report.summary


def test_a_worker_that_never_got_the_rpc_is_behind_and_has_not_split():
    evidence = workers_in_a_weight_sync(steps_since_the_last=4, rpcs_of_the_idle_one=49)
    assert (evidence.split, evidence.lineup.laggards) == (None, [0])


def test_shapes_are_shown_where_only_they_differ(runs):
    report = diagnose(hung(records_of(runs, "shapes_differ")))
    assert (culprits_of(report), report.split.step) == ([1], 4)
    assert "broadcast on [9] Float" in report.summary and "broadcast on [4] Float" in report.summary


@pytest.mark.parametrize(("name", "rank"), [("chain_ends_at_a_sleeper", 0), ("roles_differ_by_design", 2)])
def test_a_rank_that_is_only_elsewhere_has_not_split(runs, name, rank):
    report = diagnose(hung(records_of(runs, name), elsewhere=[rank]))
    assert (report.split, culprits_of(report), report.findings[0].cause) == (None, [rank], "rank-stuck-elsewhere")


def test_the_chain_passes_through_an_innocent_waiter(runs):
    stages = [process(0), *(process(rank, [*IN_ALL_REDUCE, f"stage_{rank} /srv/job.py"]) for rank in (1, 2))]
    report = diagnose(lined_up(silent(None, *stages, records=records_of(runs, "chain_ends_at_a_sleeper"))))
    assert [(link.depth, link.pid) for link in report.wait_chain] == [(0, 102), (1, 101), (2, 100)]


def test_the_bundles_of_two_hosts_are_lined_up(runs):
    records = records_of(runs, "pipeline_calls_another_group")
    hosts = {"a.zip": disclose(hung(records[:2]), False)[1], "b.zip": disclose(hung(records[2:]), False)[1]}
    report = diagnose(merge_bundles(hosts))
    assert (culprits_of(report), report.split.line) == ([3], line_of("flag call"))


def test_a_record_that_may_be_old_does_not_make_its_rank_the_one_behind(runs):
    first, *others = records_of(runs, "roles_differ_by_design")
    streams = [replace(own, calls=own.calls[:-6], times_us=own.times_us[:-6]) for own in first.streams]
    lineup = hung([replace(first, streams=streams, is_current=False), *others], elsewhere=[2]).lineup
    assert (lineup.laggards, lineup.split) == ([2], None)


def test_what_an_earlier_run_has_left_does_not_explain_this_hang(runs):
    folder = runs / "uneven_shards"
    assert diagnose(lined_up(silent(None, process(None), records=records_of(runs, folder.name)))).split is None
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as successor:
        assert [saved.record.rank for saved in read_records(folder, {successor.pid: 1})] == [0, 2]


@pytest.fixture
def dumps(runs, tmp_path):
    """A folder with the very bytes that torch has dumped on each rank."""
    for path in (runs / "extra_call_pairs_off_silently/ranks").glob("[0-9]*[0-9]"):
        saved = pickle.loads(zlib.decompress(path.read_bytes()))
        (tmp_path / f"trace_{saved['rank']}").write_bytes(saved["dumps"][0])
    return tmp_path


def run_diagnose(folder):
    return CliRunner().invoke(app, ["diagnose", "--log", str(folder), "--json", "-o", str(folder / "out.zip")])


def test_a_folder_of_dumps_gives_the_same_answer(runs, dumps):
    result = run_diagnose(dumps)
    report, live = json.loads(result.stdout), diagnose(hung(records_of(runs, "extra_call_pairs_off_silently")))
    assert (result.exit_code, report["verdict"], report["culprits"][0]["rank"]) == (1, "stalled", 2)
    assert report["split"] == {**vars(live.split), "branch": report["split"]["branch"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dumps_may_be_json(dumps, encoding):
    for path in list(dumps.iterdir()):
        text = json.dumps(pickle.loads(path.read_bytes()), indent=1).replace("\n", "\r\n")
        path.with_suffix(".json").write_text(text, encoding)
        path.unlink()
    assert json.loads(run_diagnose(dumps).stdout)["split"]["line"] == line_of("nan call")


def test_a_pickle_runs_no_code_and_a_bad_dump_costs_only_its_own_rank(dumps):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(dumps / "ran"),)

    (dumps / "trace_4").write_bytes(pickle.dumps({"pg_config": {}, "entries": Hostile()}))
    (dumps / "trace_0").write_bytes((dumps / "trace_0").read_bytes()[:-200])
    report = json.loads(run_diagnose(dumps).stdout)
    assert not (dumps / "ran").exists()
    assert (report["split"]["ranks"], report["split"]["peers"]) == ([2], [1, 3])


@pytest.mark.parametrize(("name", "message"), [("old_trace_2", "dumps of one run"), ("trace", "unknown rank")])
def test_a_dump_whose_rank_is_ambiguous_is_refused(dumps, name, message):
    (dumps / name).write_bytes((dumps / "trace_1").read_bytes())
    result = run_diagnose(dumps)
    assert result.exit_code == 2 and message in " ".join(result.stderr.split())
