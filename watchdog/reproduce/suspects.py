"""The changes to try on a job that hangs, the likeliest first."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from stallwatch.probes.processes import is_relevant_variable
from stallwatch.probes.source import is_users
from stallwatch.watchdog.diagnosis.identity import job_of
from stallwatch.watchdog.engines import profile_of
from stallwatch.watchdog.model.evidence import Evidence
from stallwatch.watchdog.model.options import OptionError
from stallwatch.watchdog.model.report import Fix, Report
from stallwatch.watchdog.redaction.names import holds_secret
from stallwatch.watchdog.reproduce.guards import may_drop, may_set
from stallwatch.watchdog.reproduce.job import Job
from stallwatch.watchdog.trials.candidates import candidates_for, changed_by, distinct
from stallwatch.watchdog.trials.settings import ASSIGNMENT, split_at_flags

_QUOTED_NAME = re.compile(r"""["'$]\{?([A-Z][A-Z\d_]{2,})\b""")
_MAX_SOURCE_BYTES = 1 << 20
_CAPS_A_BATCH = re.compile(r"(batch(.size)?|seqs|concurren\w+|requests|parallel|slots)$")
_OPPOSITES = {"0": "1", "1": "0"}


def parse_change(text: str, summary: str = "") -> Fix:
    """Read flags, `NAME=value`, `NAME=` or `unset NAME`, and `no --flag`, in any mix."""
    try:
        words = shlex.split(text)
    except ValueError:
        words = []
    fix = Fix(summary or "The change that you named.")
    while words:
        word = words.pop(0)
        is_a_value = bool(fix.args) and fix.args[-1].startswith("-") and "=" not in fix.args[-1] and not word.isupper()
        if word == "no" and words and words[0].startswith("-") and not is_a_value:
            fix.without.append(words.pop(0))
        elif word == "unset" and words and not is_a_value:
            fix.env[words.pop(0)] = None
        elif (assignment := ASSIGNMENT.fullmatch(word)) and (not fix.args or assignment[1].isupper()):
            fix.env[assignment[1]] = assignment[2] or None
        elif fix.args or word.startswith("-"):
            fix.args.append(word)
        else:
            break
    else:
        if fix.setting:
            return fix
    raise OptionError(f"--try is {text!r}. Use flags, NAME=value, 'unset NAME' or 'no --flag', in one pair of quotes.")


def suspects_for(
    job: Job, report: Report, evidence: Evidence, good: Evidence | None, tries: Sequence[Fix]
) -> list[Fix]:
    """`report` and `evidence` are of the hang."""
    takes_flags = job.engine or len(split_at_flags(job.command)[-1][0]) > 2  # a script may pass its own on
    remedies = [fix if takes_flags else replace(fix, args=[]) for fix in candidates_for(report, evidence)]
    usual = [fix for fix in _usual_suspects(job, evidence) if takes_flags or not fix.args]
    differences = _differences(job, good) if good else []
    own_flags = [Fix(f"Leave out {name}.", without=[name]) for name in _droppable_flags(job)]
    fixes = [*differences, *remedies, *usual, *tries, *own_flags, *_own_variables(job, evidence)]
    return distinct(fix for fix in fixes if _changes(fix, job))


def ways_to_serve_one_at_a_time(job: Job) -> list[Fix]:
    """For a hang that takes requests which overlap."""
    own = (name for name, words in _flags_in(job.command).items() if _CAPS_A_BATCH.search(name) and _is_a_count(words))
    summary = "Serve one request at a time. That costs most of the throughput, so it is only a stopgap."
    fixes = (Fix(summary, args=[name, "1"]) for name in (profile_of(job.engine).batch_size_flag, *own) if name)
    return distinct(fix for fix in fixes if _changes(fix, job))


def spared_by(suspects: Sequence[Fix], job: Job) -> list[str]:
    """Return the command's own flags and variables that none of the suspects changes."""
    changed = {name for fix in suspects for name in changed_by(fix)}
    return [name for name in (*_flags_in(job.command), *job.own_variables) if name not in changed]


def variables_of(job: Job, evidence: Evidence | None) -> dict[str, str]:
    """Return those that may bear on the hang: the command's own, those that its code names, and the engines'."""
    named = {name for path in _sources_of(job, evidence) for name in _QUOTED_NAME.findall(_text_of(path))}
    names = [
        *job.own_variables,
        *(name for name in job.environment if name in named),
        *filter(is_relevant_variable, job.environment),
    ]
    values = {name: job.environment[name] for name in names if name in job.environment}
    return {name: value for name, value in values.items() if not holds_secret(name, value)}


def _usual_suspects(job: Job, evidence: Evidence) -> Iterator[Fix]:
    profile = profile_of(job.engine or evidence.engine)
    with_ranks = profile.suspects_with_ranks if len(evidence.workers) > 1 else {}
    for feature, settings in {**profile.usual_suspects, **with_ranks}.items():
        for setting in settings:
            yield parse_change(setting, f"Run without {feature}.")


def _own_variables(job: Job, evidence: Evidence) -> list[Fix]:
    variables = {name: value for name, value in variables_of(job, evidence).items() if may_drop(name)}
    if evidence.stage == "serving":  # the hub is done with by then
        variables = {name: value for name, value in variables.items() if not name.startswith("HF_")}
    unset = [Fix(f"Unset {name}.", {name: None}) for name in variables]
    switches = ((name, _OPPOSITES[value]) for name, value in variables.items() if value in _OPPOSITES)
    return unset + [
        Fix(f"Switch {name} over.", {name: value}) for name, value in switches if "NUM" not in name and may_set(name)
    ]


def _differences(job: Job, good: Evidence) -> Iterator[Fix]:
    """Yield the changes that make the job more like the good run. A value that its bundle withholds can't be tried."""
    summary = "Do as the good run did."
    ours, theirs = _flags_in(job.command), _flags_in((job_of(good).command or "").split())
    for name, words in theirs.items():
        if words != ours.get(name) and "[" not in "".join(words) and may_set(name) and name not in job.watchdog_flags:
            yield Fix(summary, args=words)
    yield from (Fix(summary, without=[name]) for name in _droppable_flags(job) if name not in theirs)
    variables = next((process.state.environment for process in good.processes if process.state), {})
    for name in dict.fromkeys([*filter(is_relevant_variable, job.environment), *variables]):
        value = variables.get(name, "")
        if "[" not in value and (may_set(name) if value else may_drop(name)):
            yield Fix(summary, {name: value or None})


def _flags_in(command: Sequence[str]) -> dict[str, list[str]]:
    """Return each with its words. One of a single letter is likely to be Python's."""
    return {name: words for name, words in split_at_flags(command) if len(name) > 2}


def _is_a_switch(words: Sequence[str]) -> bool:
    return len(words) == 1 and "=" not in words[0]


def _is_a_count(words: Sequence[str]) -> bool:
    return words[-1].rpartition("=")[2].isdecimal()


def _droppable_flags(job: Job) -> list[str]:
    """Switches come first, since a flag with a value is more often one that the job can't do without."""
    flags = sorted(_flags_in(job.command).items(), key=lambda flag: not _is_a_switch(flag[1]))
    return [name for name, words in flags if may_drop(name, _is_a_switch(words))]


def _changes(fix: Fix, job: Job) -> bool:
    flags = {name for name, _ in split_at_flags(job.command)}
    line = f" {' '.join(job.command)} ".replace("=", " ")
    adds_a_flag = bool(fix.args) and f" {' '.join(fix.args)} ".replace("=", " ") not in line
    sets_a_variable = any(job.environment.get(name) != value for name, value in fix.env.items())
    return adds_a_flag or sets_a_variable or not flags.isdisjoint(fix.without)


def _sources_of(job: Job, evidence: Evidence | None) -> set[str]:
    """Return the scripts on the command line, and the user's files that were on a stack."""
    threads = [thread for process in evidence.processes for thread in process.threads] if evidence else []
    threads += [stack for item in evidence.open_work for stack in item.stacks] if evidence else []
    on_a_stack = {frame.file for thread in threads for frame in thread.frames if is_users(frame)}
    return on_a_stack | {word for word in job.command if word.endswith((".py", ".sh"))}


def _text_of(path: str) -> str:
    if Path(path).is_file():
        with contextlib.suppress(OSError), Path(path).open(errors="replace") as file:
            return file.read(_MAX_SOURCE_BYTES)
    return ""
