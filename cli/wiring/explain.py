"""Wires the cause catalogue to the terminal."""

from __future__ import annotations

import difflib

import typer
from rich.markdown import Markdown

from stallwatch.cli.display.verdict import print_unpadded, wide_console
from stallwatch.cli.errors import refuse
from stallwatch.watchdog.diagnosis.causes import CATALOGUE
from stallwatch.watchdog.output.catalogue import catalogue_page, cause_list, cause_section

_MAX_SUGGESTIONS = 8


def print_page() -> None:
    typer.echo(catalogue_page().encode(), nl=False)  # the same file on any system


def list_causes() -> None:
    _show(cause_list())


def show_cause(typed: str) -> None:
    name = typed.lower().replace("_", "-")
    if name not in CATALOGUE:
        suggestions = _suggestions(name)[:_MAX_SUGGESTIONS]
        guess = f" Did you mean {' or '.join(suggestions)}?" if suggestions else ""
        refuse(f"There is no cause {typed!r}.{guess} `stallwatch explain` lists them.")
    _show(cause_section(CATALOGUE[name]))


def _suggestions(word: str) -> list[str]:
    return (
        [name for name in sorted(CATALOGUE) if word in name]
        or [name for name in sorted(CATALOGUE) if word in CATALOGUE[name].summary.lower()]
        or difflib.get_close_matches(word, CATALOGUE, n=1, cutoff=0.5)
    )


def _show(markdown: str) -> None:
    """Without styles, only its backticks set a command off from the sentence around it."""
    console = wide_console(stderr=False)
    is_styled = console.color_system is not None and not console.no_color
    print_unpadded(console, Markdown(markdown if is_styled else markdown.replace("`", "\\`")))
