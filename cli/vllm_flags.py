"""Reads a command line that was written for `vllm serve`."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import typer

from stallwatch.cli.errors import refuse
from stallwatch.cli.help import Command
from stallwatch.cli.requirements import require_engine

_TAKE_SEVERAL = ("--served-model-name", "--api-key", "--lora-modules", "--allowed-media-domains")
_TAKE_KEYS = ("--limit-mm-per-prompt", "--mm-processor-kwargs", "--speculative-config")
"""They take JSON, `key=value,...`, or one value as `--flag.key value`."""


class ServeCommand(Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # a shell asks for completions, and notices would garble its prompt
            return super().parse_args(ctx, args)
        if set(args) <= set(ctx.help_option_names):  # help imports nothing of the engine
            return super().parse_args(ctx, args)
        from stallwatch.engine.errors import SetupError

        takes_value = {
            flag: not getattr(option, "is_flag", False)
            for option in self.get_params(ctx)
            for flag in (*option.opts, *option.secondary_opts)
        }
        try:
            ours, notices = translate(args, takes_value)
        except SetupError as error:
            refuse(error)
        for notice in notices:
            typer.echo(f"stallwatch: {notice}", err=True)
        return super().parse_args(ctx, ours)


def translate(arguments: Sequence[str], takes_value: Mapping[str, bool]) -> tuple[list[str], list[str]]:
    """The arguments in our own form, and the notices. Only a flag's name is ever repeated, never its value."""
    from stallwatch.engine.vllm_options import SIZES, UNIMPLEMENTED_BY_FLAG, as_number, speed_only_notice

    rest, ours, notices = list(arguments), [], []
    has_model = False
    from_file: dict[str, Any] = {}
    keyed: dict[str, dict[str, Any]] = {}
    while rest and rest[0] != "--":
        word = rest.pop(0)
        if not word.startswith("-"):
            ours.append(word)
            has_model = True
            continue
        flag, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        name, *keys = flag.split(".")
        if (name := name.replace("_", "-")) in _TAKE_KEYS and (equals or rest):
            _set_keys(keyed.setdefault(name, {}), name, keys, value if equals else rest.pop(0))
            continue
        flag = flag.replace("_", "-")
        missing = UNIMPLEMENTED_BY_FLAG.get(flag.partition(".")[0])
        wants_value = missing.takes_value if missing else takes_value.get(flag, flag in ("--model", "--config"))
        values = [value] if equals else [rest.pop(0)] if wants_value and rest else []
        if missing:
            notices.append(missing.notice(flag, values))
        elif flag == "--config" and values:
            from_file |= _read_config(values[0])
        elif values and (notice := speed_only_notice(flag, values[0])):
            notices.append(notice)
        elif flag == "--model":
            ours += values
            has_model = True
        elif not values:
            ours.append(flag)
        elif not wants_value:
            ours.append(f"{flag}={value}")
        else:
            while flag in _TAKE_SEVERAL and has_model and rest and not rest[0].startswith("-"):
                values.append(rest.pop(0))
            ours += [part for each in values for part in (flag, as_number(each) if flag in SIZES else each)]
    ours += [part for flag, value in keyed.items() for part in (flag, json.dumps(value))]
    if from_file:  # first, so that the command line wins
        replaced = {*(flag for flag in _TAKE_SEVERAL if flag in ours), "--config", "--model" if has_model else ""}
        words = (_as_words(flag, value, takes_value) for flag, value in from_file.items() if flag not in replaced)
        first, more = translate([word for each in words for word in each], takes_value)
        ours, notices = first + ours, more + notices
    return ours + rest, notices


def _set_keys(target: dict[str, Any], flag: str, keys: list[str], text: str) -> None:
    try:
        value = json.loads(text)
    except ValueError:
        value = {key: int(count) for key, count in re.findall(r"(\w+)=(\d+)", text)} or text
    for key in reversed(keys):
        value = {key: value}
    if not isinstance(value, dict):
        refuse(f"{flag} must be a JSON object. Write it like '{{\"name\": 1}}'.")
    for key, inner in value.items():
        both_nest = isinstance(inner, dict) and isinstance(target.get(key), dict)
        target[key] = target[key] | inner if both_nest else inner


def _read_config(name: str) -> dict[str, Any]:
    require_engine()
    from stallwatch.engine.config_file import read_config_file

    return read_config_file(name)


def _as_words(flag: str, value: Any, takes_value: Mapping[str, bool]) -> list[str]:
    if isinstance(value, bool):
        opposite = f"--no-{flag[2:]}"
        return [flag] if value else [opposite] * (opposite in takes_value)
    values = value if isinstance(value, list) else [value]
    return [f"{flag}={json.dumps(each, default=str) if isinstance(each, dict) else each}" for each in values]
