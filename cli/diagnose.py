"""`stallwatch diagnose`: its options."""

from pathlib import Path
from typing import Annotated

import typer

from stallwatch.cli.errors import refuse


def diagnose(
    more_files: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="FILE")] = None,
    pid: Annotated[
        int | None, typer.Option(help="A running job: its launcher, or any of its ranks.", metavar="PID")
    ] = None,
    log: Annotated[
        list[str] | None, typer.Option(help="One or more logs, as they are. - reads standard input.", metavar="FILE...")
    ] = None,
    bundle: Annotated[
        list[str] | None, typer.Option(help="A saved bundle, or one from each host of a job.", metavar="FILE...")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where the bundle goes.", metavar="FILE")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report alone on stdout, as JSON.")] = False,
    anonymize: Annotated[bool, typer.Option("--anonymize", help="Give hosts, addresses and users stand-ins.")] = False,
    duration: Annotated[float, typer.Option(help="For how long to watch a running job.", metavar="SECONDS")] = 3,
    verify: Annotated[
        bool, typer.Option("--verify", help="Try each fix in a trial with the job's own Python and environment.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Let the trials use GPUs that are in use.")] = False,
    timeout: Annotated[float, typer.Option(help="For all trials together.", metavar="SECONDS")] = 600,
    stall_after: Annotated[
        float | None, typer.Option(help="A trial's time without progress; 20, or 10 on the CPU.", metavar="SECONDS")
    ] = None,
) -> None:
    """Say whether a job is stuck or slow, where, why, and what to change.

    With no target it finds this user's inference job, or else describes the host.
    """
    from stallwatch.cli.wiring import diagnose as wiring
    from stallwatch.watchdog.checks.options import require_positive
    from stallwatch.watchdog.options import OptionError

    if sum(target is not None for target in (pid, log or None, bundle or None)) > 1:
        refuse("Give only one of --pid, --log and --bundle.")
    if more_files and not (log or bundle):
        refuse(f"Say what {more_files[0]} is, with --log, --bundle or --pid.")
    if not 2 <= duration <= 3600:
        refuse(f"--duration is {duration:g}. Use 2 to 3600 seconds; less can't tell a stop from a profiler's pause.")
    if verify and (log or bundle):
        refuse("--verify needs the running job. Use --pid, or run `stallwatch check` on the job's host.")
    if not verify and (force or stall_after is not None):
        refuse(f"{'--force' if force else '--stall-after'} is an option of the trials. Add --verify.")
    try:
        require_positive("--timeout", timeout)
        require_positive("--stall-after", stall_after)
    except OptionError as error:
        refuse(error)
    files = [*(log or bundle or ()), *(more_files or ())]
    if output:
        wiring.check_output(output, files)
    if log:
        evidence = wiring.from_logs(files)
    elif bundle:
        evidence = wiring.from_bundle(files)
    else:
        evidence = wiring.from_machine(pid, duration)
    if verify:
        if evidence.source == "host":
            refuse("No inference job of this user is running. Name one with --pid, or use `stallwatch check`.")
        evidence = wiring.with_trials(evidence, timeout, stall_after, force)
    raise typer.Exit(wiring.deliver(evidence, output, as_json, anonymize))
