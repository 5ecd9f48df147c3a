"""Reads a command line that was written for `vllm serve`. docs/vllm-flags.md has the same table, and a test says so."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import typer

from stallwatch.cli.errors import refuse
from stallwatch.cli.help import Command


@dataclass(frozen=True)
class Foreign:
    """Flags that we don't have. With a `harmless` value, or with any if that is None, they get a notice."""

    flags: str
    reason: str
    harmless: tuple[str, ...] | None = None
    takes_value: bool = True


def _switches(flags: str, reason: str) -> Foreign:
    return Foreign(flags, reason, takes_value=False)


def _refused(flags: str, reason: str, unless: str = "") -> Foreign:
    return Foreign(flags, reason, tuple(unless.split()))


FOREIGN = (
    _switches("--trust-remote-code --no-trust-remote-code", "Code from a model's repository never runs."),
    _switches("--enable-chunked-prefill --no-enable-chunked-prefill", "Long prompts are always chunked."),
    _switches("--enable-prompt-tokens-details", "Usage always has the cached tokens."),
    _switches("--language-model-only", "Only text is served."),
    _switches("--enable-expert-parallel -ep", "Each rank holds a slice of every expert."),
    _switches("--disable-custom-all-reduce", "All-reduces always go through NCCL or gloo."),
    _switches(
        "--disable-log-requests --enable-log-requests --no-enable-log-requests --disable-log-stats "
        "--disable-uvicorn-access-log",
        "Requests and statistics aren't logged; see /metrics.",
    ),
    Foreign("--uvicorn-log-level --max-log-len", "Only warnings and errors are logged."),
    Foreign("--block-size", "A page holds 16 tokens."),
    Foreign("--swap-space", "A preempted request is recomputed."),
    Foreign(
        "--compilation-config -cc -O --max-seq-len-to-capture --max-cudagraph-capture-size",
        "Nothing is compiled by torch, and graph sizes follow --max-num-seqs.",
    ),
    Foreign("--speculative-config", "There is no speculative decoding, which changes only speed."),
    Foreign("--guided-decoding-backend", "Structured output runs on llguidance."),
    Foreign("--limit-mm-per-prompt --chat-template-content-format", "Content is text."),
    _refused(
        "--pipeline-parallel-size -pp --data-parallel-size -dp --nnodes",
        "Use --tensor-parallel-size, or several servers.",
        unless="1",
    ),
    _refused("--kv-cache-dtype", "The cache has the type of --dtype.", unless="auto"),
    _refused("--cpu-offload-gb", "Use more GPUs, or --quantization fp8.", unless="0"),
    _refused("--tokenizer-mode --config-format", "Use a model with config.json and tokenizer.json.", unless="auto hf"),
    _refused("--task --runner", "Only text generation is served.", unless="auto generate"),
    _refused("--scheduling-policy", "Requests are served in order of arrival.", unless="fcfs"),
    _refused("--tokenizer", "Put the tokenizer's files in the model's folder."),
    _refused("--enable-lora --lora-modules --max-lora-rank --max-loras", "Merge the adapter into the weights."),
    _refused("--rope-scaling --rope-theta", "Use --hf-overrides."),
    _refused("--hf-token", "Set HF_TOKEN."),
    _refused("--config", "Give the options as flags."),
    _refused(
        "--ssl-keyfile --ssl-certfile --allowed-origins --root-path --middleware --uds", "Put a reverse proxy in front."
    ),
)
_FOREIGN_BY_FLAG = {flag: each for each in FOREIGN for flag in each.flags.split()}
_TAKE_SEVERAL = ("--served-model-name", "--api-key")
_SIZES = ("--max-model-len", "--max-num-batched-tokens", "--kv-cache-memory-bytes", "--max-body-bytes")
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class ServeCommand(Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # a shell asks for completions, and notices would garble its prompt
            return super().parse_args(ctx, args)
        takes_value = {
            flag: not getattr(option, "is_flag", False)
            for option in self.get_params(ctx)
            for flag in (*option.opts, *option.secondary_opts)
        }
        ours, notices = translate(args, takes_value)
        for notice in notices:
            typer.echo(f"stallwatch: {notice}", err=True)
        return super().parse_args(ctx, ours)


def translate(arguments: Sequence[str], takes_value: Mapping[str, bool]) -> tuple[list[str], list[str]]:
    """Our own spelling of the arguments, and the notices. Only a flag's name is ever repeated, never its value."""
    rest, ours, notices = list(arguments), [], []
    has_model = False
    while rest and rest[0] != "--":
        word = rest.pop(0)
        if not word.startswith("-"):
            ours.append(word)
            has_model = True
            continue
        flag, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        flag = flag.replace("_", "-")
        foreign = _FOREIGN_BY_FLAG.get(flag.partition(".")[0])
        wants_value = foreign.takes_value if foreign else takes_value.get(flag, flag == "--model")
        values = [value] if equals else [rest.pop(0)] if wants_value and rest else []
        if foreign:
            notices.append(_notice(flag, values, foreign))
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
            ours += [part for each in values for part in (flag, _spelt_out(each) if flag in _SIZES else each)]
    return ours + rest, notices


def _notice(flag: str, values: list[str], foreign: Foreign) -> str:
    if foreign.harmless is not None and not set(values).intersection(foreign.harmless):
        exception = f", unless it is {' or '.join(foreign.harmless)}" if foreign.harmless else ""
        refuse(f"{flag} is not supported{exception}. {foreign.reason}")
    return f"{flag} has no effect here. {foreign.reason}"


def _spelt_out(size: str) -> str:
    if size == "auto":
        return "-1"
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", size)
    return str(round(float(found[1]) * _UNITS[found[2]])) if found else size
