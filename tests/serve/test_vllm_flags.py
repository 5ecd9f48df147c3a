"""A command line that was written for `vllm serve`."""

import re
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from stallwatch.cli.main import app
from stallwatch.cli.vllm_flags import FOREIGN

SERVE = typer.main.get_command(app).commands["serve"]


def test_vllms_spellings_reach_our_options(capsys):
    line = (
        "--model m --served-model-name a b --max_model_len=8K -tp 2 -pp 1 -O3 --compilation-config.level 3 "
        "--trust-remote-code --kv-cache-memory-bytes 1.5g --then --not_a_flag"
    )
    given = SERVE.make_context("serve", line.split()).params
    names = ("model", "max_model_len", "tensor_parallel_size", "kv_cache_memory_bytes", "then")
    assert [given[name] for name in names] == ["m", 8192, 2, 1_500_000_000, "--not_a_flag"]
    assert list(given["served_model_name"]) == ["a", "b"]
    assert capsys.readouterr().err.count("has no effect here") == 4
    assert SERVE.make_context("serve", ["--served-model-name", "a", "m"]).params["model"] == "m"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pipeline-parallel-size 2", "--pipeline-parallel-size is not supported, unless it is 1. Use --tensor"),
        ("--hf-token hunter2", "--hf-token is not supported. Set HF_TOKEN."),
        ("-q awq", "--quantization is 'awq'. Use fp8"),
        ("--enable-lora", "--enable-lora is not supported"),
        ("--enable-auto-tool-choice", "needs --tool-call-parser"),
        ("--tool-call-parser pythonic", "Use one of hermes"),
        ("--hf-overrides [1]", "--hf-overrides must be a JSON object"),
        ("--api-key first hunter2", "Give each further --api-key 8 characters"),
        ("--api-key=", "An --api-key is empty"),
    ],
)
def test_what_we_lack_is_refused_by_name(flags, message):
    result = CliRunner().invoke(app, ["serve", "m", *flags.split()])
    assert result.exit_code == 2 and message in result.output and "hunter2" not in result.output


def test_the_manuals_table_gives_each_flag_its_true_status():
    text = (Path(__file__).parents[2] / "docs/vllm-flags.md").read_text()
    rows = [line.split("|")[1:3] for line in text.splitlines() if line.startswith("| `")]
    documented = {flag: status.strip() for flags, status in rows for flag in re.findall(r"`(-[\w-]+)`", flags)}
    expected = {
        flag: "notice" if each.harmless is None else "refused" for each in FOREIGN for flag in each.flags.split()
    }
    ours = [option for option in SERVE.params if getattr(option, "rich_help_panel", None) in ("Server", "Engine")]
    assert documented == expected | {flag: "supported" for option in ours for flag in option.opts}
