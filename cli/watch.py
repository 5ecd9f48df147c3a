"""`stallwatch watch`: its options."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from stallwatch.cli import watch_options as watching
from stallwatch.cli.errors import refuse

# All from the command's first word on is the command's, with or without `--`.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def _wrapping(text: str, name: str, metavar: str | None = None) -> Any:
    return watching.option(text, name, metavar, panel="Wrapping")


def watch(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(help="What to run, after --.", metavar="COMMAND...")],
    stall_after: watching.StallAfter = None,
    act_after: watching.ActAfter = 180,
    ready_timeout: watching.ReadyTimeout = None,
    on_stall: watching.OnStall = "report",
    max_restarts: watching.MaxRestarts = None,
    on_report: watching.OnReport = None,
    report_dir: watching.ReportDir = None,
    then: watching.Then = None,
    ready_url: Annotated[
        str | None, _wrapping("It is ready when this answers 200. Usually found by itself.", "--ready-url", "URL")
    ] = None,
    canary: Annotated[bool, _wrapping("While no tokens move, ask for one every few seconds.", "--canary")] = False,
    status_port: Annotated[
        int | None, _wrapping("Serve /livez, /readyz, /status and /metrics here.", "--status-port", "PORT")
    ] = None,
    status_host: Annotated[str, _wrapping("The address of that port.", "--status-host", "HOST")] = "127.0.0.1",
    termination_log: Annotated[
        Path | None, _wrapping("Also write the verdict here; by default Kubernetes' file.", "--termination-log", "FILE")
    ] = None,
    no_prepare: Annotated[
        bool, _wrapping("Leave the job's environment alone, at the cost of evidence.", "--no-prepare")
    ] = False,
) -> None:
    """Run vLLM, SGLang, torchrun or any command under the watchdog.

    Its input, output, signals and exit status pass through. Each option is also a STALLWATCH_* variable.
    """
    if sys.platform != "linux":
        refuse("`watch` needs Linux. Run it there, or in a Linux container.")
    from dataclasses import replace

    from stallwatch.cli.wiring.watch import watch_command
    from stallwatch.watchdog.options import OptionError, WrapOptions

    try:
        options = replace(watching.watch_options(context), termination_log=termination_log)
        wrapping = WrapOptions(ready_url, canary, not no_prepare, status_host, status_port)
        raise typer.Exit(watch_command(command, options, wrapping))
    except OptionError as error:
        refuse(error)
