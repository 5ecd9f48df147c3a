"""Applies remedies to an environment and a command line, and formats the result for a shell."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence

from stallwatch.watchdog.model.report import Fix


def environment_with(fixes: Sequence[Fix], environment: Mapping[str, str]) -> dict[str, str]:
    changed = {**environment, **_variables(fixes)}
    return {name: value for name, value in changed.items() if value is not None}


def command_with(fixes: Sequence[Fix], command: Sequence[str]) -> list[str]:
    """The engines' parsers let the last of two flags win."""
    return [*command, *(word for fix in fixes for word in fix.args)]


def shell_line(fixes: Sequence[Fix], command: Sequence[str]) -> str:
    variables = _variables(fixes)
    removals = [f"-u {name}" for name, value in variables.items() if value is None]
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items() if value is not None]
    return " ".join([*["env"] * bool(removals), *removals, *assignments, shlex.join(command_with(fixes, command))])


def _variables(fixes: Sequence[Fix]) -> dict[str, str | None]:
    return {name: value for fix in fixes for name, value in fix.env.items()}
