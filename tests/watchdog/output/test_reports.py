"""Redaction, rendering and the report folder."""

import io
import json
import os
import zipfile
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from stallwatch.cli.display.verdict import verdict_screen
from stallwatch.watchdog.diagnosis.diagnose import diagnose
from stallwatch.watchdog.model.evidence import Evidence
from stallwatch.watchdog.model.options import OptionError
from stallwatch.watchdog.model.progress import Failure, Span
from stallwatch.watchdog.output.bundle import pack_bundle
from stallwatch.watchdog.output.sections import stack_groups
from stallwatch.watchdog.output.store import MAX_BUNDLES, MAX_RUNS, ReportStore
from stallwatch.watchdog.redaction.redact import redact_for
from support.evidence import IN_ALL_REDUCE, process, recorded, silent

SECRET = "Zq81x4471XbPw0rdNotReal9"
STALL = recorded("rank-skips-collective", "serving")


@pytest.mark.parametrize(
    "template",
    [
        "serve m --api-key {} --port 1",
        "serve m --api-key={}",
        "['--hf-token', '{}']",
        "api_key='{}', dtype='auto'",
        "api_key=['{}']",
        '{{"apiKey": "{}"}}',
        '{{\\"password\\": \\"{}\\"}}',
        "HF_TOKEN={} python x.py",
        "AWS_SECRET_ACCESS_KEY: {}",
        "Authorization: Bearer {}",
        "authorization: Basic {}",
        "http://me:{}@proxy:3128",
        "http://me:p@{}@proxy:3128",
        "https://{}@example.com/repo.git",
        "https://cdn/file?X-Amz-Signature={}&x=1",
        "a bare hf_{} token",
        "a bare sk-{} key",
    ],
)
def test_secrets_are_removed_in_any_spelling(template):
    assert SECRET not in redact_for(template.format(SECRET))


@pytest.mark.parametrize(
    "text",
    ["--max-num-batched-tokens 8192 --tokenizer gpt2", "max_tokens=16, api_key=None", "http://127.0.0.1:80/a@b"],
)
def test_what_only_resembles_a_secret_stays(text):
    assert redact_for(text) == text


def test_redaction_reaches_every_part_of_the_evidence():
    rank = process(0, [f"load /home/{SECRET}/job.py"], settings={"NCCL_AUTH_KEY": "short"})
    evidence = silent("serving", rank, logs={"out": [f"got {SECRET}"]}, gaps={SECRET: SECRET})
    cleaned = repr(redact_for(evidence, {"MY_PASSWORD": SECRET, "USE_TOKEN": "1", "HOME": "/home/job.py"}))
    assert SECRET not in cleaned and "short" not in cleaned
    assert "/home/[redacted]/job.py" in cleaned and "serving" in cleaned


def test_a_secret_that_is_named_once_is_removed_everywhere():
    assert redact_for([f"bad request {SECRET}", f"--api-key {SECRET}"]) == [
        "bad request [redacted]",
        "--api-key [redacted]",
    ]


def test_text_from_the_job_stays_text_everywhere():
    nasty = "<script>x</script> [bold]y[/bold] ![z](http://h/i) | \x1b[2J\n```\n# heading"
    evidence = Evidence(
        "dead",
        nasty,
        [process(0, stage=nasty)],
        timeline=[Span(0, nasty, 0, None)],
        failure=Failure(nasty, nasty, 0),
        logs={nasty: [nasty]},
        gaps={"stacks": nasty},
    )
    report = diagnose(evidence)
    bundle = zipfile.ZipFile(io.BytesIO(pack_bundle(report, evidence)))
    markdown = MarkdownIt("commonmark").enable("table").render(bundle.read("report.md").decode())
    for page in (markdown, bundle.read("report.html").decode()):
        assert "&lt;script&gt;" in page
        assert "<script" not in page and "<img" not in page and page.count("<h1") == 1
    console = Console(file=io.StringIO(), width=200)
    console.print(verdict_screen(report, evidence))
    assert "[bold]y[/bold]" in console.file.getvalue() and "\x1b" not in console.file.getvalue()


def test_among_many_ranks_the_odd_one_is_on_top_and_the_verdict_fits_a_screen():
    evidence = silent("serving", *(process(n) if n == 41 else process(n, IN_ALL_REDUCE, cpu=99) for n in range(64)))
    report = diagnose(evidence)
    assert [group.title for group in stack_groups(report, evidence)] == [
        "rank 41",
        "rank 0, rank 1, rank 2, rank 3, rank 4, rank 5, rank 6, rank 7 and 55 more, waiting in a collective",
    ]
    assert len(Console(width=80).render_lines(verdict_screen(report, evidence))) <= 24


def save_incident(store):
    report = replace(diagnose(STALL), bundle=store.new_bundle_name())
    store.save_incident(report, STALL)
    store.close()
    return report


def test_the_folder_keeps_the_newest_bundles_private_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "stallwatch-mine.zip").touch()
    store = ReportStore(tmp_path)
    names = [save_incident(store).bundle for _ in range(MAX_BUNDLES + 2)]
    assert {path.name for path in tmp_path.iterdir()} == {*names[2:], "report.json", "stallwatch-mine.zip"}
    assert json.loads((tmp_path / "report.json").read_text())["bundle"] == names[-1]
    assert (tmp_path / names[-1]).stat().st_mode & 0o777 == 0o600


def test_the_default_folder_is_new_for_each_run_and_old_runs_are_pruned(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    live = tmp_path / "stallwatch" / f"20010101-000000-{os.getpid()}"
    for folder in [live, *(live.with_name(f"20020101-{n:06}-99999999") for n in range(MAX_RUNS + 3))]:
        folder.mkdir(parents=True)
        (folder / "report.json").touch()
    assert ReportStore(None).folder.parent == live.parent
    assert live.exists() and len(list(live.parent.iterdir())) == MAX_RUNS + 1


def test_a_folder_that_cannot_be_written_is_refused_at_the_start_and_survived_later(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OptionError, match="--report-dir"):
        ReportStore(tmp_path / "file" / "reports")
    store = ReportStore(tmp_path / "reports")
    store.folder.rmdir()
    assert store.save_incident(replace(diagnose(STALL), bundle="a.zip"), STALL)
