"""Renders `--help`. It is plain text: rich's panels cut long flags short, and cost more time than all the rest."""

from __future__ import annotations

import inspect
import textwrap
from typing import Any

from typer.core import TyperCommand, TyperGroup

_TEXT_COLUMN = 28
_NO_BREAK = "\N{NO-BREAK SPACE}"


class Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for switch in self.get_params(ctx):  # typer's own are None, and to validate that it would import pydantic
            switch.default = False
        return super().parse_args(ctx, args)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(self.epilog, formatter)


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(_name_of(each) for each in self._shown() if _is_argument(each))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self._shown():
            title = "Arguments" if _is_argument(parameter) else getattr(parameter, "rich_help_panel", None)
            sections.setdefault(title or "Options", []).append((_name_of(parameter), _text_of(parameter)))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write("".join(_row(name, text, formatter.width) for name, text in rows))

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(self.epilog, formatter)

    def _shown(self) -> list[Any]:
        return [each for each in self.params if not getattr(each, "hidden", False)]


def _row(name: str, text: str, width: int) -> str:
    """A long flag gets a line of its own. One that the text mentions isn't split at its dashes."""
    text = text.replace("Default: ", f"Default:{_NO_BREAK}")
    lines = textwrap.wrap(text, width - _TEXT_COLUMN, break_on_hyphens=False)
    head, new_line = f"  {name}  ", "\n" + " " * _TEXT_COLUMN
    head = head.ljust(_TEXT_COLUMN) if len(head) <= _TEXT_COLUMN else head.rstrip() + new_line
    return f"{head}{new_line.join(lines)}\n".replace(_NO_BREAK, " ")


def _write_examples(examples: str | None, formatter: Any) -> None:
    """Unwrapped, so that they can be copied."""
    with formatter.section("Examples"):
        for line in inspect.cleandoc(examples or "").splitlines():
            formatter.write(f"  {line}\n")


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _name_of(parameter: Any) -> str:
    if _is_argument(parameter):
        return str(parameter.metavar if parameter.required else f"[{parameter.metavar}]")
    flags = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {parameter.metavar}"


def _text_of(parameter: Any) -> str:
    has_default = not _is_argument(parameter) and not parameter.is_flag and parameter.default is not None
    return f"{parameter.help} Default: {parameter.default}." if has_default else parameter.help or ""
