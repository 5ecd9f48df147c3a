"""`stallwatch check`: its options."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from stallwatch.cli.errors import refuse

_HOSTS = "Several hosts (or torchrun's or Slurm's variables)"


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


def check(
    device: Annotated[str, _option("What", "cuda, or cpu for a host without GPUs.", metavar="DEVICE")] = "cuda",
    ranks: Annotated[
        int | None, _option("What", "On each host. All GPUs by default, or 2 on the CPU.", metavar="N")
    ] = None,
    model: Annotated[
        str | None,
        _option(
            "What", "A hub id or a folder to serve, in place of a tiny generated model.", "--model", metavar="MODEL"
        ),
    ] = None,
    only: Annotated[
        list[str] | None, _option("What", "Run this trial alone. May be repeated.", metavar="TRIAL")
    ] = None,
    expect_gpus: Annotated[int | None, _option("Gate", "Fail unless there are exactly this many.", metavar="N")] = None,
    min_bandwidth: Annotated[
        float | None, _option("Gate", "Fail if the all-reduce or any pair of GPUs is slower.", metavar="GB/S")
    ] = None,
    strict: Annotated[bool, _option("Gate", "Warnings and skipped GPU trials fail.", "--strict")] = False,
    timeout: Annotated[float, _option("Gate", "Fail if it isn't done by then.", metavar="SECONDS")] = 600,
    stall_after: Annotated[
        float | None, _option("Gate", "A trial's time without progress; 20, or 10 on the CPU.", metavar="SECONDS")
    ] = None,
    nnodes: Annotated[int | None, _option(_HOSTS, "How many. Run the same check on each.", metavar="N")] = None,
    node_rank: Annotated[int | None, _option(_HOSTS, "Which this one is, from 0.", metavar="R")] = None,
    master_addr: Annotated[str | None, _option(_HOSTS, "Node 0's address.", metavar="ADDRESS")] = None,
    master_port: Annotated[int | None, _option(_HOSTS, "A free port there; 29500.", metavar="PORT")] = None,
    as_json: Annotated[bool, _option("Output", "Print the report alone on stdout, as JSON.", "--json")] = False,
    junit: Annotated[Path | None, _option("Output", "Write JUnit XML here.", metavar="FILE")] = None,
    report_dir: Annotated[
        Path | None,
        _option(
            "Output",
            "Where report.json goes, and on failure the bundle and verified.env.",
            metavar="DIR",
            envvar="STALLWATCH_REPORT_DIR",
            show_envvar=False,
        ),
    ] = None,
) -> None:
    """Check that this host can serve, and prove the fix if it can't."""
    if sys.platform != "linux":
        refuse("`check` needs Linux. Run it there, or in a Linux container.")
    from stallwatch.cli.wiring.check import run_check
    from stallwatch.watchdog.checks.cluster import find_cluster
    from stallwatch.watchdog.checks.options import TRIALS, CheckOptions
    from stallwatch.watchdog.checks.outputs import Outputs
    from stallwatch.watchdog.options import OptionError

    try:
        chosen = tuple(name for each in only for name in each.split(",")) if only else TRIALS
        options = CheckOptions(device, ranks, model, expect_gpus, min_bandwidth, strict, timeout, stall_after, chosen)
        cluster = find_cluster(nnodes, node_rank, master_addr, master_port, os.environ)
        outputs = Outputs(report_dir, junit)
    except OptionError as error:
        refuse(error)
    raise typer.Exit(run_check(options, cluster, outputs, as_json))
