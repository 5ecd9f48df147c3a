"""The options that `serve --watch` and `watch` share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from stallwatch.watchdog.options import WatchOptions

NAMES = ("stall_after", "act_after", "ready_timeout", "on_stall", "report_dir", "then", "max_restarts", "on_report")


def option(text: str, name: str, metavar: str | None = None, panel: str = "Watchdog") -> Any:
    variable = f"STALLWATCH_{name.removeprefix('--').replace('-', '_').upper()}"
    return typer.Option(name, help=text, metavar=metavar, envvar=variable, show_envvar=False, rich_help_panel=panel)


StallAfter = Annotated[
    list[str] | None,
    option(
        "Time without progress that is a stall; 20 by default. STAGE=SECONDS sets one stage.",
        "--stall-after",
        "SECONDS",
    ),
]
ActAfter = Annotated[
    float, option("Time without progress until /livez fails and --on-stall acts.", "--act-after", "SECONDS")
]
ReadyTimeout = Annotated[
    float | None, option("Act if it isn't ready by then, progress or no.", "--ready-timeout", "SECONDS")
]
OnStall = Annotated[
    str, option("report; exit with status 124; restart; or fix, to restart with a remedy.", "--on-stall", "ACTION")
]
ReportDir = Annotated[Path | None, option("Where report.json and bundles go.", "--report-dir", "DIR")]
Then = Annotated[str | None, option("Once ready, run this with OPENAI_BASE_URL set, then stop.", "--then", "COMMAND")]
MaxRestarts = Annotated[
    int | None, option("Restarts in a row; 3 by default, and 8 for fix.", "--max-restarts", "COUNT")
]
OnReport = Annotated[
    str | None, option("Run this on each incident, with the report's path as its last word.", "--on-report", "COMMAND")
]


def watch_options(context: typer.Context) -> WatchOptions:
    from stallwatch.watchdog.options import Patience, WatchOptions

    given = context.params
    return WatchOptions(
        patience=Patience.parse(given["stall_after"] or ()),
        act_after_s=given["act_after"],
        ready_timeout_s=given["ready_timeout"],
        on_stall=given["on_stall"],
        report_dir=given["report_dir"] and Path(given["report_dir"]),
        then=given["then"],
        max_restarts=given["max_restarts"],
        on_report=given["on_report"],
    )
