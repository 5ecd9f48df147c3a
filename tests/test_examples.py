"""The examples' own command lines, with a small server in the place of `vllm`."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.server import PATIENCE_S, free_port
from support.watched import token_server

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("script", ["slurm.sh", "sge.sh"])
def test_a_batch_script_runs_its_client_and_ends_with_its_status(tmp_path, script):
    (tmp_path / "vllm").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, token_server()))} "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "client.py").write_text(
        "import os, urllib.request as r; r.urlopen(os.environ['OPENAI_BASE_URL'] + '/models'); exit(5)"
    )
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {"PATH": path, "PORT": str(free_port()), "STATUS_PORT": str(free_port())}
    assert (
        subprocess.run(["bash", EXAMPLES / script], cwd=tmp_path, env=environment, timeout=PATIENCE_S).returncode == 5
    )


def test_the_other_examples_use_only_options_that_exist():
    from typer.main import get_command

    from stallwatch.cli.main import app

    _, deployment = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    container = deployment["spec"]["template"]["spec"]["containers"][0]
    commands = [
        container["command"] + container["args"],
        json.loads(re.search(r"ENTRYPOINT (.*)", (EXAMPLES / "Dockerfile").read_text())[1]),
        re.search(r"ExecStart=(.*)", (EXAMPLES / "vllm.service").read_text())[1].split(),
    ]
    for _, name, *arguments in commands:
        parsed = get_command(app).commands[name].make_context(name, arguments).params["command"]
        assert (Path(parsed[0]).name, parsed[1]) == ("vllm", "serve")
