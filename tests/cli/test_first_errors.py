"""What a new user types first."""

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
