"""`stallwatch explain`."""

from __future__ import annotations

from typing import Annotated

import typer

from stallwatch.cli import completion
from stallwatch.cli.option import option

EXAMPLES = """
    stallwatch explain
    stallwatch explain p2p-broken
"""


def explain(
    cause: Annotated[
        str,
        typer.Argument(
            help="A cause id from a report. Without one, all are listed.",
            metavar="CAUSE",
            autocompletion=completion.causes,
        ),
    ] = "",
    markdown: Annotated[bool, option("Options", "--markdown", "Print the whole catalogue as Markdown.")] = False,
) -> None:
    """Explain a cause of hangs, and its fixes."""
    from stallwatch.cli.wiring import explain as wiring

    if markdown:
        wiring.print_page()
    elif cause:
        wiring.show_cause(cause)
    else:
        wiring.list_causes()
