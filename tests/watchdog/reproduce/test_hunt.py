"""The steps of `reproduce` against a scripted server, which hangs by a rule. `test_command.py` has real ones."""

import itertools
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from stallwatch.probes.stacks import Frame, ThreadStack
from stallwatch.watchdog.diagnosis.diagnose import diagnose
from stallwatch.watchdog.model.options import OptionError, StallTimeouts
from stallwatch.watchdog.output.bundle import pack_bundle
from stallwatch.watchdog.reproduce import bench as benches
from stallwatch.watchdog.reproduce import journal as journals
from stallwatch.watchdog.reproduce.batch import parse_batch
from stallwatch.watchdog.reproduce.fault import Fault, Place
from stallwatch.watchdog.reproduce.handover import Handover
from stallwatch.watchdog.reproduce.hunt import Case, Findings, Hunt
from stallwatch.watchdog.reproduce.job import Job
from stallwatch.watchdog.reproduce.pacing import turns_of
from stallwatch.watchdog.reproduce.server import Incident, OutOfTime
from stallwatch.watchdog.trials.settings import command_with, environment_with
from stallwatch.watchdog.trials.trial import Deadline, TrialContext
from support.evidence import process, silent

EVIDENCE = silent("serving", process(0))
BUNDLE = pack_bundle(diagnose(EVIDENCE), EVIDENCE)
COMMAND = ["MODE=fast", sys.executable, "server.py", "--port", "0", "--a", "--b", "--c", "--size", "4"]
PRIVATE = "zqxjvkwpfm"


def fault_in(function, at_start=False):
    places = [Place("server.py", function)]
    return Fault(f"a hang in {function}", False, at_start, ends=places, chain=places)


def lines_of(count):
    bodies = ({"prompt": f"{PRIVATE} " + "x" * number, "max_tokens": 9, "seed": number} for number in range(count))
    return [json.dumps({"url": "/v1/completions", "body": body}, separators=(" ,", ":")) for body in bodies]


def seed(request):
    return request.fields.get("seed")


@pytest.fixture
def hunt(tmp_path, monkeypatch):
    """`rule(server, request, others that are open)` returns a function to hang in, an ending, or None for an answer."""

    def run(
        rule, lines=(), hangs_at_start=lambda server: False, max_starts=1000, wanted=None, works_for=1000, flags=()
    ):
        starts = []

        class Server:
            url, exit_status, is_ready = "http://127.0.0.1:9", None, False

            def __init__(self, job, fixes, *_):
                if len(starts) == max_starts:
                    raise OutOfTime
                starts.append(self)
                self.fixes, self.seen = list(fixes), []
                self.flags, self.environment = (
                    command_with(fixes, job.command),
                    environment_with(fixes, job.environment),
                )

            def await_start(self):
                if len(starts) > works_for:
                    return None
                self.is_ready = not hangs_at_start(self)
                return None if self.is_ready else Incident(fault_in("load", at_start=True), BUNDLE)

            def replay(self, requests):
                replay = SimpleNamespace(endings=["unsent"] * len(requests), statuses={400})
                for place, (request, turn) in enumerate(zip(requests, turns_of(requests), strict=True)):
                    result = rule(self, request, [requests[other] for other in turn.overlapped])
                    self.seen.append(request)
                    replay.endings[place] = result or ("cancelled" if request.timing.is_cancelled else "answered")
                    if result not in (None, "refused"):
                        for stuck in (place, *turn.overlapped):
                            replay.endings[stuck] = "open"
                        return replay, Incident(fault_in(result), BUNDLE)
                return replay, None

            def last_words(self):
                return "The disk is full."

            __enter__, __exit__ = (lambda self: self), (lambda *_: None)

        clock = SimpleNamespace(monotonic=lambda: sum(60 + len(server.seen) for server in starts))
        monkeypatch.setattr(benches, "time", clock)
        monkeypatch.setattr(benches, "Server", Server)
        case, found = Case(Job.parse([*COMMAND, *flags], {}, []), tmp_path, requests=parse_batch(lines, "")), Findings()
        with journals.opened(tmp_path, "the same") as journal:
            journal.faults += [fault_in(wanted)] if wanted else []
            context = TrialContext(Deadline(1000), StallTimeouts(1))
            with benches.Bench(case.job, context, tmp_path, journal, lambda _: None) as bench:
                Hunt(case, bench, found, lambda _: None).run()
            (handover := Handover(case, journal, found, 1)).write()
        cure = handover.cure and handover.cure.setting
        return SimpleNamespace(**vars(found), cure=cure, num_starts=len(starts), said=" ".join(handover.sentences()))

    return run


def long_prompts_hang_with_b(server, request, _):
    return "step" if len(request.fields["prompt"]) >= 50 and "--b" in server.flags else None


def test_one_request_is_found_with_few_starts_and_handed_over_as_it_was_given(hunt, tmp_path):
    lines = lines_of(60)
    found = hunt(long_prompts_hang_with_b, lines)
    assert (found.cure, found.is_minimal) == ("no --b", True) and found.num_starts < 20
    assert (tmp_path / "requests.jsonl").read_text() == lines[39] + "\n"
    assert found.smallest[0].fields == {"prompt": json.loads(lines[39])["body"]["prompt"], "max_tokens": 1}
    assert not any(PRIVATE in (tmp_path / name).read_text() for name in ("issue.md", "report.json", "journal.json"))
    marks = {
        fix["without"][0]: fix["verified"]
        for fix in json.loads((tmp_path / "report.json").read_text())["findings"][0]["fixes"]
        if fix["without"]
    }
    assert marks == {"--b": True, "--a": False}


def test_two_requests_that_meet_need_two_flags_gone(hunt):
    def rule(server, request, others):
        meets = seed(request) == 22 and 20 in map(seed, others)
        return "step" if meets and {"--a", "--c"} & set(server.flags) else None

    found = hunt(rule, lines_of(40))
    assert (list(map(seed, found.fewest)), found.cure) == ([20, 22], "no --a no --c")


@pytest.mark.parametrize(("causes", "cure"), [(["--port"], "--max-batch 1"), (["--a", "--c"], "no --a no --c")])
def test_requests_that_meet_are_kept_apart_only_if_nothing_milder_cures(hunt, causes, cure):
    def rule(server, request, others):
        meets = seed(request) == 22 and 20 in map(seed, others) and server.flags[-2:] != ["--max-batch", "1"]
        return "step" if meets and set(causes) & set(server.flags) else None

    assert hunt(rule, lines_of(40), flags=["--max-batch", "8"]).cure == cure


def test_a_request_that_poisons_a_much_later_one_is_cured_by_a_variable(hunt):
    def rule(server, request, _):
        return "step" if seed(request) == 90 and 3 in map(seed, server.seen) and "MODE" in server.environment else None

    found = hunt(rule, lines_of(100))
    assert (list(map(seed, found.fewest)), found.cure) == ([3, 90], "unset MODE") and found.num_starts < 25


def test_a_cancellation_is_tried_although_a_batch_file_has_none(hunt):
    found = hunt(
        lambda server, *_: "step" if any(each.timing.is_cancelled for each in server.seen) else None, lines_of(9)
    )
    assert len(found.fewest) == 2 and found.fewest[0].timing.is_cancelled and "No cure among" in found.said


@pytest.mark.parametrize("num_given", [130, 40])
def test_the_hundredth_request_takes_a_hundred_and_few_starts(hunt, num_given):
    found = hunt(
        lambda server, *_: "step" if len(server.seen) == 99 and "--a" in server.flags else None, lines_of(num_given)
    )
    assert (len(found.fewest), found.is_minimal, found.cure) == (100, True, "no --a") and found.num_starts < 30


def test_a_change_that_refuses_the_requests_or_only_moves_the_limit_is_no_cure(hunt):
    def rule(server, request, _):
        if "--a" not in server.flags:
            return "refused"
        is_alone = not server.seen or seed(server.seen[-1]) == 5
        return "step" if seed(request) == 5 and ("--b" in server.flags or not is_alone) else None

    found = hunt(rule, lines_of(9))
    assert found.has_come and found.cure is None


def test_only_the_bundles_fault_counts(hunt):
    def rule(server, request, _):
        return {2: "elsewhere", 6: "step"}.get(seed(request))

    assert list(map(seed, hunt(rule, lines_of(9), wanted="step").fewest)) == [6]


def test_a_hang_that_does_not_come_is_reported_with_what_was_tried(hunt, tmp_path):
    found = hunt(lambda *_: None, lines_of(9))
    assert not found.has_come and "one at a time; up to 4 at a time; all at once; cancelled early" in found.said
    assert hunt(lambda *_: None, lines_of(9)).num_starts == found.num_starts  # and again, it tries for as long again
    assert not (tmp_path / "issue.md").exists()


def test_a_start_that_hangs_one_time_in_three_gets_many_clean_runs(hunt):
    count = itertools.count(1)
    found = hunt(lambda *_: None, hangs_at_start=lambda server: "--c" in server.flags and next(count) % 3 == 0)
    assert (found.cure, found.fewest) == ("no --c", []) and found.search.proofs[0].num_clean > 10


def test_an_interrupted_hunt_keeps_its_best_and_repeats_no_start(hunt, tmp_path):
    first = hunt(long_prompts_hang_with_b, lines_of(60), max_starts=6)
    assert (first.is_complete, first.cure, len(first.fewest)) == (False, None, 1) and "not verified" in first.said
    second = hunt(long_prompts_hang_with_b, lines_of(60))
    assert second.cure == "no --b" and hunt(long_prompts_hang_with_b, lines_of(60)).num_starts == 0
    for path in tmp_path.iterdir():
        path.unlink()
    assert hunt(long_prompts_hang_with_b, lines_of(60)).num_starts == first.num_starts + second.num_starts


def test_a_command_that_breaks_meanwhile_ends_the_hunt_and_refutes_no_cure(hunt):
    with pytest.raises(OptionError, match=r"(?s)no longer starts.*The disk is full"):
        hunt(long_prompts_hang_with_b, lines_of(60), works_for=3)
    assert hunt(long_prompts_hang_with_b, lines_of(60)).cure == "no --b"


def test_hangs_in_one_function_differ_by_line_and_caller_unless_it_loops():
    place = Place("server.py", "wait", 10, "lock.acquire()", "step")
    assert place.is_like(replace(place, line=12)) and place.is_like(Place("server.py", "wait"))
    assert not place.is_like(replace(place, line=12, source="queue.get()"))
    assert not place.is_like(replace(place, caller="load"))


def test_a_bystander_that_heads_the_likeliest_chain_does_not_make_it_another_fault():
    def fault_of(*functions):
        server = Frame("finish_request", "/lib/python3.11/socketserver.py", 1)
        main = ThreadStack("MainThread", [Frame("select", "/lib/python3.11/selectors.py", 1)])
        handlers = [ThreadStack(name, [Frame(name, "/srv/app.py", 9), server]) for name in functions]
        evidence = silent("serving", process(None, threads=[main, *handlers]))
        return Fault.of(diagnose(evidence), evidence)

    with_a_bystander = fault_of("tidy_up", "step")
    assert with_a_bystander.ends[0].function == "tidy_up"
    assert with_a_bystander.is_like(fault_of("step")) and not with_a_bystander.is_like(fault_of("load"))
