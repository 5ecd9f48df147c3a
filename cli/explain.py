"""`stallwatch explain`."""

from __future__ import annotations

import difflib
from typing import Annotated

import typer

from stallwatch.cli.errors import refuse


def explain(
    cause: Annotated[str, typer.Argument(help="A cause id from a report. Without one, all are listed.")] = "",
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the whole catalogue as Markdown.")] = False,
) -> None:
    """Explain a cause of hangs, and its fixes."""
    from rich.console import Console
    from rich.markdown import Markdown

    from stallwatch.watchdog.causes import CATALOGUE
    from stallwatch.watchdog.render.catalogue import catalogue_page, cause_list, cause_section

    if markdown:
        typer.echo(catalogue_page(), nl=False)
    elif not cause:
        Console().print(Markdown(cause_list()))
    elif cause in CATALOGUE:
        Console().print(Markdown(cause_section(CATALOGUE[cause])))
    else:
        similar = difflib.get_close_matches(cause, CATALOGUE, n=1, cutoff=0.5)
        guess = f" Did you mean {similar[0]}?" if similar else ""
        refuse(f"There is no cause {cause!r}.{guess} `stallwatch explain` lists them.")
