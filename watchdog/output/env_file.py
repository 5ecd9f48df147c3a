"""The verified settings, for a shell's `.` or Docker's `--env-file`."""

from __future__ import annotations

import shlex

from stallwatch.watchdog.model.report import Report


def render_env_file(report: Report) -> str:
    lines, taken = [], set[str]()
    for fix in (fix for finding in report.findings for fix in finding.fixes if fix.verified):
        if taken.isdisjoint(fix.env):
            taken.update(fix.env)
            lines.append(_comment(fix.summary + (f" Start with: {shlex.join(fix.args)}" if fix.args else "")))
            lines += [f"unset {name}" if v is None else f"{name}={shlex.quote(v)}" for name, v in fix.env.items()]
    return "\n".join(lines or ["# No setting was verified."]) + "\n"


def _comment(text: str) -> str:
    return f"# {' '.join(text.split())}"
