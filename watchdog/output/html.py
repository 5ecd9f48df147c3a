"""report.html: one file, with no script and nothing to fetch."""

from __future__ import annotations

from html import escape

from stallwatch.watchdog.model.evidence import Evidence
from stallwatch.watchdog.model.progress import STAGES, Span
from stallwatch.watchdog.model.report import Finding, Report
from stallwatch.watchdog.output.sections import (
    Table,
    headline,
    last_lines,
    proof_of,
    stack_groups,
    tables,
    trial_tables,
)

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --alarm: #d33; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; border-left: .35rem solid #c80; padding-left: .7rem; }
h1.stalled, h1.crashed { border-color: var(--alarm); }
h2 { font-size: 1.1rem; margin: 1.8rem 0 .5rem; }
h2 small { font-weight: normal; opacity: .7; }
pre, code { font: 13px/1.45 ui-monospace, monospace; background: #8882; border-radius: 4px; }
pre { padding: .7rem; overflow-x: auto; } code { padding: .1rem .3rem; }
li { white-space: pre-wrap; overflow-wrap: anywhere; }
table { border-collapse: collapse; }
th, td { text-align: left; padding: .2rem 1.4rem .2rem 0; border-bottom: 1px solid var(--line); }
.lane { display: flex; align-items: center; margin: .2rem 0; }
.lane b { width: 5rem; font-weight: normal; }
.track { position: relative; flex: 1; height: 1.5rem; background: #8881; }
.span { position: absolute; height: 100%; min-width: 2px; overflow: hidden; color: #000; font-size: 12px;
        line-height: 1.5rem; text-indent: .3rem; white-space: nowrap; }
.axis { display: flex; justify-content: space-between; margin-left: 5rem; font-size: 12px; opacity: .7; }
"""


def render_html(report: Report, evidence: Evidence) -> str:
    title = escape(headline(report))
    parts = [f'<h1 class="{report.verdict}">{title}</h1>', f"<p>{escape(report.summary)}</p>"]
    if report.next_step:
        parts.append(f"<p><b>Next:</b> {_prose(report.next_step)}</p>")
    parts += [_finding(finding, report) for finding in report.findings]
    parts += map(_table, trial_tables(report))
    if report.timeline:
        parts += ["<h2>Timeline</h2>", _timeline(report.timeline, evidence.elapsed_s)]
    if groups := stack_groups(report, evidence):
        parts.append("<h2>Stacks</h2>")
        for place, group in enumerate(groups):
            opening = "<details open>" if place < 2 else "<details>"
            parts.append(f"{opening}<summary>{escape(group.title)}</summary>{_pre(group.frames)}</details>")
    parts += map(_table, tables(evidence))
    for source, lines in last_lines(evidence).items():
        parts += [f"<h2>End of {escape(source)}</h2>", _pre(lines)]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>stallwatch: {title}</title><style>{_STYLE}</style>"
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n' + "\n".join(parts) + "\n</body></html>\n"


def _finding(finding: Finding, report: Report) -> str:
    facts = "".join(f"<li>{escape(fact)}</li>" for fact in finding.evidence)
    fixes = "".join(
        f"<li>{_prose(proof_of(fix) + fix.summary)}"
        + (f" <code>{escape(fix.setting)}</code>" if fix.setting else "")
        + "</li>"
        for fix in finding.fixes
    )
    title = f"<h2>{escape(finding.cause)} <small>{finding.confidence}</small></h2>"
    summary = "" if finding.summary in report.summary else f"<p>{escape(finding.summary)}</p>"
    return f"{title}{summary}<ul>{facts}</ul><p>What to change:</p><ol>{fixes}</ol>"


def _prose(text: str) -> str:
    parts = escape(text).split("`")
    return "".join(f"<code>{part}</code>" if place % 2 else part for place, part in enumerate(parts))


def _timeline(spans: list[Span], elapsed_s: float) -> str:
    end_s = max(elapsed_s, 0.1, *(span.end_s or span.start_s for span in spans))
    lanes: dict[str, list[str]] = {}
    for span in spans:
        length_s = (end_s if span.end_s is None else span.end_s) - span.start_s
        hue = 150 + 67 * STAGES.index(span.stage) if span.stage in STAGES else 0
        style = f"left:{span.start_s / end_s:.2%};width:{length_s / end_s:.2%};background:hsl({hue} 60% 75%)"
        name = escape(span.stage)
        bar = f'<div class="span" style="{style}" title="{name}, {length_s:.1f} s">{name}</div>'
        lanes.setdefault(span.label, []).append(bar)
    rows = (
        f'<div class="lane"><b>{escape(label)}</b><div class="track">{"".join(bars)}</div></div>'
        for label, bars in lanes.items()
    )
    return "".join(rows) + f'<div class="axis"><span>0 s</span><span>{end_s:.1f} s</span></div>'


def _table(table: Table) -> str:
    header = "".join(f"<th>{escape(cell)}</th>" for cell in table.header)
    rows = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in table.rows)
    return f"<h2>{escape(table.title)}</h2><table><tr>{header}</tr>{rows}</table>"


def _pre(lines: list[str]) -> str:
    return "<pre>" + escape("\n".join(lines)) + "</pre>"
