"""How a command refuses."""

from __future__ import annotations

from typing import NoReturn

import typer


def refuse(message: object) -> NoReturn:
    typer.echo(f"stallwatch: error: {message}", err=True)
    raise typer.Exit(2)
