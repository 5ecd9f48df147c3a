"""What a new user types first."""

import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from stallwatch.cli.main import app


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("explain p2p-borken", "Did you mean p2p-broken?"),
        ("explain oom", "cuda-oom or host-oom-kill"),
        ("diagnose server.log", "with --log, --bundle or --pid"),
        ("serve m --port 65536", "Use 0 to 65535."),
        ("watch --ready-url 8000 -- true", "a port alone. Use 127.0.0.1:8000."),
    ],
)
def test_a_slip_is_told_its_remedy(line, remedy):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == 2 and remedy in result.output


def test_a_cause_is_explained_in_any_case_and_keeps_its_backticks_in_a_pipe():
    text = CliRunner().invoke(app, ["explain", "P2P_BROKEN"]).output
    assert "`stallwatch check`" in text and "NCCL_P2P_DISABLE=1" in text and " \n" not in text


def test_a_pasted_log_ends_with_one_ctrl_d(tmp_path):
    keyboard, terminal = os.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal, "rb") as stdin:
        keys.write(b"torch.OutOfMemoryError: CUDA out of memory.\n\x04")
        command = [sys.executable, "-m", "stallwatch.cli", "diagnose", "--log", "-", "--json", "-o", tmp_path / "a.zip"]
        done = subprocess.run(command, stdin=stdin, capture_output=True, text=True, timeout=60)
    assert "Paste the log" in done.stderr and json.loads(done.stdout)["findings"][0]["cause"] == "cuda-oom"
