"""A program can pass several stages between two looks. When it crashes, its traceback shows the true one."""

from __future__ import annotations

import re
from dataclasses import replace

from stallwatch.probes.stacks import Frame
from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.logs import signs
from stallwatch.watchdog.logs.story import Story
from stallwatch.watchdog.waits import stage_shown_by

_EARLY = (None, "spawn", "import")
_FRAME = re.compile(r'\s*File "([^"]{1,500})", line \d+, in (\S+)')


def with_stage_of_crash(evidence: Evidence, story: Story, is_always_in_a_stage: bool) -> Evidence:
    first = story.failure
    if evidence.stage not in _EARLY or first is None or not first.has([signs.TRACEBACK]):
        return evidence
    found = (_FRAME.match(entry.message) for entry in story.current if entry.place > first.place)
    frames = [Frame(each[2], each[1], 0) for each in found if each]
    # A traceback leaves importlib's frames out.
    was_importing = any(each.function == "<module>" and each.file.endswith("/__init__.py") for each in frames)
    stage = stage_shown_by(frames) or (evidence.stage if was_importing or is_always_in_a_stage else None)
    processes = [
        replace(each, member=replace(each.member, stage=stage))
        if each.member.is_dead and each.member.stage in _EARLY
        else each
        for each in evidence.processes
    ]
    return replace(evidence, stage=stage, processes=processes)
