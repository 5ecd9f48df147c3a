"""Wires `diagnose` to its sources of evidence, and its report to the terminal."""

from __future__ import annotations

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import typer
from rich.console import Console

from stallwatch.cli.display.verdict import bundle_line, plain, print_unpadded, verdict_screen, wide_console
from stallwatch.cli.errors import refuse
from stallwatch.probes.deadline import Unavailable
from stallwatch.probes.procfs import command_of
from stallwatch.probes.tree import find_inference_jobs
from stallwatch.watchdog.bundles import anonymize as anonymizing
from stallwatch.watchdog.bundles.bundle import UnusableBundle, pack_bundle, read_bundle
from stallwatch.watchdog.bundles.redact import redact_for
from stallwatch.watchdog.bundles.store import bundle_name, new_run_folder, write_privately
from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.hosts.merging import Unmergeable, merge_bundles
from stallwatch.watchdog.judging.conclusion import conclude
from stallwatch.watchdog.logs.decoding import UnusableLog
from stallwatch.watchdog.logs.reading import evidence_from_logs, read_log
from stallwatch.watchdog.looking.visit import visit_host, visit_job
from stallwatch.watchdog.render.sections import attempt_line
from stallwatch.watchdog.trials.trial import Deadline
from stallwatch.watchdog.trials.verify import verify

_EXIT_STATUS = {"ready": 0, "progressing": 0, "stalled": 1, "crashed": 1, "unknown": 3}


def from_logs(names: list[str]) -> Evidence:
    logs, complaints = {}, {}
    for name in names:
        source = "standard input" if name == "-" else os.fsencode(name).decode(errors="replace")
        try:
            with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
                logs[source] = read_log(file)
        except UnusableLog as error:
            complaints[f"log {source}"] = f"{source} {error}"
        except OSError as error:
            refuse(f"Can't read {source} ({error.strerror}). Name a log file.")
    if not logs:  # among several, a rank that printed nothing is a fact
        refuse(next(iter(complaints.values())))
    return redact_for(replace(evidence_from_logs(logs), gaps=complaints))


def from_bundle(names: list[str]) -> Evidence:
    bundles = {name: _read_bundle(name) for name in names}
    try:
        return redact_for(merge_bundles(bundles) if len(bundles) > 1 else bundles[names[0]])
    except Unmergeable as error:
        refuse(error)


def _read_bundle(name: str) -> Evidence:
    try:
        return read_bundle(Path(name))
    except UnusableBundle as error:
        refuse(f"{name} {error}")
    except OSError as error:
        refuse(f"Can't read {name} ({error.strerror}). Name a bundle's zip file.")


def from_machine(pid: int | None, duration_s: float) -> Evidence:
    if sys.platform != "linux":
        refuse("Looking at a running job needs Linux. Use --log or --bundle here.")
    if pid is None:
        jobs = find_inference_jobs()
        if not jobs:
            return visit_host()
        if len(jobs) > 1:
            listed = "".join(f"\n  --pid {each}  {redact_for(command_of(each))[:100]}" for each in jobs)
            refuse(f"{len(jobs)} inference jobs are running. Choose one:{listed}")
        pid = jobs[0]
    typer.echo(f"stallwatch: Watching pid {pid} for {duration_s:g} s.", err=True)
    try:
        return visit_job(pid, duration_s)
    except Unavailable as error:
        refuse(f"{error}. Use a pid as `ps` shows it here; if the job has ended, use --log.")


def with_trials(evidence: Evidence, timeout_s: float, stall_after_s: float | None, force: bool) -> Evidence:
    console, deadline = wide_console(stderr=True), Deadline(timeout_s)

    def say(text: str) -> None:
        console.print(plain(f"stallwatch: {text}"), soft_wrap=True)

    for number in (signal.SIGINT, signal.SIGTERM):  # the verdict so far is still worth having
        signal.signal(number, lambda *_: deadline.cut_short("it was interrupted"))
    say("Trying the fixes beside the job.")
    evidence = verify(evidence, deadline, stall_after_s, force, lambda each: say(redact_for(attempt_line(each))))
    if not evidence.attempts:
        say("No trial bears on this verdict, so nothing was tried.")
    return evidence


def check_output(output: Path, inputs: list[str]) -> None:
    if output.is_dir() or not output.absolute().parent.is_dir():
        refuse(f"Can't write the bundle to {output}. Name a file in a folder that exists.")
    if output.exists() and (
        not output.is_file() or any(Path(each).exists() and output.samefile(each) for each in inputs)
    ):
        refuse(f"The bundle would replace {output}. Use another --output.")


def deliver(evidence: Evidence, output: Path | None, as_json: bool, anonymize: bool) -> int:
    """Returns the exit status. The verdict comes even if the bundle can't be written."""
    evidence = anonymizing.anonymize(evidence) if anonymize else evidence
    report = conclude(evidence)
    try:
        path = output or new_run_folder() / bundle_name(1)
        report = replace(report, bundle=path.name)
        write_privately(path, pack_bundle(report, evidence))
        whereabouts = str(path)
    except OSError as error:
        report, whereabouts = replace(report, bundle=None), f"not written ({error.strerror}); use another --output"
    console: Console = wide_console(stderr=as_json)
    print_unpadded(console, verdict_screen(report, evidence))
    console.print(bundle_line(whereabouts), soft_wrap=True)
    if as_json:
        sys.stdout.write(report.to_json())
    return _EXIT_STATUS[report.verdict]
