"""The `stallwatch` command. Commands import what they need when they run, so that `--help` is quick."""

from __future__ import annotations

from typing import Annotated

import typer

from stallwatch.cli.check import check
from stallwatch.cli.diagnose import diagnose
from stallwatch.cli.explain import explain
from stallwatch.cli.serve import serve
from stallwatch.cli.vllm_flags import ServeCommand
from stallwatch.cli.wait import wait
from stallwatch.cli.watch import CONTEXT_SETTINGS, watch

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)  # pretty ones would print locals
app.command(no_args_is_help=True, cls=ServeCommand)(serve)
app.command(no_args_is_help=True, context_settings=CONTEXT_SETTINGS)(watch)
app.command(no_args_is_help=True)(wait)
app.command()(diagnose)
app.command()(check)
app.command()(explain)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        typer.echo(f"stallwatch {metadata.version('stallwatch')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Is your LLM server stuck or only slow? Where, why, and what do you change?"""


def main() -> None:
    app(prog_name="stallwatch")
