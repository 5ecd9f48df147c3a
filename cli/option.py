"""How a command declares an option."""

from __future__ import annotations

from typing import Any

import typer


def option(section: str, setting: str, text: str, values: Any = None, variables: str | list[str] | None = None) -> Any:
    """`spelling` is as in the help: `--output -o FILE`. `values` is a function of `completion`."""
    flags = [word for word in setting.split() if word.startswith("-")]
    metavar = next((word for word in setting.split() if word not in flags), None)
    return typer.Option(
        *flags, help=text, metavar=metavar, rich_help_panel=section, autocompletion=values, envvar=variables
    )


def option_with_variable(section: str, setting: str, text: str, values: Any = None) -> Any:
    """`--act-after` is also STALLWATCH_ACT_AFTER."""
    name = setting.split()[0].removeprefix("--")
    return option(section, setting, text, values, f"STALLWATCH_{name.replace('-', '_').upper()}")
