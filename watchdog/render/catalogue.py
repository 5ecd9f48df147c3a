"""The cause catalogue as Markdown, for `explain` and for docs/causes.md."""

from __future__ import annotations

from stallwatch.watchdog.causes import CATALOGUE
from stallwatch.watchdog.causes.cause import Cause
from stallwatch.watchdog.render.markdown import fix_list


def cause_list() -> str:
    return "\n".join(f"- **{cause.id}**: {cause.explanation.splitlines()[0]}" for cause in CATALOGUE.values())


def cause_section(cause: Cause) -> str:
    return f"## {cause.id}\n\n{cause.explanation}\n\nWhat to change, cheapest first:\n\n{fix_list(cause.fixes)}\n"


def catalogue_page() -> str:
    opening = (
        "# Causes\n\nEvery cause that a report can name. `stallwatch explain CAUSE` shows one, and "
        "`stallwatch explain --markdown` writes this page.\n"
    )
    return "\n".join([opening, *map(cause_section, CATALOGUE.values())])
