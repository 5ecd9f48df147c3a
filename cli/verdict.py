"""A report on one screen."""

from __future__ import annotations

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.render.sections import headline, stack_groups
from stallwatch.watchdog.report import Report

_MAX_FACTS = 4
_MAX_FACT_LINES = 6
_MAX_GROUPS = 3
_MAX_FRAMES = 3
_CONTROL_CHARACTERS = dict.fromkeys([*range(0x0A), *range(0x0B, 0x20), *range(0x7F, 0xA0)], "?")


def plain(text: str, style: str = "") -> Text:
    """Text from the job can neither be markup nor steer the terminal."""
    return Text(text.translate(_CONTROL_CHARACTERS), style)


def labelled(sections: dict[str, list[Text]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, lines in sections.items():
        for place, line in enumerate(lines):
            table.add_row("" if place else f"  {label}", line)
    return table


def verdict_screen(report: Report, evidence: Evidence) -> RenderableType:
    sections = {"What": [plain(report.summary)]}
    if report.findings:
        best, *others = report.findings
        sections |= {
            "Cause": [Text.assemble((best.cause, "bold"), f" ({best.confidence})")],
            "Facts": [plain("\n".join(fact.splitlines()[-_MAX_FACT_LINES:])) for fact in best.evidence[:_MAX_FACTS]],
            "Fix": [Text.assemble(plain(fix.summary), " ", plain(fix.spelling, "bold green")) for fix in best.fixes],
            "Also": [plain(f"{finding.cause} ({finding.confidence})") for finding in others[:3]],
        }
    sections["Stacks"] = [
        line
        for group in stack_groups(report, evidence)[:_MAX_GROUPS]
        for line in (plain(group.title), *(plain(f"  {frame}", "dim") for frame in group.outline[:_MAX_FRAMES]))
    ]
    sections["Missing"] = [plain(f"{name}: {why}") for name, why in evidence.gaps.items() if "stacks" in name][:2]
    style = "bold red" if report.verdict in ("stalled", "crashed") else "bold yellow"
    return Group(plain(f"stallwatch: {headline(report)}", style), labelled(sections))
