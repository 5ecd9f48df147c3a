"""The same log gives the same report, however it was saved."""

import functools
import json

import pytest

from stallwatch.watchdog.diagnosis.diagnose import diagnose
from support.evidence import FIXTURES, from_log, log_cases
from support.log_forms import FORMS

RECORDINGS = json.loads((FIXTURES / "vllm_recordings.json").read_text())
LOGS = {
    **{cause: shows for cause, (shows, _) in log_cases().items()},
    **{f"near miss of {cause}": near_miss for cause, (_, near_miss) in log_cases().items() if near_miss},
    **{name: "\n".join(recording["log"]) for name, recording in RECORDINGS.items()},
    "fork": (FIXTURES / "fork_after_cuda.txt").read_text(),
    "wrapped": "ValueError: Free memory on device cuda:0 (1.5/9.5 GiB) on startup\nis less than desired GPU memory",
}


def answer(content):
    report = diagnose(from_log(content))
    findings = [(each.cause, each.confidence) for each in report.findings]
    return report.verdict, report.stage, findings, [(each.rank, each.pid) for each in report.culprits]


@functools.cache
def plain_answers():
    return {name: answer(text) for name, text in LOGS.items()}


@pytest.mark.parametrize("form", FORMS)
def test_verdict_stage_causes_and_culprits_stay(form):
    assert {name: answer(FORMS[form](text)) for name, text in LOGS.items()} == plain_answers()


def test_files_that_were_joined_keep_their_first_lines():
    parts = ["starting\n", "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n"]
    assert answer(b"".join(part.encode("utf-8-sig") for part in parts))[3] == [(1, None)]


def test_json_escapes_do_not_hide_an_early_line():
    text = "[rank1]: <error>\tCUDA out of memory.\n" + "nothing of note\n" * 2000
    assert answer(FORMS["docker's json"](text)) == answer(text)
    assert answer(text)[2][0][0] == "cuda-oom"
